//! Naming types, and describing objects in messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use wakeline_catalog::{Address, ForeignType, Handle, Object, Part, SourceType, TypeDefinition};
use wakeline_types::{Oid, Result};
use wakeline_value::{Type, Typmod, UserType, Value, quote_identifier};

use super::Dictionary;
use crate::ast::{QualifiedName, TypeName};
use crate::bind::{find_type, typed_column};
use crate::context::Context;
use crate::syntax;

/// The enum or the domain that has this id, or whose array type has. The flag says which.
fn user_type(context: &Context, id: Oid) -> Option<(Arc<TypeDefinition>, bool)> {
    let found =
        context.catalog(|it| it.object(id).or_else(|| it.find(Handle::Part(id))))?.into_type()?;
    let is_array = found.reference().array_id() == id;
    let is_here = Some(found.database) == context.connection.database();
    (is_here && (is_array || found.id == id)).then_some((found, is_array))
}

/// The type of the values of the type `id`. A domain's are of its base type.
pub fn value_type(context: &Context, id: Oid) -> Option<Type> {
    Type::from_oid(id).or_else(|| match user_type(context, id)? {
        (ty, true) => ty.value_type().array(),
        (ty, false) => Some(ty.value_type()),
    })
}

impl Dictionary<'_> {
    pub fn types(&self) -> Vec<Arc<TypeDefinition>> {
        self.objects().filter_map(Object::into_type).collect()
    }

    /// The types that a relay's mirrors have on its source, apart from those that are built in here.
    pub fn source_types(&self) -> Vec<SourceType> {
        let mut found = BTreeMap::new();
        for table in self.objects().filter_map(Object::into_table) {
            let foreign = table.live_columns().filter_map(|(_, column)| column.foreign.as_deref());
            for ty in
                foreign.flat_map(ForeignType::all).filter(|ty| Type::from_oid(ty.id).is_none())
            {
                found.entry(ty.id).or_insert_with(|| ty.clone());
            }
        }
        found.into_values().collect()
    }

    pub fn is_type_visible(&self, ty: UserType) -> bool {
        let name =
            QualifiedName { schema: None, name: ty.name().to_owned(), at: Default::default() };
        Type::from_name(ty.name()).is_none()
            && find_type(self.context, &name).is_some_and(|it| it.id == ty.id)
    }

    /// `pg_type_is_visible`.
    pub fn is_type_id_visible(&self, id: Oid) -> Option<bool> {
        let of_user = || Some(self.is_type_visible(user_type(self.context, id)?.0.reference()));
        let of_source = || {
            let schema = |it: &ForeignType| Some(it.find(id)?.schema.clone());
            let schema = self.context.catalog(|catalog| catalog.find_foreign_type(id, schema))?;
            Some(schema == super::PG_CATALOG || self.context.search_path().contains(&schema))
        };
        Type::from_oid(id).map(|_| true).or_else(of_user).or_else(of_source)
    }

    /// `format_type`. With no modifier at all, a type has the name that messages use.
    pub fn type_name(&self, id: Oid, typmod: Option<Typmod>) -> Option<String> {
        if let Some(ty) = Type::from_oid(id) {
            return Some(
                typmod.map_or_else(|| ty.sql_name().to_owned(), |typmod| typmod.format(ty)),
            );
        }
        let foreign = |read: &dyn Fn(&ForeignType) -> Option<String>| {
            self.context.catalog(|catalog| catalog.find_foreign_type(id, read))
        };
        let Some((ty, is_array)) = user_type(self.context, id) else {
            let declared = |it: &ForeignType| {
                ((it.own.id, Some(it.typmod)) == (id, typmod)).then(|| it.declared.clone())
            };
            return foreign(&declared)
                .or_else(|| foreign(&|it| Some(it.find(id)?.sql_name.clone())));
        };
        let (name, brackets) = (quote_identifier(&ty.name), if is_array { "[]" } else { "" });
        Some(match self.is_type_visible(ty.reference()) {
            true => format!("{name}{brackets}"),
            false => format!("{}.{name}{brackets}", quote_identifier(&ty.schema)),
        })
    }

    /// `pg_typeof` of a value of type `ty`, which may come straight from a column of a domain.
    pub fn type_of(&self, column: Option<(Oid, usize)>, ty: Type) -> Value {
        let domain = column.and_then(|(id, place)| self.object(id)?.columns().get(place)?.domain);
        self.named(Type::Regtype, domain.map_or(ty.oid(), |domain| domain.id))
    }

    pub(super) fn type_id(&self, text: &str) -> Result<Oid> {
        match (
            Value::parse(Type::Regtype, text, &self.context.style),
            syntax::parse_type_name(text),
        ) {
            (Ok(Value::Named(id, _)), _) => Ok(id),
            (_, Ok(TypeName::BuiltIn(ty, _))) => Ok(ty.oid()),
            (_, Ok(name @ TypeName::User { .. })) => Ok(typed_column(self.context, "", &name)
                .map_err(|it| it.without_position())?
                .type_id()),
            (built_in, _) => built_in.map(|_| Oid(0)),
        }
    }

    /// What a message calls an object or its part, such as `column a of table t`.
    pub fn describe(&self, address: Address) -> String {
        let Some(object) = self.object(address.object) else {
            return format!("object {}", address.object);
        };
        let name = match &object {
            Object::Type(ty) => self.type_name(ty.id, None),
            _ => self.relation(object.id()).map(|relation| self.display_name(&relation)),
        };
        let whole = format!("{} {}", object.kind_name(), name.as_deref().unwrap_or(object.name()));
        let column = |place: usize| format!("column {} of {whole}", object.columns()[place].name);
        match address.part {
            Part::Whole => whole,
            Part::Column(place) => column(place),
            Part::Default(place) => format!("default value for {}", column(place)),
            Part::Index(id) | Part::Constraint(id) => match self.constraint(id) {
                Some(constraint) => format!("constraint {} on {whole}", constraint.name),
                None => {
                    format!("index {}", self.named(Type::Regclass, id).to_text(&self.context.style))
                }
            },
        }
    }
}
