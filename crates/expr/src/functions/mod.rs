//! The table of pure functions and operators. To add a function, add one entry to a section.

mod array;
mod bytes;
mod crypto;
mod date;
mod date_fields;
mod date_templates;
mod format;
mod forms;
pub(crate) mod json;
mod like;
mod network;
mod number;
mod position;
mod regex;
mod text;
mod time;

use std::sync::LazyLock;

use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Casing, Style, Value};

pub use self::crypto::password_salt;
pub(crate) use self::forms::{FORM_FUNCTIONS, form};
pub(crate) use self::number::{checked_float, narrow_float};
use crate::{Expr, ExprKind, Function, FunctionTable, Signature};

/// The context that a function's body receives besides its arguments. The arguments always match
/// the signature in number and type.
pub struct Call<'a> {
    pub(crate) signature: &'a Signature,
    pub(crate) style: &'a Style,
    pub(crate) backend: &'a Backend,
}

impl Call<'_> {
    fn casing(&self) -> Casing {
        if self.signature.has_ascii_case { Casing::Ascii } else { self.style.casing }
    }
}

type Body = fn(&[Value], &Call<'_>) -> Result<Value>;
type Section = &'static [(&'static str, Body)];

pub type PureFunction = Function<Body>;

pub static FUNCTIONS: LazyLock<FunctionTable<Body>> = LazyLock::new(function_table);

/// The same functions at the same indexes, for operands whose collation is `C`.
pub(crate) static ASCII_FUNCTIONS: LazyLock<FunctionTable<Body>> =
    LazyLock::new(|| function_table().with_ascii_case());

fn function_table() -> FunctionTable<Body> {
    FunctionTable::new(&[
        number::INTEGERS,
        number::NUMERICS,
        number::FLOATS,
        text::TEXT,
        like::LIKE,
        bytes::BYTES,
        crypto::CRYPTO,
        time::TIME,
        date::DATES,
        date_fields::FIELDS,
        date_templates::TEMPLATES,
        format::FORMATS,
        regex::REGEX,
        array::ARRAYS,
        json::JSON,
        position::POSITIONS,
        network::NETWORKS,
    ])
}

impl Expr {
    /// Makes only ASCII letters have a case for the operation at the top of this tree.
    pub fn use_ascii_case(&mut self) {
        match &mut self.kind {
            ExprKind::Call(function, _) => {
                let mut overloads = FUNCTIONS.overloads(function.signature.name);
                if let Some((index, _)) = overloads.find(|(_, each)| each == function) {
                    *function = &ASCII_FUNCTIONS.all()[index];
                }
            }
            ExprKind::Quantified(_, quantifier) => quantifier.test.use_ascii_case(),
            _ => {}
        }
    }
}

/// Converts a function body's result to a [`Value`].
fn ok(value: impl Into<Value>) -> Result<Value> {
    Ok(value.into())
}

fn invalid_parameter(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn division_by_zero() -> Error {
    Error::new(SqlState::DIVISION_BY_ZERO, "division by zero")
}
