//! How functions are declared, and the table that holds them.

use std::collections::HashMap;
use std::fmt;

use wakeline_value::{Style, Type, Value};

use crate::Expr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volatility {
    /// Gives the same result for the same arguments throughout a statement.
    Stable,
    Volatile,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Parameter {
    pub name: Option<&'static str>,
    pub ty: Type,
    pub default: Option<Value>,
}

/// The parameters and the result of a function or an operator. A signature is declared as one line:
///
/// ```text
/// repeat(text, int4) -> text
/// pause(seconds float8 = 1) -> void, volatile
/// pairs(key name, variadic text) -> setof (key text, value text), takes nulls
/// ```
#[derive(Debug, PartialEq)]
pub struct Signature {
    pub name: &'static str,
    pub(crate) parameters: Vec<Parameter>,
    /// The type of the arguments that may follow the parameters, in any number.
    pub(crate) variadic: Option<Type>,
    pub result: Type,
    /// The name of the result's column in `FROM`, if it is not the function's name.
    pub result_name: Option<&'static str>,
    /// The fields of the result, if it is a record.
    pub fields: Vec<(&'static str, Type)>,
    pub returns_set: bool,
    pub volatility: Volatility,
    /// Whether the function is called with null arguments. If not, a null argument makes the result
    /// null, or an empty set.
    takes_nulls: bool,
    /// Whether only ASCII letters have a case for the function, whatever the database's locale.
    pub(crate) has_ascii_case: bool,
}

impl Signature {
    /// Whether the function should be called with these arguments, given that some may be null.
    #[inline]
    pub fn accepts(&self, arguments: &[Value]) -> bool {
        self.takes_nulls || !arguments.iter().any(Value::is_null)
    }

    /// The type of the result for these operands. A result of `anyelement` or `anyarray` takes its
    /// type from the operands.
    pub fn result_for(&self, operands: &[Expr]) -> Type {
        let element = self.parameters.iter().zip(operands).find_map(|(parameter, operand)| {
            match parameter.ty {
                Type::AnyElement | Type::AnyEnum => Some(operand.ty),
                Type::AnyArray => operand.ty.element(),
                _ => None,
            }
        });
        element.and_then(|element| instantiate(self.result, element)).unwrap_or(self.result)
    }

    fn parse(declaration: &'static str) -> Option<Signature> {
        let (head, tail) = declaration.split_once(") -> ")?;
        let (name, list) = head.split_once('(')?;
        let (tail, takes_nulls) = without_suffix(tail, ", takes nulls");
        let (tail, volatile) = without_suffix(tail, ", volatile");
        let set_of = tail.strip_prefix("setof ");
        let result = set_of.unwrap_or(tail);
        let fields = result.strip_prefix('(').and_then(|fields| fields.strip_suffix(')'));
        let named = result.split_once(' ').filter(|_| fields.is_none());
        let (result_name, result) = named.map_or((None, result), |(name, ty)| (Some(name), ty));

        let mut parameters = Signature::parse_list(list)?;
        let variadic = parameters.pop_if(|last| last.name == Some("variadic"));
        Some(Signature {
            name,
            parameters,
            variadic: variadic.map(|parameter| parameter.ty),
            result: if fields.is_some() { Type::Record } else { Type::from_name(result)? },
            result_name,
            fields: Signature::parse_fields(fields.unwrap_or_default())?,
            returns_set: set_of.is_some(),
            volatility: if volatile { Volatility::Volatile } else { Volatility::Stable },
            takes_nulls,
            has_ascii_case: false,
        })
    }

    /// Reads a list of names and types, such as `key text, value int4`.
    pub fn parse_fields(list: &'static str) -> Option<Vec<(&'static str, Type)>> {
        Signature::parse_list(list)?.iter().map(|field| Some((field.name?, field.ty))).collect()
    }

    fn parse_list(list: &'static str) -> Option<Vec<Parameter>> {
        let parse = |item: &'static str| {
            let (name, ty, default) = match item.split_whitespace().collect::<Vec<_>>()[..] {
                [ty] => (None, ty, None),
                [name, ty] => (Some(name), ty, None),
                [name, ty, "=", default] => (Some(name), ty, Some(default)),
                _ => return None,
            };
            let ty = Type::from_name(ty)?;
            let default = default.map(|text| Value::parse(ty, text, &Style::default()));
            Some(Parameter { name, ty, default: default.transpose().ok()? })
        };
        list.split_terminator(',').map(parse).collect()
    }
}

/// What a declared type stands for in a call where `anyelement` is `element`.
pub(crate) fn instantiate(declared: Type, element: Type) -> Option<Type> {
    match declared {
        Type::AnyElement | Type::AnyEnum => Some(element),
        Type::AnyArray => element.array(),
        Type::AnyNonArray => Some(Type::Any),
        _ => Some(declared),
    }
}

fn without_suffix<'a>(text: &'a str, suffix: &str) -> (&'a str, bool) {
    text.strip_suffix(suffix).map_or((text, false), |rest| (rest, true))
}

pub struct Function<Body> {
    pub signature: Signature,
    pub body: Body,
}

impl<Body> PartialEq for Function<Body> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl<Body> fmt::Debug for Function<Body> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.signature.name)
    }
}

/// Functions by name. An operator is a function whose name is its symbol.
pub struct FunctionTable<Body> {
    functions: Vec<Function<Body>>,
    by_name: HashMap<&'static str, Vec<usize>>,
}

impl<Body: Copy> FunctionTable<Body> {
    /// Each entry is a body and its [`Signature`]s, separated by semicolons.
    ///
    /// # Panics
    /// If a signature is malformed.
    pub fn new(sections: &[&[(&'static str, Body)]]) -> FunctionTable<Body> {
        let mut table = FunctionTable { functions: Vec::new(), by_name: HashMap::new() };
        for (declarations, body) in sections.iter().copied().flatten() {
            for declaration in declarations.split(';').map(str::trim) {
                let signature = Signature::parse(declaration)
                    .unwrap_or_else(|| panic!("malformed signature: {declaration}"));
                table.by_name.entry(signature.name).or_default().push(table.functions.len());
                table.functions.push(Function { signature, body: *body });
            }
        }
        table
    }

    pub(crate) fn with_ascii_case(mut self) -> FunctionTable<Body> {
        self.functions.iter_mut().for_each(|function| function.signature.has_ascii_case = true);
        self
    }

    /// The functions called `name`, each with its index in [`all`](Self::all).
    pub fn overloads(&self, name: &str) -> impl Iterator<Item = (usize, &Function<Body>)> {
        self.by_name.get(name).into_iter().flatten().map(|place| (*place, &self.functions[*place]))
    }

    pub fn all(&self) -> &[Function<Body>] {
        &self.functions
    }
}
