//! Constructors for the forms of expression that make arrays and rows, or take them apart.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use crate::functions::form;
use crate::{Coercion, Comparison, Expr, ExprKind, resolve_operator, unify};

/// How `ANY` or `ALL` tests each element of an array.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantifier {
    pub all: bool,
    /// Its input row is the left operand and the element.
    pub test: Expr,
}

fn array_of(element: Type) -> Result<Type> {
    element.array().ok_or_else(|| match element.element() {
        Some(_) => Error::unsupported("an array of more than one dimension"),
        None => Error::new(SqlState::UNDEFINED_OBJECT, format!("type {element} has no arrays")),
    })
}

impl Expr {
    /// Any prefix or infix operator.
    pub fn operator(symbol: &str, operands: Vec<Expr>, style: &Style) -> Result<Expr> {
        match (Comparison::from_symbol(symbol), <[Expr; 2]>::try_from(operands)) {
            (Some(comparison), Ok([a, b])) => a.compare(comparison, b, style),
            (None, Ok(pair)) => resolve_operator(symbol, pair.into(), style),
            (_, Err(operands)) => resolve_operator(symbol, operands, style),
        }
    }

    /// `ARRAY[items]`. A cast directly around it says the type of its `element`.
    pub fn array(mut items: Vec<Expr>, element: Option<Type>, style: &Style) -> Result<Expr> {
        items
            .iter()
            .filter_map(|item| item.ty.element().and(Some(item.ty)))
            .try_for_each(|ty| array_of(ty).map(drop))?;
        let element = match element {
            Some(ty) => {
                let cast = |item: Expr| item.cast(ty, Coercion::Explicit, style);
                items = items.into_iter().map(cast).collect::<Result<_>>()?;
                ty
            }
            None if items.is_empty() => {
                let message = "cannot determine type of empty array";
                return Err(Error::new(SqlState::INDETERMINATE_DATATYPE, message)
                    .hint("Cast it, as in ARRAY[]::text[]."));
            }
            None => unify("ARRAY", &mut items.iter_mut().collect::<Vec<_>>(), style)?,
        };
        let ty = array_of(element)?;
        let constants: Option<Vec<_>> =
            items.iter().map(|item| item.as_constant().cloned()).collect();
        Ok(constants.map_or_else(|| form("array", items, ty), |all| Expr::constant(all, ty)))
    }

    /// `self[index]` with one of `bounds`, or `self[first:last]` with two.
    pub fn subscript(self, bounds: Vec<Expr>, style: &Style) -> Result<Expr> {
        if self.ty == Type::Int2Vector {
            let from_one = |bound| {
                resolve_operator("+", vec![bound, Expr::constant(1_i64, Type::Int4)], style)
            };
            let bounds = bounds.into_iter().map(from_one).collect::<Result<_>>()?;
            return self.cast(Type::Int2Array, Coercion::Implicit, style)?.subscript(bounds, style);
        }
        let (name, ty) = match (self.ty.element(), bounds.len()) {
            (Some(element), 1) => ("element", element),
            (Some(_), _) => ("slice", self.ty),
            (None, 1) if self.ty == Type::Jsonb => {
                return resolve_operator("->", [self].into_iter().chain(bounds).collect(), style);
            }
            (None, _) => {
                let message = format!("cannot subscript type {}", self.ty);
                return Err(Error::new(SqlState::DATATYPE_MISMATCH, message));
            }
        };
        let bounds = bounds.into_iter().map(|each| each.argument_of("[]", Type::Int4, style));
        Ok(form(name, [Ok(self)].into_iter().chain(bounds).collect::<Result<_>>()?, ty))
    }

    /// `self symbol ANY (array)`, or the same with `ALL`.
    pub fn quantified(self, symbol: &str, all: bool, array: Expr, style: &Style) -> Result<Expr> {
        let element = match array.ty {
            Type::Unknown if self.ty == Type::Unknown => Type::Text,
            Type::Unknown => self.ty,
            ty => ty.as_array().element().ok_or_else(|| {
                Error::new(SqlState::WRONG_OBJECT_TYPE, "ANY and ALL need an array on their right")
            })?,
        };
        let array = array.cast(array_of(element)?, Coercion::Implicit, style)?;
        let left = match self.ty {
            Type::Unknown => self.cast(element, Coercion::Implicit, style)?,
            _ => self,
        };
        // As an `IN` list, it is searched by bisection and can use a key.
        if let (("=", false) | ("<>", true), Some(Value::Array(items))) =
            ((symbol, all), array.as_constant())
            && !items.is_empty()
        {
            let list = items.iter().map(|item| Expr::constant(item.clone(), element)).collect();
            return Ok(left.member_of(list, style)?.negated_if(all));
        }
        let operands = vec![Expr::column(0, left.ty), Expr::column(1, element)];
        let test = Expr::operator(symbol, operands, style)?;
        if test.ty != Type::Bool {
            let message = "ANY and ALL need an operator that gives a boolean";
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
        }
        let quantifier = Quantifier { all, test };
        Ok(Expr::boolean(ExprKind::Quantified([left, array].into(), quantifier.into())))
    }

    /// `ROW(fields)`.
    pub fn row(fields: Vec<Expr>) -> Expr {
        form("row", fields, Type::Record)
    }

    pub fn is_row(&self) -> bool {
        matches!(self.kind, ExprKind::Call(function, _) if function.signature.name == "row")
    }

    /// Compares two rows field by field.
    pub(crate) fn compare_rows(
        mut self,
        comparison: Comparison,
        mut other: Expr,
        style: &Style,
    ) -> Result<Expr> {
        align_rows(&mut [&mut self, &mut other], style)?;
        if comparison != Comparison::Equal {
            return Ok(row_test(self, comparison, other));
        }
        // Plain equalities can use a key.
        let pairs = self.operands().iter().cloned().zip(other.operands().iter().cloned());
        let equalities = pairs.map(|(a, b)| a.compare(comparison, b, style));
        Ok(Expr::boolean(ExprKind::And(equalities.collect::<Result<_>>()?)))
    }

    pub(crate) fn member_of_rows(mut self, mut list: Vec<Expr>, style: &Style) -> Result<Expr> {
        align_rows(&mut [&mut self].into_iter().chain(&mut list).collect::<Vec<_>>(), style)?;
        self.shared(|subject| {
            let equal = |member| row_test(subject.clone(), Comparison::Equal, member);
            Ok(Expr::boolean(ExprKind::Or(list.into_iter().map(equal).collect())))
        })
    }
}

fn row_test(a: Expr, comparison: Comparison, b: Expr) -> Expr {
    form("compare_rows", vec![a, b, Expr::constant(comparison.symbol(), Type::Text)], Type::Bool)
}

/// Converts the fields of rows so that those in one place have one type.
pub(crate) fn align_rows(rows: &mut [&mut Expr], style: &Style) -> Result<()> {
    let width = rows[0].operands().len();
    if rows.iter().any(|row| row.operands().len() != width) {
        let message = "unequal number of entries in row expressions";
        return Err(Error::new(SqlState::SYNTAX_ERROR, message));
    }
    for place in 0..width {
        let mut fields: Vec<_> =
            rows.iter_mut().map(|row| &mut row.operands_mut()[place]).collect();
        let ty = unify("row", &mut fields, style).map_err(|error| match error.code {
            SqlState::DATATYPE_MISMATCH => {
                Error::new(SqlState::UNDEFINED_FUNCTION, error.message.clone())
            }
            _ => error,
        })?;
        if ty == Type::Record || !ty.is_comparable() {
            return Err(Error::unsupported(format_args!("comparing rows with a {ty} in them")));
        }
    }
    Ok(())
}
