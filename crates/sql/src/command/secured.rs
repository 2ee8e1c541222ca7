//! Finding and updating the objects that have an owner and an ACL.

use wakeline_catalog::{Handle, Object, PUBLIC, Privileges, Protection, Securable};
use wakeline_engine::{LockMode, undefined_schema};
use wakeline_types::{Error, Result, SqlState};

use crate::access::Need;
use crate::ast::Objects;
use crate::bind::{open_object_for, undefined_table};
use crate::context::Context;

/// An object with its owner and ACL. For the schema `public`, the object is its database.
pub(super) struct Secured {
    pub object: Object,
    pub protection: Protection,
}

impl Secured {
    pub fn all_of(object: Object) -> impl Iterator<Item = Secured> {
        let database = object.clone().into_database().filter(|it| !it.lacks_first_public);
        let public = database.map(|database| database.public_protection());
        let protections = object.protection().into_iter().chain(public);
        protections.map(move |protection| Secured { object: object.clone(), protection })
    }

    fn of(object: Object, kind: Securable) -> Option<Secured> {
        Secured::all_of(object).find(|each| each.protection.kind == kind)
    }

    pub fn name(&self) -> &str {
        match (&self.object, self.protection.kind) {
            (Object::Database(_), Securable::Schema) => PUBLIC,
            (object, _) => object.name(),
        }
    }

    /// Locks the object and returns its latest version, or `None` if it has been dropped.
    pub fn locked(&self, context: &Context, mode: LockMode) -> Result<Option<Secured>> {
        let (transaction, id) = (context.transaction()?, self.object.id());
        transaction.lock_id(id, mode)?;
        transaction.store_template(id)?;
        let latest = context.catalog(|catalog| catalog.object(id));
        Ok(latest.and_then(|object| Secured::of(object, self.protection.kind)))
    }

    pub fn save(&self, context: &Context, protection: Protection) -> Result<()> {
        match protection == self.protection {
            true => Ok(()),
            false => context.transaction()?.alter(self.object.protected_by(protection)),
        }
    }

    pub fn require_owner(&self, context: &Context) -> Result<()> {
        context.authority().require_owner(self.protection.owner, self.protection.kind, self.name())
    }

    pub fn schema(context: &Context, name: &str) -> Result<Secured> {
        let database = context.transaction()?.database();
        let found = context.catalog(|catalog| match name {
            PUBLIC if catalog.has_first_public(database) => {
                catalog.database(database).map(Object::Database)
            }
            _ => catalog.find(Handle::Schema { database, name: name.to_owned() }),
        });
        found.and_then(|object| Secured::of(object, Securable::Schema)).ok_or_else(|| match name {
            "pg_catalog" | "information_schema" => {
                Error::unsupported("changing the privileges of a system schema")
            }
            _ => undefined_schema(name),
        })
    }

    /// Resolves `objects` without locking them, so that no session queues behind a role that will
    /// be refused.
    pub fn find(context: &Context, objects: &Objects) -> Result<Vec<Secured>> {
        let database = context.transaction()?.database();
        let relation = |kind, name| {
            let found =
                open_object_for(context, name, Need::SchemaUsage, |transaction, schema, name| {
                    Ok(transaction.catalog(|catalog| catalog.relation(database, schema, name)))
                })?;
            let found = found.ok_or_else(|| undefined_table("relation", name))?;
            let fits = |it: &Secured| {
                it.name() == name.name && (kind == Securable::Table || it.protection.kind == kind)
            };
            Secured::all_of(found).find(fits).ok_or_else(|| {
                Error::new(
                    SqlState::WRONG_OBJECT_TYPE,
                    format!("\"{}\" is not a {kind}", name.name),
                )
            })
        };
        let named_database = |name: &String| {
            let found =
                context.catalog(|catalog| catalog.database_named(name)).map(Object::Database);
            let found = found.and_then(|object| Secured::of(object, Securable::Database));
            found.ok_or_else(|| super::databases::undefined_database(name))
        };
        match objects {
            Objects::Relations(kind, names) => names.iter().map(|it| relation(*kind, it)).collect(),
            Objects::Schemas(names) => {
                names.iter().map(|it| Secured::schema(context, it)).collect()
            }
            Objects::Databases(names) => names.iter().map(named_database).collect(),
            Objects::AllInSchemas(kind, schemas) => {
                for schema in schemas {
                    Secured::schema(context, schema)?;
                    context.require_on_schema(context.current_user(), schema, Privileges::USAGE)?;
                }
                let within = |it: &Object| {
                    it.database() == database && schemas.iter().any(|s| Some(&**s) == it.schema())
                };
                let all = context.catalog(|catalog| catalog.objects()).into_iter().filter(within);
                Ok(all.filter_map(|object| Secured::of(object, *kind)).collect())
            }
        }
    }
}
