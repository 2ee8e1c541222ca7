//! Lowering the names of types.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Type, Typmod};

use super::misplaced;
use super::parts::{location, qualified_name, refuse_as, words};
use crate::ast::{Locate, TypeName};

/// The types that PostgreSQL has and Wakeline lacks. These are reported as unsupported, and any
/// other name is left for the catalog.
const ABSENT_TYPES: &str = "aclitem box circle datemultirange daterange int4multirange \
    int4range int8multirange int8range jsonpath line lseg macaddr macaddr8 money nummultirange \
    numrange path point polygon regcollation regconfig \
    tid timetz tsquery tsrange tstzrange tsvector varbit xml";

/// The maximum precision in bits of a `real`, and below it of a `double precision`.
const FLOAT4_BITS: i32 = 24;
const FLOAT8_BITS: i32 = 53;

pub fn type_name(node: &SyntaxNode) -> Result<TypeName> {
    if node.kind() == ARRAY_TYPE && !words(node).starts_with("setof ") {
        return Ok(match type_name(&node.first_child().ok_or_else(|| misplaced(node))?)? {
            TypeName::User { name, .. } => TypeName::User { name, is_array: true },
            TypeName::BuiltIn(element, typmod) => {
                let array = element.array().or(element.element().and(Some(element)));
                TypeName::BuiltIn(array.ok_or_else(|| absent(node))?, typmod)
            }
        });
    }
    let written = words(node);
    let (keywords, numbers) = match written.split_once(" ( ") {
        Some((before, rest)) => {
            let (list, after) = rest.rsplit_once(" )").ok_or_else(|| misplaced(node))?;
            let numbers = list.split(',').map(|number| number.replace(' ', "").parse().ok());
            let numbers = numbers.collect::<Option<Vec<i32>>>();
            ([before, after].concat(), numbers.ok_or_else(|| misplaced(node))?)
        }
        None => (written, Vec::new()),
    };
    let ty = match Type::from_keywords(&keywords).or(Type::from_name(&keywords)) {
        Some(ty) => ty,
        None if node.kind() == PATH_TYPE => match named_type(node)? {
            TypeName::BuiltIn(ty, _) => ty,
            user if numbers.is_empty() => return Ok(user),
            _ => return Err(absent(node)),
        },
        None => return Err(absent(node)),
    };
    let (ty, numbers): (_, &[i32]) = match (keywords.as_str(), &numbers[..]) {
        _ if ty.category() == Category::Pseudo && ty != Type::Void => return Err(absent(node)),
        ("interval", [6]) => (ty, &[]),
        ("interval", [_, ..]) => return Err(absent(node)),
        ("char" | "character" | "nchar", []) => (ty, &[1]),
        ("float", [1..=FLOAT4_BITS]) => (Type::Float4, &[]),
        ("float", [1..=FLOAT8_BITS]) => (ty, &[]),
        ("float", [_]) => {
            let message = format!("precision for type float must be from 1 to {FLOAT8_BITS} bits");
            return Err(location(node).mark(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)));
        }
        (_, numbers) => (ty, numbers),
    };
    Ok(TypeName::BuiltIn(ty, Typmod::new(ty, numbers).at(location(node))?))
}

/// Resolves a type name that is quoted, qualified by a schema, or unknown.
fn named_type(node: &SyntaxNode) -> Result<TypeName> {
    let name = qualified_name(node)?;
    let is_builtin = name.schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
    match Type::from_name(&name.name).filter(|_| is_builtin) {
        _ if words(node).starts_with("setof ") => Err(absent(node)),
        Some(ty) => Ok(TypeName::BuiltIn(ty, Typmod::NONE)),
        None if is_builtin && ABSENT_TYPES.split(' ').any(|each| each == name.name) => {
            Err(absent(node))
        }
        None => Ok(TypeName::User { name, is_array: false }),
    }
}

fn absent(node: &SyntaxNode) -> Error {
    refuse_as(node, format_args!("the type {}", node.to_string().to_ascii_lowercase()))
}
