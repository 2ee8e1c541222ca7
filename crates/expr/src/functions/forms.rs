//! The functions that implement special syntax, such as `ARRAY[...]` and `ROW(...)`. SQL cannot
//! call them by name.

mod subscripts;

use std::sync::LazyLock;

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::json::DEPTH_MAX;
use wakeline_value::{NamedFields, Type, Typmod, Value};

use super::{Body, Section, ok};
use crate::composite::nested_array;
use crate::{Comparison, Expr, ExprKind, FunctionTable};

#[rustfmt::skip]
const FORMS: Section = &[
    ("fit(anyelement, int4, bool) -> anyelement",
     |v, _| Typmod(v[1].as_int()? as i32).apply(v[0].clone(), v[2].as_bool()?)),
    ("array(variadic any) -> anyarray, takes nulls", |v, _| Value::array(v.iter().cloned().map(Ok))),
    ("nested_array(variadic any) -> anyarray, takes nulls", |v, _| nested_array(v)),
    ("row(variadic any) -> record, takes nulls",
     |v, _| check_depth(v).map(|()| Value::Record(v.into()))),
    ("named_row(_text, variadic any) -> record, takes nulls", |v, _| {
        check_depth(&v[1..])?;
        let names = v[0].as_array()?.clone();
        Ok(Value::NamedRecord(NamedFields { names, values: v[1..].into() }.into()))
    }),
    ("compare_rows(record, record, text) -> bool", |v, _| {
        match (v[0].fields(), v[1].fields(), Comparison::from_symbol(v[2].as_text()?)) {
            (Some(a), Some(b), Some(comparison)) => ok(compare_rows(a, b, comparison)),
            _ => Ok(Value::Null),
        }
    }),
    ("row_is_null(record) -> bool, takes nulls",
     |v, _| ok(v[0].fields().is_none_or(|fields| fields.iter().all(Value::is_null)))),
    ("row_is_not_null(record) -> bool, takes nulls",
     |v, _| ok(v[0].fields().is_some_and(|fields| !fields.iter().any(Value::is_null)))),
];

pub(crate) static FORM_FUNCTIONS: LazyLock<FunctionTable<Body>> =
    LazyLock::new(|| FunctionTable::new(&[FORMS, subscripts::SUBSCRIPTS]));

/// Builds a call of one of these functions. The caller must have given the operands their types,
/// and supplies the type of the result.
pub(crate) fn form(name: &str, operands: Vec<Expr>, ty: Type) -> Expr {
    let (_, function) = FORM_FUNCTIONS.overloads(name).next().expect("the form is in the table");
    Expr { kind: ExprKind::Call(function, operands), ty }
}

fn check_depth(fields: &[Value]) -> Result<()> {
    match depth(fields) {
        ..DEPTH_MAX => Ok(()),
        _ => Err(Error::new(SqlState::STATEMENT_TOO_COMPLEX, "rows are nested too deeply")),
    }
}

/// The nesting depth of rows and arrays. It is limited because a recursive query could add a level
/// with each step.
fn depth(values: &[Value]) -> usize {
    let depths = values.iter().map(|value| match value {
        Value::Array(elements) => depth(elements) + 1,
        other => other.fields().map_or(0, |fields| depth(fields) + 1),
    });
    depths.max().unwrap_or(0)
}

/// Compares two rows by the first pair of fields that differ. A null before that pair makes the
/// result of an ordering unknown, but not the result of `=` or `<>`.
fn compare_rows(a: &[Value], b: &[Value], comparison: Comparison) -> Option<bool> {
    let tests_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
    let mut known = true;
    for (a, b) in a.iter().zip(b) {
        if a.is_null() || b.is_null() {
            known = false;
        } else if a.compare(b).is_ne() {
            return (known || tests_equality).then(|| comparison.holds(a.compare(b)));
        }
    }
    known.then(|| comparison.holds(std::cmp::Ordering::Equal))
}
