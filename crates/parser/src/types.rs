//! Lowering the names of types.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Category, Type, Typmod};

use super::misplaced;
use super::parts::{location, qualified_name, refuse_as, words};
use crate::ast::Locate;

/// The types that PostgreSQL has and Wakeline lacks. These are reported as unsupported, and any
/// other unknown name as a type that does not exist.
const ABSENT_TYPES: &str = "box cidr circle datemultirange daterange int2vector int4multirange \
    int4range int8multirange int8range jsonpath line lseg macaddr macaddr8 money nummultirange \
    numrange oidvector path pg_snapshot point polygon regcollation regconfig regoper regoperator \
    regprocedure tid timetz tsquery tsrange tstzrange tsvector varbit xml";

/// The maximum precision in bits of a `real`, and below it of a `double precision`.
const FLOAT4_BITS: i32 = 24;
const FLOAT8_BITS: i32 = 53;

pub fn type_name(node: &SyntaxNode) -> Result<(Type, Typmod)> {
    if node.kind() == ARRAY_TYPE && !words(node).starts_with("setof ") {
        let (element, typmod) = type_name(&node.first_child().ok_or_else(|| misplaced(node))?)?;
        let array = element.array().or(element.element().and(Some(element)));
        return Ok((array.ok_or_else(|| absent(node))?, typmod));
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
        None if node.kind() == PATH_TYPE => named_type(node)?,
        None => return Err(absent(node)),
    };
    let (ty, numbers): (_, &[i32]) = match (keywords.as_str(), &numbers[..]) {
        _ if ty.category() == Category::Pseudo && ty != Type::Void => return Err(absent(node)),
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
    Ok((ty, Typmod::new(ty, numbers).at(location(node))?))
}

/// Resolves a type name that is quoted, qualified by a schema, or unknown.
fn named_type(node: &SyntaxNode) -> Result<Type> {
    let name = qualified_name(node)?;
    let is_builtin = name.schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
    match Type::from_name(&name.name).filter(|_| is_builtin) {
        _ if words(node).starts_with("setof ") => Err(absent(node)),
        Some(ty) => Ok(ty),
        None if is_builtin && ABSENT_TYPES.split(' ').any(|each| each == name.name) => {
            Err(absent(node))
        }
        None => {
            let message = format!("type \"{name}\" does not exist");
            Err(name.at.mark(Error::new(SqlState::UNDEFINED_OBJECT, message)))
        }
    }
}

fn absent(node: &SyntaxNode) -> Error {
    refuse_as(node, format_args!("the type {}", node.to_string().to_ascii_lowercase()))
}
