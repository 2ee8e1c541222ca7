//! Choosing among the functions or operators of one name, by PostgreSQL's rules.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Style, Type};

use crate::signature::instantiate;
use crate::typing::common_type;
use crate::{Coercion, Expr, ExprKind, FUNCTIONS, Signature, can_cast};

/// An argument as it was written. Named arguments follow positional ones.
pub struct Argument {
    pub name: Option<String>,
    pub value: Expr,
}

/// An overload that a call could refer to.
struct Candidate<T> {
    function: T,
    signature: &'static Signature,
    /// For each argument, the index and the type of its parameter.
    targets: Vec<(usize, Type)>,
    /// What `anyelement` stands for.
    element: Type,
}

/// Chooses one of `overloads`. Returns it with its arguments, which are cast to the parameters'
/// types, put in order and completed with defaults.
pub fn resolve<T>(
    name: &str,
    overloads: impl Iterator<Item = (T, &'static Signature)>,
    arguments: Vec<Argument>,
    style: &Style,
) -> Result<(T, Vec<Expr>)> {
    let mut candidates = best_candidates(overloads, &arguments);
    if candidates.len() == 1 {
        return candidates.remove(0).apply(arguments, style);
    }
    let written = arguments.iter().map(|argument| match &argument.name {
        Some(name) => format!("{name} => {}", argument.value.ty),
        None => argument.value.ty.to_string(),
    });
    let call = format!("function {name}({})", written.collect::<Vec<_>>().join(", "));
    Err(match candidates.len() {
        0 => Error::new(SqlState::UNDEFINED_FUNCTION, format!("{call} does not exist"))
            .hint("Check the name, or cast the arguments to the types that the function takes."),
        _ => Error::new(SqlState::AMBIGUOUS_FUNCTION, format!("{call} is not unique"))
            .hint("Cast the arguments, to say which function is meant."),
    })
}

/// Applies a prefix or infix operator other than a comparison.
pub fn resolve_operator(symbol: &str, operands: Vec<Expr>, style: &Style) -> Result<Expr> {
    let types: Vec<_> = operands.iter().map(|operand| operand.ty).collect();
    let arguments: Vec<_> =
        operands.into_iter().map(|value| Argument { name: None, value }).collect();
    let overloads = || FUNCTIONS.overloads(symbol).map(|(_, each)| (each, &each.signature));
    // First try treating an operand of unknown type as having the other operand's type.
    let alike = match types[..] {
        [Type::Unknown, known] | [known, Type::Unknown] => overloads().find(|(_, signature)| {
            let known = known.element().map_or(known, |_| Type::AnyArray);
            signature.parameters.iter().map(|parameter| parameter.ty).eq([known, known])
        }),
        _ => None,
    };
    let mut candidates = match alike {
        Some(_) => best_candidates(alike.into_iter(), &arguments),
        None => best_candidates(overloads(), &arguments),
    };
    match candidates.len() {
        0 => Err(no_such_operator(symbol, &types)),
        1 => {
            let (function, operands) = candidates.remove(0).apply(arguments, style)?;
            let ty = function.signature.result_for(&operands);
            Ok(Expr { kind: ExprKind::Call(function, operands), ty })
        }
        _ => {
            let message = format!("operator is not unique: {}", describe(symbol, &types));
            Err(Error::new(SqlState::AMBIGUOUS_FUNCTION, message)
                .hint("Cast the operands, to say which operator is meant."))
        }
    }
}

pub(crate) fn no_such_operator(symbol: &str, types: &[Type]) -> Error {
    let message = format!("operator does not exist: {}", describe(symbol, types));
    Error::new(SqlState::UNDEFINED_FUNCTION, message)
        .hint("Cast the operands to types that the operator takes.")
}

fn describe(symbol: &str, types: &[Type]) -> String {
    let mut words: Vec<_> = types.iter().map(|ty| ty.sql_name()).collect();
    words.insert(types.len().saturating_sub(1), symbol);
    words.join(" ")
}

/// The type that wins a tie within its category.
pub fn is_preferred(ty: Type) -> bool {
    use Type::*;
    matches!(ty, Bool | Float8 | Oid | Text | Timestamptz | Interval | Inet)
}

/// The overloads that fit the arguments best. The call is ambiguous if there are several.
fn best_candidates<T>(
    overloads: impl Iterator<Item = (T, &'static Signature)>,
    arguments: &[Argument],
) -> Vec<Candidate<T>> {
    let mut candidates: Vec<_> = overloads
        .filter_map(|(function, signature)| {
            let targets = match_up(signature, arguments)?;
            let element = element_type(arguments, &targets)?;
            instantiate(signature.result, element)?;
            Some(Candidate { function, signature, targets, element })
        })
        .collect();
    let mut keep_best = |merit: &dyn Fn(Type, Type) -> bool| {
        let score = |candidate: &Candidate<T>| {
            let pairs = arguments.iter().zip(&candidate.targets);
            pairs.filter(|(given, (_, wanted))| merit(given.value.ty, *wanted)).count()
        };
        let best = candidates.iter().map(score).max();
        candidates.retain(|candidate| Some(score(candidate)) == best);
    };
    keep_best(&|given, wanted| given == wanted);
    keep_best(&|given, wanted| {
        given.as_array() == wanted || is_preferred(wanted) && wanted.category() == given.category()
    });
    keep_best(&|given, wanted| given == Type::Unknown && wanted.category() == Category::String);

    // An unknown literal can take the preferred type of a category, but only if all the candidates
    // agree on that category.
    let categories_agree = candidates.windows(2).all(|pair| {
        let targets = pair[0].targets.iter().zip(&pair[1].targets);
        targets.zip(arguments).all(|((a, b), argument)| {
            argument.value.ty != Type::Unknown || a.1.category() == b.1.category()
        })
    });
    let prefers = |candidate: &Candidate<T>| {
        let mut pairs = arguments.iter().zip(&candidate.targets);
        pairs.all(|(given, (_, wanted))| given.value.ty != Type::Unknown || is_preferred(*wanted))
    };
    if categories_agree && candidates.iter().any(prefers) {
        candidates.retain(prefers);
    }
    candidates
}

/// Matches each argument to a parameter. Returns `None` if an argument does not fit, or if a
/// parameter without a default gets no argument.
fn match_up(signature: &Signature, arguments: &[Argument]) -> Option<Vec<(usize, Type)>> {
    let parameters = &signature.parameters;
    let mut targets: Vec<(usize, Type)> = Vec::with_capacity(arguments.len());
    let is_given = |targets: &[(usize, Type)], place| targets.iter().any(|each| each.0 == place);
    for (position, argument) in arguments.iter().enumerate() {
        let place = match argument.name.as_deref() {
            None => position,
            name => parameters.iter().position(|parameter| parameter.name == name)?,
        };
        let ty = parameters.get(place).map(|parameter| parameter.ty).or(signature.variadic)?;
        let fits = match (argument.value.ty, ty) {
            (given, Type::AnyEnum) => given.category() == Category::Enum,
            (Type::Unknown, _) | (_, Type::AnyElement) => true,
            (given, Type::AnyArray) => given.as_array().element().is_some(),
            (given, Type::AnyNonArray) => given.element().is_none(),
            (given, _) => can_cast(given, ty, Coercion::Implicit),
        };
        if is_given(&targets, place) || !fits {
            return None;
        }
        targets.push((place, ty));
    }
    let mut required = parameters.iter().enumerate().filter(|(_, each)| each.default.is_none());
    required.all(|(place, _)| is_given(&targets, place)).then_some(targets)
}

/// The common type of the `anyelement` arguments and of the elements of the `anyarray` arguments.
fn element_type(arguments: &[Argument], targets: &[(usize, Type)]) -> Option<Type> {
    let given = arguments.iter().zip(targets).filter_map(|(argument, target)| match target.1 {
        Type::AnyElement | Type::AnyEnum => Some(argument.value.ty),
        Type::AnyArray => argument.value.ty.as_array().element(),
        _ => None,
    });
    common_type(given).ok()
}

impl<T> Candidate<T> {
    fn apply(self, arguments: Vec<Argument>, style: &Style) -> Result<(T, Vec<Expr>)> {
        let defaults = self.signature.parameters.iter();
        let mut operands: Vec<_> =
            defaults.map(|each| Expr::constant(each.default.clone(), each.ty)).collect();
        let makes_json = matches!(self.signature.result, Type::Json | Type::Jsonb);
        for (argument, (place, ty)) in arguments.into_iter().zip(self.targets) {
            let ty = match (argument.value.ty, ty) {
                // A vector is held as text, but JSON shows it as an array.
                (given, Type::Any) if makes_json && given.is_vector() => given.as_array(),
                _ => instantiate(ty, self.element).unwrap_or(ty),
            };
            let operand = argument.value.cast(ty, Coercion::Implicit, style)?;
            match operands.get_mut(place) {
                Some(slot) => *slot = operand,
                None => operands.push(operand),
            }
        }
        Ok((self.function, operands))
    }
}
