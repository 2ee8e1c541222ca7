//! Finding types by name, and the labels of enums.

use std::sync::Arc;

use wakeline_catalog::{Column, TypeDefinition};
use wakeline_expr::{Expr, ExprKind};
use wakeline_types::{Error, Result};
use wakeline_value::{Style, Type, Value};

use crate::ast::{Locate, QualifiedName, TypeName};
use crate::context::Context;
use crate::dictionary::{INFORMATION_SCHEMA, undefined_object};

/// The domains of `information_schema`, which clients cast to, and their base types.
const STANDARD_DOMAINS: [(&str, Type); 5] = [
    ("cardinal_number", Type::Int4),
    ("character_data", Type::Varchar),
    ("sql_identifier", Type::Name),
    ("time_stamp", Type::Timestamptz),
    ("yes_or_no", Type::Varchar),
];

pub fn find_type(context: &Context, name: &QualifiedName) -> Option<Arc<TypeDefinition>> {
    let database = context.connection.database()?;
    let within =
        |schema: &String| context.catalog(|it| it.type_named(database, schema, &name.name));
    context.schemas_for(name).iter().find_map(within)
}

/// A column called `name` of the type `ty`, with no constraint or default of its own.
pub fn typed_column(context: &Context, name: &str, ty: &TypeName) -> Result<Column> {
    let (written, is_array) = match ty {
        TypeName::BuiltIn(ty, typmod) => {
            return Ok(Column { typmod: *typmod, ..Column::new(name, *ty) });
        }
        TypeName::User { name, is_array } => (name, *is_array),
    };
    if written.schema.as_deref() == Some(INFORMATION_SCHEMA)
        && let Some((_, base)) = STANDARD_DOMAINS.iter().find(|it| it.0 == written.name)
    {
        return Ok(Column::new(name, base.array().filter(|_| is_array).unwrap_or(*base)));
    }
    let found = find_type(context, written);
    if found.is_none() && names_a_relation(context, written) {
        return Err(Error::unsupported("a table's name as a type")).at(written.at);
    }
    let definition = found.ok_or_else(|| undefined_type(written)).at(written.at)?;
    match (definition.domain(), is_array) {
        (None, false) => Ok(Column::new(name, Type::Enum(definition.reference()))),
        (None, true) => Ok(Column::new(name, Type::EnumArray(definition.reference()))),
        (Some(domain), false) => Ok(Column {
            typmod: domain.value.typmod,
            collation: domain.value.collation.clone(),
            domain: Some(definition.reference()),
            ..Column::new(name, domain.value.ty)
        }),
        (Some(_), true) => Err(Error::unsupported("an array of a domain")).at(written.at),
    }
}

fn names_a_relation(context: &Context, name: &QualifiedName) -> bool {
    let Some(database) = context.connection.database() else { return false };
    let is_within =
        |schema: &String| context.catalog(|it| it.relation(database, schema, &name.name)).is_some();
    context.schemas_for(name).iter().any(is_within)
}

pub fn undefined_type(name: &QualifiedName) -> Error {
    undefined_object("type", &name.to_string())
}

impl Context {
    /// Reads the text of a value of an enum, or of its array.
    pub fn read_labels(&self, ty: Type, text: &str) -> Result<Value> {
        self.resolve_labels(ty, Value::parse(ty, text, &Style::default())?)
    }

    pub fn resolve_labels(&self, ty: Type, parsed: Value) -> Result<Value> {
        let Some(labelled) = ty.user_type() else { return Ok(parsed) };
        self.catalog(|catalog| catalog.type_definition(labelled))?.resolve(parsed)
    }
}

/// Makes a constant of each string that is cast to an enum, so that the expression can be stored and
/// compared with others.
pub(super) fn fold_labels(context: &Context, expr: &mut Expr) -> Result<()> {
    expr.rewrite(&mut |kind| match kind {
        ExprKind::Cast(operand, ty) if ty.user_type().is_some() => match operand.as_constant() {
            Some(Value::Text(text)) => {
                context.read_labels(*ty, text).map(ExprKind::Constant).map(Some)
            }
            _ => Ok(None),
        },
        _ => Ok(None),
    })
}
