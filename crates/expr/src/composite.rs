//! Constructors for the expressions that build or compare arrays and rows.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::array::Array;
use wakeline_value::{Style, Type, Value};

use crate::cast::convert;
use crate::functions::form;
use crate::typing::{comparison_type, unify_for_comparison};
use crate::{Coercion, Comparison, Expr, ExprKind, resolve_operator, unify};

/// How `ANY` or `ALL` tests each element of an array.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantifier {
    pub all: bool,
    /// The test of one element. Its input row holds the left operand and the element.
    pub test: Expr,
}

impl Quantifier {
    /// Whether this is `= ANY` or `<> ALL`, and converts neither operand.
    pub fn tests_membership(&self) -> bool {
        let wanted = if self.all { Comparison::NotEqual } else { Comparison::Equal };
        let is_bare = |it: &Expr| matches!(it.kind, ExprKind::Column(_));
        matches!(&self.test.kind, ExprKind::Compare(found, pair) if *found == wanted && pair.iter().all(is_bare))
    }
}

fn array_of(element: Type) -> Result<Type> {
    element.array().ok_or_else(|| {
        let message = format!("could not find array type for data type {element}");
        Error::new(SqlState::UNDEFINED_OBJECT, message)
    })
}

/// The value of `ARRAY[rows]`, where the rows are arrays. A null row counts as an empty array.
pub(crate) fn nested_array(rows: &[Value]) -> Result<Value> {
    let empty = Array::empty();
    let rows = rows.iter().map(|row| if row.is_null() { Ok(&empty) } else { row.as_array() });
    Array::stack(&rows.collect::<Result<Vec<_>>>()?).map(Value::Array)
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

    /// Builds `ARRAY[items]`. `element` is the element type, if a cast directly around the
    /// constructor gives it. If the items are arrays themselves, the result has one more dimension
    /// than they have.
    pub fn array(mut items: Vec<Expr>, element: Option<Type>, style: &Style) -> Result<Expr> {
        let is_nested = items.iter().any(|item| item.ty.element().is_some());
        let item_type = match element {
            Some(element) => {
                let ty = if is_nested { array_of(element)? } else { element };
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
        let constants: Option<Vec<_>> =
            items.iter().map(|item| item.as_constant().cloned()).collect();
        Ok(match constants {
            Some(rows) if is_nested => Expr::constant(nested_array(&rows)?, item_type),
            None if is_nested => form("nested_array", items, item_type),
            Some(elements) => Expr::constant(elements, array_of(item_type)?),
            None => form("array", items, array_of(item_type)?),
        })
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
        // Turn `= ANY` or `<> ALL` of a constant array into an `IN` list, which uses a binary
        // search and can use an index.
        if let (("=", false) | ("<>", true), Some(Value::Array(items))) =
            ((symbol, all), array.as_constant())
            && !items.is_empty()
            && let Some(ty) = comparison_type(left.ty, element).filter(|ty| !ty.is_looked_up())
        {
            let members = items.iter().map(|item| convert(item.clone(), element, ty, style));
            let left = left.cast(ty, Coercion::Implicit, style)?;
            return Ok(left.one_of(members.collect::<Result<_>>()?).negated_if(all));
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

    /// The whole row of a table or a query, whose fields have names.
    pub fn named_row(fields: impl IntoIterator<Item = (String, Expr)>) -> Expr {
        let (names, mut operands): (Vec<Value>, Vec<Expr>) =
            fields.into_iter().map(|(name, value)| (Value::from(name), value)).unzip();
        operands.insert(0, Expr::constant(names, Type::TextArray));
        form("named_row", operands, Type::Record)
    }

    /// The names and the values of the fields, if this is a [`named_row`](Self::named_row), or a
    /// choice between one and null.
    pub fn named_fields(&self) -> Option<Vec<(&str, &Expr)>> {
        match &self.kind {
            ExprKind::Case(parts) if parts.len() == 3 && parts[1].as_constant().is_some() => {
                parts[2].named_fields()
            }
            ExprKind::Call(function, operands) if function.signature.name == "named_row" => {
                let names = operands[0].as_constant()?.as_array().ok()?.iter();
                Some(names.filter_map(|name| name.as_text().ok()).zip(&operands[1..]).collect())
            }
            _ => None,
        }
    }

    /// `IS NULL`, or with `negated`, `IS NOT NULL`. A row passes only if each of its fields does.
    pub fn null_test(self, negated: bool) -> Expr {
        match (self.ty, negated) {
            (Type::Record, false) => form("row_is_null", vec![self], Type::Bool),
            (Type::Record, true) => form("row_is_not_null", vec![self], Type::Bool),
            _ => Expr::boolean(ExprKind::IsNull(self.into())).negated_if(negated),
        }
    }

    pub fn is_row(&self) -> bool {
        matches!(self.kind, ExprKind::Call(function, _) if function.signature.name == "row")
    }

    /// If this compares two rows field by field, returns the comparison and the fields of each.
    pub fn as_row_comparison(&self) -> Option<(Comparison, [&[Expr]; 2])> {
        match &self.kind {
            ExprKind::Call(function, operands) if function.signature.name == "compare_rows" => {
                let [a, b, symbol] = &operands[..] else { return None };
                let comparison = Comparison::from_symbol(symbol.as_constant()?.as_text().ok()?)?;
                (a.is_row() && b.is_row()).then(|| (comparison, [a.operands(), b.operands()]))
            }
            _ => None,
        }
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
        // Expand the comparison into an equality for each field, so that the planner can use an
        // index.
        let pairs = self.operands().iter().cloned().zip(other.operands().iter().cloned());
        let equalities = pairs.map(|(a, b)| a.compare(comparison, b, style));
        Ok(Expr::boolean(ExprKind::And(equalities.collect::<Result<_>>()?)))
    }

    pub(crate) fn member_of_rows(mut self, mut list: Vec<Expr>, style: &Style) -> Result<Expr> {
        align_rows(&mut [&mut self].into_iter().chain(&mut list).collect::<Vec<_>>(), style)?;
        // Columns are cheap to read again. Spelled out, a long list can be searched.
        let is_column = |field: &Expr| match &field.kind {
            ExprKind::Cast(from, _) => matches!(from.kind, ExprKind::Column(_)),
            other => matches!(other, ExprKind::Column(_)),
        };
        if self.operands().iter().all(is_column) {
            let equal = |member| self.clone().compare_rows(Comparison::Equal, member, style);
            return Ok(Expr::boolean(ExprKind::Or(
                list.into_iter().map(equal).collect::<Result<_>>()?,
            )));
        }
        self.shared(|subject| {
            let equal = |member| row_test(subject.clone(), Comparison::Equal, member);
            Ok(Expr::boolean(ExprKind::Or(list.into_iter().map(equal).collect())))
        })
    }
}

fn row_test(a: Expr, comparison: Comparison, b: Expr) -> Expr {
    form("compare_rows", vec![a, b, Expr::constant(comparison.symbol(), Type::Text)], Type::Bool)
}

/// Fails unless two records can be compared as they are. Unlike in a comparison of two `ROW`
/// constructors, no field is converted, and a null equals a null.
pub(crate) fn require_alike_records(a: &Expr, b: &Expr) -> Result<()> {
    let field_types = |record: &Expr| -> Option<Vec<Type>> {
        match record.is_row() {
            true => Some(record.operands().iter().map(|field| field.ty).collect()),
            false => Some(record.named_fields()?.iter().map(|(_, field)| field.ty).collect()),
        }
    };
    match field_types(a).zip(field_types(b)) {
        Some((a, b)) if a == b && a.iter().all(|ty| comparison_type(*ty, *ty).is_some()) => Ok(()),
        _ => Err(Error::unsupported("comparing records whose fields are not known to be alike")
            .hint("Compare their fields, as in (a.x, a.y) = (b.x, b.y).")),
    }
}

/// Casts the fields of the rows so that the fields in each position have the same type.
pub(crate) fn align_rows(rows: &mut [&mut Expr], style: &Style) -> Result<()> {
    let width = rows[0].operands().len();
    if rows.iter().any(|row| row.operands().len() != width) {
        let message = "unequal number of entries in row expressions";
        return Err(Error::new(SqlState::SYNTAX_ERROR, message));
    }
    for place in 0..width {
        let mut fields: Vec<_> =
            rows.iter_mut().map(|row| &mut row.operands_mut()[place]).collect();
        let ty = unify_for_comparison(&mut fields, style)?;
        if ty == Type::Record || !ty.is_comparable() {
            return Err(Error::unsupported(format_args!("comparing rows with a {ty} in them")));
        }
    }
    Ok(())
}
