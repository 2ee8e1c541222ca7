//! The functions behind forms of the grammar. SQL cannot call them by name.

use std::sync::LazyLock;

use wakeline_value::{Type, Typmod};

use super::{Body, Section};
use crate::{Expr, ExprKind, FunctionTable};

#[rustfmt::skip]
const FORMS: Section = &[
    ("fit(anyelement, int4, bool) -> anyelement",
     |v, _| Typmod(v[1].as_int()? as i32).apply(v[0].clone(), v[2].as_bool()?)),
];

/// A call of one of these functions. The caller has typed its operands and its result.
pub(crate) fn form(name: &str, operands: Vec<Expr>, ty: Type) -> Expr {
    static TABLE: LazyLock<FunctionTable<Body>> = LazyLock::new(|| FunctionTable::new(&[FORMS]));
    let (_, function) = TABLE.overloads(name).next().expect("the form is in the table");
    Expr { kind: ExprKind::Call(function, operands), ty }
}
