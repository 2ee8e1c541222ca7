//! The value of one column.

use wakeline_types::{Error, Result};
use wakeline_value::{Style, Type, row};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i64),
    /// A `numeric`, `real` or `double precision` in decimal, or `NaN`, `Infinity` or `-Infinity`.
    Number(String),
    /// A `timestamptz` in PostgreSQL's text form, in UTC.
    Timestamptz(String),
    /// Text, and every other type in PostgreSQL's text form.
    Text(String),
    Bytes(Vec<u8>),
    /// Only from a relay: a large value that an update did not change, and that the relay lacks.
    Unchanged,
}

impl Value {
    /// Reads a field of a stored row. `None` is a null.
    pub fn from_stored(ty: Type, bytes: Option<&[u8]>) -> Result<Value> {
        let Some(bytes) = bytes else { return Ok(Value::Null) };
        let text = || {
            let mut text = Vec::new();
            row::write_field_text(ty, bytes, &Style::default(), &mut text)?;
            String::from_utf8(text).map_err(|_| Error::corrupt("a stored text is not UTF-8"))
        };
        Ok(match ty {
            Type::Bool => Value::Bool(row::decode_field(ty, bytes)?.as_bool()?),
            Type::Int2 | Type::Int4 | Type::Int8 => {
                Value::Integer(row::decode_field(ty, bytes)?.as_int()?)
            }
            Type::Numeric | Type::Float4 | Type::Float8 => Value::Number(text()?),
            Type::Timestamptz => Value::Timestamptz(text()?),
            Type::Bytea => Value::Bytes(bytes.to_vec()),
            _ => Value::Text(text()?),
        })
    }
}
