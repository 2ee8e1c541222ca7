//! The parts of the JSON form that cannot be derived.

use std::fmt::{self, Display};
use std::io::{self, Write};

use jiff::Timestamp;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use crate::{Column, Message, RowChange, SchemaChange, TableName, Value};

/// Writes a change, or anything that wraps one, and a line break.
pub fn write_line(out: &mut impl Write, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, line)?;
    out.write_all(b"\n")
}

/// Writes a field as a string, such as a position as `0/10004F8`. Use it with `serialize_with`.
pub fn as_text<S: Serializer>(value: &impl Display, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(value)
}

pub(crate) fn as_time<S: Serializer>(unix_micros: &i64, out: S) -> Result<S::Ok, S::Error> {
    match Timestamp::from_microsecond(*unix_micros) {
        Ok(time) => out.collect_str(&format_args!("{time:.6}")),
        Err(_) => out.serialize_none(),
    }
}

pub(crate) fn null_if_empty<S: Serializer>(text: &str, out: S) -> Result<S::Ok, S::Error> {
    if text.is_empty() { out.serialize_none() } else { out.serialize_str(text) }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Value::Null | Value::Unchanged => out.serialize_none(),
            Value::Bool(flag) => out.serialize_bool(*flag),
            Value::Integer(integer) => out.serialize_i64(*integer),
            Value::Number(text) => match exact_number(text) {
                Some(number) => number.serialize(out),
                // JSON has no NaN and no infinity.
                None => out.serialize_str(text),
            },
            Value::Timestamptz(text) => match text.parse::<Timestamp>() {
                Ok(time) => out.collect_str(&time),
                // RFC 3339 has no infinity, no BC and no year after 9999.
                Err(_) => out.serialize_str(text),
            },
            Value::Text(text) => out.serialize_str(text),
            Value::Bytes(bytes) => Hex(bytes).serialize(out),
        }
    }
}

/// The digits as they are, if they are a JSON number. A float would round them.
fn exact_number(text: &str) -> Option<&RawValue> {
    let is_number = text.starts_with(|first: char| first == '-' || first.is_ascii_digit());
    serde_json::from_str(text).ok().filter(|_| is_number)
}

/// Bytes in the text form of a `bytea`, such as `\x00ff`.
struct Hex<'a>(&'a [u8]);

impl Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
        f.write_str("\\x")?;
        // Each write has a cost, so the digits go out in blocks.
        self.0.chunks(4096).try_for_each(|block| {
            let mut digits = String::with_capacity(2 * block.len());
            digits.extend(block.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
            f.write_str(&digits)
        })
    }
}

impl Serialize for Hex<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

/// A row as an object whose keys are the names of its columns.
struct Row<'a> {
    columns: &'a [Column],
    values: &'a [Value],
    /// An old row has nulls outside its replica identity, which would pass for its values.
    only_identity: bool,
}

impl Serialize for Row<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let fields = self.columns.iter().zip(self.values);
        let shown = fields.filter(|(column, _)| column.identity || !self.only_identity);
        let shown = shown.filter(|(_, value)| **value != Value::Unchanged);
        out.collect_map(shown.map(|(column, value)| (&column.name, value)))
    }
}

impl Serialize for RowChange {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Form<'a> {
            #[serde(flatten)]
            name: &'a TableName,
            #[serde(skip_serializing_if = "Option::is_none")]
            old: Option<Row<'a>>,
            #[serde(skip_serializing_if = "Option::is_none")]
            new: Option<Row<'a>>,
        }
        let columns = &self.table.columns;
        let old = self.old.as_ref().map(|values| Row { columns, values, only_identity: true });
        let new = self.new.as_ref().map(|values| Row { columns, values, only_identity: false });
        Form { name: &self.table.name, old, new }.serialize(out)
    }
}

impl Serialize for SchemaChange {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut fields = out.serialize_map(None)?;
        fields.serialize_entry("schema", &self.table.name.schema)?;
        fields.serialize_entry("table", &self.table.name.table)?;
        if let Some(name) = &self.renamed_from {
            fields.serialize_entry("from", name)?;
        }
        let identity = self.table.columns.iter().filter(|column| column.identity);
        let identity: Vec<_> = identity.map(|column| &column.name).collect();
        fields.serialize_entry("columns", &self.table.columns)?;
        fields.serialize_entry("primary_key", &self.table.primary_key)?;
        fields.serialize_entry("replica_identity", &identity)?;
        if self.rewritten {
            fields.serialize_entry("rewritten", &true)?;
        }
        fields.end()
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut fields = out.serialize_map(None)?;
        fields.serialize_entry("prefix", &self.prefix)?;
        match str::from_utf8(&self.content) {
            Ok(text) => fields.serialize_entry("content", text)?,
            Err(_) => fields.serialize_entry("bytes", &Hex(&self.content))?,
        }
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use wakeline_value::Type;

    use super::*;

    #[test]
    fn what_json_or_rfc_3339_cannot_hold_stays_text() {
        let number = |text: &str| Value::Number(text.into());
        let time = |text: &str| Value::Timestamptz(text.into());
        for (value, expected) in [
            (number("-0.10"), "-0.10"),
            (number("1.5e-07"), "1.5e-07"),
            (number("-Infinity"), r#""-Infinity""#),
            (number("[1]"), r#""[1]""#),
            (time("2024-02-29 11:00:00+00"), r#""2024-02-29T11:00:00Z""#),
            (time("0044-03-15 00:00:00+00 BC"), r#""0044-03-15 00:00:00+00 BC""#),
            (time("10000-01-01 00:00:00+00"), r#""10000-01-01 00:00:00+00""#),
            (Value::Bytes(vec![0, 0xaf]), r#""\\x00af""#),
        ] {
            assert_eq!(serde_json::to_string(&value).unwrap(), expected);
        }
    }

    #[test]
    fn a_stored_real_is_a_number() {
        let value = Value::from_stored(Type::Float4, Some(&0.1f32.to_le_bytes())).unwrap();
        assert_eq!(serde_json::to_string(&value).unwrap(), "0.1");
    }
}
