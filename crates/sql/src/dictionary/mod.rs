//! The catalog as PostgreSQL's clients know it: indexes and system views are relations, every
//! schema and role has an id, and definitions can be printed as SQL.
//!
//! The system views, their functions and the `reg*` types all read it through here. Nothing here
//! takes a lock.

mod constraints;
mod definitions;
mod deparse;
mod names;
mod publications;
mod relation;
mod types;

use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{
    Handle, Object, PUBLIC, PUBLIC_ID, Privileges, Protection, Role, Securable, Sequence, Table,
    UserView,
};
use wakeline_engine::Transaction;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Type;

pub use self::constraints::{Constraint, Rule, derived_id};
pub use self::publications::{Published, column_numbers};
pub use self::relation::Relation;
pub use self::types::value_type;
use crate::context::Context;
use crate::views;

pub const PG_CATALOG: &str = "pg_catalog";
pub const PG_CATALOG_ID: Oid = Oid(11);
pub const INFORMATION_SCHEMA: &str = "information_schema";

/// The access methods that an index may name, with PostgreSQL's ids. Only the first is built.
pub const INDEX_METHODS: [(i64, &str); 6] =
    [(403, "btree"), (405, "hash"), (783, "gist"), (2742, "gin"), (3580, "brin"), (4000, "spgist")];

/// The name of the operator class that PostgreSQL gives an index key of this type.
pub fn default_operator_class(ty: Type) -> String {
    let family = match ty {
        _ if ty.element().is_some() => "array",
        Type::Enum(_) => "enum",
        Type::Varchar => "text",
        Type::Cidr => "inet",
        _ => ty.name(),
    };
    format!("{family}_ops")
}

/// The built-in schemas, which have no object in the catalog.
const FIXED_SCHEMAS: [(Oid, &str); 3] =
    [(PG_CATALOG_ID, PG_CATALOG), (PUBLIC_ID, PUBLIC), (Oid(13000), INFORMATION_SCHEMA)];

pub fn undefined_object(noun: &str, name: &str) -> Error {
    Error::new(SqlState::UNDEFINED_OBJECT, format!("{noun} \"{name}\" does not exist"))
}

/// How a lookup in a system view identifies a relation.
#[derive(Clone, Copy)]
pub enum RelationKey<'a> {
    Id(Oid),
    /// This matches a relation in each schema.
    Name(&'a str),
}

/// One session's view of the catalog of its database.
pub struct Dictionary<'a> {
    pub context: &'a Context,
    transaction: Rc<Transaction>,
    /// If this is set, lists hold only what belongs to the same object as this relation.
    only: Option<RelationKey<'a>>,
}

impl<'a> Dictionary<'a> {
    pub fn of(context: &'a Context) -> Result<Dictionary<'a>> {
        Ok(Dictionary { context, transaction: context.transaction()?, only: None })
    }

    pub fn listing_only(self, relation: Option<RelationKey<'a>>) -> Dictionary<'a> {
        Dictionary { only: relation, ..self }
    }

    /// The objects of this database, and the roles, which are common to all.
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        let all = || self.transaction.catalog(|catalog| catalog.objects());
        let objects = match self.only {
            Some(RelationKey::Id(id)) => {
                Vec::from_iter(self.object(id).or_else(|| self.find(Handle::Part(id))))
            }
            Some(RelationKey::Name(name)) => {
                all().into_iter().filter(|object| has_relation_named(object, name)).collect()
            }
            None => all(),
        };
        objects.into_iter().filter(|object| self.sees(object))
    }

    pub fn object(&self, id: Oid) -> Option<Object> {
        self.transaction.catalog(|catalog| catalog.object(id)).filter(|object| self.sees(object))
    }

    pub fn find(&self, handle: Handle) -> Option<Object> {
        self.transaction.catalog(|catalog| catalog.find(handle)).filter(|object| self.sees(object))
    }

    fn sees(&self, object: &Object) -> bool {
        matches!(object, Object::Role(_)) || object.database() == self.transaction.database()
    }

    pub fn database_name(&self) -> Option<String> {
        self.context.database_name(self.transaction.database())
    }

    pub fn roles(&self) -> Vec<Arc<Role>> {
        self.transaction.catalog(|catalog| catalog.roles())
    }

    pub fn role_name(&self, id: Oid) -> Option<String> {
        Some(self.transaction.catalog(|catalog| catalog.role(id))?.name.clone())
    }

    pub fn schema_protection(&self, name: &str) -> Protection {
        let database = self.transaction.database();
        let stored = self.transaction.catalog(|catalog| catalog.schema_protection(database, name));
        stored.unwrap_or_else(|| Protection::of_system(Securable::Schema, Privileges::USAGE))
    }

    fn fixed_schemas(&self) -> impl Iterator<Item = (Oid, &'static str)> {
        let has_public =
            self.transaction.catalog(|it| it.has_first_public(self.transaction.database()));
        FIXED_SCHEMAS.into_iter().filter(move |(id, _)| has_public || *id != PUBLIC_ID)
    }

    pub fn schemas(&self) -> Vec<(Oid, String)> {
        // `only` does not apply here, since a row that was looked up can still refer to any schema.
        let objects = self.transaction.catalog(|catalog| catalog.objects()).into_iter();
        let created = objects.filter(|it| matches!(it, Object::Schema(_)) && self.sees(it));
        let fixed = self.fixed_schemas().map(|(id, name)| (id, name.to_owned()));
        fixed.chain(created.map(|schema| (schema.id(), schema.name().to_owned()))).collect()
    }

    pub fn schema_id(&self, name: &str) -> Option<Oid> {
        let fixed = self.fixed_schemas().find(|(_, each)| *each == name);
        fixed.map(|(id, _)| id).or_else(|| {
            let database = self.transaction.database();
            Some(self.find(Handle::Schema { database, name: name.to_owned() })?.id())
        })
    }

    /// The schemas of `search_path` that exist. With `implicit`, this includes `pg_catalog`, which
    /// is searched first if the path does not list it.
    pub fn search_path(&self, implicit: bool) -> Vec<String> {
        let mut path = Vec::new();
        for schema in self.context.search_path() {
            if !path.contains(&schema) && self.schema_id(&schema).is_some() {
                path.push(schema);
            }
        }
        if implicit && !path.iter().any(|schema| schema == PG_CATALOG) {
            path.insert(0, PG_CATALOG.to_owned());
        }
        path.splice(..0, self.context.temporary_schema().filter(|_| implicit));
        path
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.objects().filter_map(Object::into_table).collect()
    }

    pub fn views(&self) -> Vec<Arc<UserView>> {
        self.objects().filter_map(Object::into_view).collect()
    }

    pub fn sequences(&self) -> Vec<Arc<Sequence>> {
        self.objects().filter_map(Object::into_sequence).collect()
    }

    pub fn relations(&self) -> Vec<Relation> {
        let views = views::all().iter().filter(|view| match self.only {
            Some(RelationKey::Id(id)) => view.id == id,
            Some(RelationKey::Name(name)) => view.name == name,
            None => true,
        });
        let views = views.map(Relation::System);
        views.chain(self.objects().flat_map(Relation::all_of)).collect()
    }

    pub fn relation(&self, id: Oid) -> Option<Relation> {
        match self.object(id).or_else(|| self.find(Handle::Part(id))) {
            Some(object) => Relation::all_of(object).into_iter().find(|each| each.id() == id),
            None => views::all().iter().find(|view| view.id == id).map(Relation::System),
        }
    }

    pub fn relation_named(&self, schema: Option<&str>, name: &str) -> Option<Relation> {
        if let Some(view) = views::find(schema.unwrap_or(PG_CATALOG), name) {
            return Some(Relation::System(view));
        }
        let database = self.transaction.database();
        let within = |schema: &str| {
            let object = self.transaction.catalog(|all| all.relation(database, schema, name))?;
            Relation::all_of(object).into_iter().find(|each| each.name() == name)
        };
        let name = crate::ast::QualifiedName {
            schema: schema.map(str::to_owned),
            name: String::new(),
            at: Default::default(),
        };
        self.context.schemas_for(&name).iter().find_map(|schema| within(schema))
    }

    /// Whether the relation's unqualified name resolves to it, as in `pg_table_is_visible`.
    pub fn is_visible(&self, relation: &Relation) -> bool {
        self.relation_named(None, relation.name()).is_some_and(|found| found.id() == relation.id())
    }
}

fn has_relation_named(object: &Object, name: &str) -> bool {
    object.name() == name
        || matches!(object, Object::Table(table) if table.index_names().any(|it| it == name))
}
