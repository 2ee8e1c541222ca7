//! JSON. Both types are held as text: `json` as it was written, and `jsonb` as [`Json`] prints it.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use wakeline_types::{Error, Result, SqlState};

use crate::{Numeric, Type, Value, check_value_size, key};

/// The maximum nesting depth of arrays and objects in a `jsonb`.
pub const DEPTH_MAX: usize = 200;

/// A `jsonb` value, parsed into a tree.
#[derive(Clone, Debug)]
pub enum Json {
    Null,
    String(String),
    Number(Numeric),
    Bool(bool),
    Array(Vec<Json>),
    Object(BTreeMap<Key, Json>),
}

/// The key of an object's member. As in PostgreSQL, shorter keys sort first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(usize, String);

impl From<&str> for Key {
    fn from(name: &str) -> Key {
        Key(name.len(), name.to_owned())
    }
}

fn invalid(error: serde_json::Error) -> Error {
    Error::new(SqlState::INVALID_TEXT_REPRESENTATION, "invalid input syntax for type json")
        .detail(error.to_string())
}

/// Checks that `text` is one JSON value, and gives it without the white space around it.
pub fn validate(text: &str) -> Result<&str> {
    serde_json::from_str::<&RawValue>(text).map(RawValue::get).map_err(invalid)
}

/// The type of the JSON value in `text`, as `json_typeof` names it.
pub fn kind(text: &str) -> &'static str {
    match text.trim_ascii_start().as_bytes().first() {
        Some(b'{') => "object",
        Some(b'[') => "array",
        Some(b'"') => "string",
        Some(b't' | b'f') => "boolean",
        Some(b'n') => "null",
        _ => "number",
    }
}

/// Returns `text` if its [`kind`] is `wanted`, and fails otherwise.
pub fn require<'a>(wanted: &str, text: &'a str) -> Result<&'a str> {
    if kind(text) != wanted {
        let message = format!("expected a JSON {wanted}, but found a JSON {}", kind(text));
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    Ok(text)
}

/// Converts a piece of JSON text to a value of type `ty`, which is `json`, `jsonb` or `text`.
pub fn part(text: &str, ty: Type) -> Result<Value> {
    Ok(match (ty, kind(text)) {
        (Type::Json, _) => Value::Json(text.into()),
        (Type::Jsonb, _) => Value::Jsonb(text.into()),
        (_, "null") => Value::Null,
        (_, "string") => unquote(text)?.into(),
        _ => text.into(),
    })
}

/// The text of each element of an array.
pub fn elements(array: &str) -> Result<Vec<&str>> {
    let elements: Vec<&RawValue> = serde_json::from_str(array).map_err(invalid)?;
    Ok(elements.into_iter().map(RawValue::get).collect())
}

/// The name and text of each member of an object, as they were written.
pub fn members(object: &str) -> Result<Vec<(String, &str)>> {
    struct Members;
    impl<'a> Visitor<'a> for Members {
        type Value = Vec<(String, &'a RawValue)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    let members = serde_json::Deserializer::from_str(object).deserialize_map(Members);
    let members = members.map_err(invalid)?.into_iter();
    members.map(|(name, value)| Ok((without_nul(name)?, value.get()))).collect()
}

/// Decodes a quoted JSON string.
pub fn unquote(string: &str) -> Result<String> {
    without_nul(serde_json::from_str(string).map_err(invalid)?)
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn without_nul(text: String) -> Result<String> {
    if text.contains('\0') {
        let message = "unsupported Unicode escape sequence";
        return Err(Error::new(SqlState::UNTRANSLATABLE_CHARACTER, message)
            .detail("Text cannot hold \\u0000."));
    }
    Ok(text)
}

fn check_depth(depth: usize) -> Result<()> {
    if depth > DEPTH_MAX {
        let message = format!("jsonb is nested more than {DEPTH_MAX} levels deep");
        return Err(Error::new(SqlState::STATEMENT_TOO_COMPLEX, message));
    }
    Ok(())
}

impl Json {
    pub fn parse(text: &str) -> Result<Json> {
        Json::read(validate(text)?, 0, &mut 0)
    }

    /// Parses validated text. `bytes` adds up the tree's memory, which can be far larger than the
    /// text, as with `1e99999`.
    fn read(text: &str, depth: usize, bytes: &mut usize) -> Result<Json> {
        check_depth(depth)?;
        check_value_size(*bytes)?;
        *bytes += size_of::<Json>();
        let mut inner = |text| Json::read(text, depth + 1, bytes);
        Ok(match text.as_bytes().first() {
            Some(b'n') => Json::Null,
            Some(first @ (b't' | b'f')) => Json::Bool(*first == b't'),
            Some(b'"') => Json::String(unquote(text)?),
            Some(b'[') => {
                Json::Array(elements(text)?.into_iter().map(inner).collect::<Result<_>>()?)
            }
            Some(b'{') => {
                let member = |(name, text): (String, _)| Ok((Key(name.len(), name), inner(text)?));
                Json::Object(members(text)?.into_iter().map(member).collect::<Result<_>>()?)
            }
            _ => {
                let number: Numeric = text.parse()?;
                *bytes += number.memory_bytes();
                Json::Number(number)
            }
        })
    }

    pub fn to_value(&self) -> Result<Value> {
        check_depth(self.depth())?;
        let text = self.to_string();
        check_value_size(text.len())?;
        Ok(Value::Jsonb(text.into()))
    }

    fn depth(&self) -> usize {
        let deepest = match self {
            Json::Array(items) => items.iter().map(Json::depth).max(),
            Json::Object(members) => members.values().map(Json::depth).max(),
            _ => None,
        };
        deepest.map_or(0, |depth| depth + 1)
    }

    fn encode_key(&self, out: &mut Vec<u8>) {
        let mut counted = |class, count: usize| {
            out.push(class);
            out.extend_from_slice(&(count as u32).to_be_bytes());
        };
        match self {
            Json::Null => out.push(1),
            Json::String(text) => {
                out.push(2);
                key::encode_bytes(text.as_bytes(), out);
            }
            Json::Number(number) => {
                out.push(3);
                key::encode(Type::Numeric, &number.clone().into(), out);
            }
            Json::Bool(truth) => out.extend_from_slice(&[4, u8::from(*truth)]),
            Json::Array(items) => {
                counted(5, items.len());
                for item in items {
                    item.encode_key(out);
                }
            }
            Json::Object(members) => {
                counted(6, members.len());
                for (Key(_, name), value) in members {
                    key::encode_bytes(name.as_bytes(), out);
                    value.encode_key(out);
                }
            }
        }
    }
}

/// The key form of a `jsonb`. A value that is too large to parse sorts after all others, by its
/// text.
pub(crate) fn key_of(text: &str) -> Vec<u8> {
    let mut out = Vec::new();
    match Json::parse(text) {
        Ok(Json::Array(items)) if items.is_empty() => out.push(0),
        Ok(json) => json.encode_key(&mut out),
        Err(_) => {
            out.push(7);
            key::encode_bytes(text.as_bytes(), &mut out);
        }
    }
    out
}

impl fmt::Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |index| if index > 0 { ", " } else { "" };
        match self {
            Json::Null => f.write_str("null"),
            Json::String(text) => f.write_str(&quote(text)),
            Json::Number(number) => number.fmt(f),
            Json::Bool(truth) => truth.fmt(f),
            Json::Array(items) => {
                f.write_str("[")?;
                for (index, item) in items.iter().enumerate() {
                    write!(f, "{}{item}", comma(index))?;
                }
                f.write_str("]")
            }
            Json::Object(members) => {
                f.write_str("{")?;
                for (index, (Key(_, name), value)) in members.iter().enumerate() {
                    write!(f, "{}{}: {value}", comma(index), quote(name))?;
                }
                f.write_str("}")
            }
        }
    }
}
