//! The template databases, and the copying of a template's objects into a new database.

use std::sync::Arc;

use wakeline_types::Oid;
use wakeline_value::UserType;

use crate::{
    Address, Check, Column, ColumnDefault, Database, Formula, Object, Part, ReplicaIdentity,
    SUPERUSER_ID, Table, TypeKind,
};

/// These have PostgreSQL's ids. They exist in every cluster, and are stored only once they change.
const TEMPLATES: [(Oid, &str); 2] = [(Oid(1), "template1"), (TEMPLATE0, "template0")];
pub const TEMPLATE0: Oid = Oid(4);

impl Database {
    pub(crate) fn templates() -> impl Iterator<Item = Database> {
        TEMPLATES.into_iter().map(|(id, name)| Database {
            is_template: true,
            refuses_connections: id == TEMPLATE0,
            ..Database::new(id, name, SUPERUSER_ID)
        })
    }

    pub fn is_built_in_template(&self) -> bool {
        TEMPLATES.iter().any(|(id, _)| *id == self.id)
    }
}

/// Replaces the ids in a definition. `replace` must keep an id that follows another next to it.
struct Renumbering<F>(F);

impl<F: Fn(Oid) -> Oid> Renumbering<F> {
    fn ids<'a>(&self, ids: impl IntoIterator<Item = &'a mut Oid>) {
        ids.into_iter().for_each(|id| *id = (self.0)(*id));
    }

    fn user_type(&self, mut ty: UserType) -> UserType {
        self.ids([&mut ty.id]);
        ty
    }

    fn addresses<'a>(&self, addresses: impl IntoIterator<Item = &'a mut Address>) {
        for Address { object, part } in addresses {
            self.ids([object]);
            if let Part::Index(id) | Part::Constraint(id) = part {
                self.ids([id]);
            }
        }
    }

    fn formula(&self, formula: &mut Formula) {
        self.addresses(&mut formula.uses);
    }

    fn checks(&self, checks: &mut [Check]) {
        for check in checks {
            self.ids([&mut check.id]);
            self.formula(&mut check.condition);
        }
    }

    fn column(&self, column: &mut Column) {
        column.ty = column.ty.map_user_type(|ty| self.user_type(ty));
        column.domain = column.domain.map(|ty| self.user_type(ty));
        self.ids(&mut column.owned_sequence);
        self.addresses(&mut column.default_uses);
        if let Some(ColumnDefault::Sequence(id)) = &mut column.default {
            self.ids([id]);
        }
        column.generated.iter_mut().for_each(|generated| self.formula(&mut generated.formula));
    }

    fn table(&self, table: &mut Table) {
        self.ids([&mut table.id, &mut table.database, &mut table.space]);
        self.ids(table.primary_key.iter_mut().map(|key| &mut key.id));
        table.columns.iter_mut().for_each(|column| self.column(column));
        self.checks(&mut table.checks);
        if let ReplicaIdentity::Index(id) = &mut table.replica_identity {
            self.ids([id]);
        }
        for key in &mut table.foreign_keys {
            self.ids([&mut key.id, &mut key.parent, &mut key.parent_index]);
        }
        for index in &mut table.indexes {
            self.ids([&mut index.id, &mut index.space]);
            for computed in index.computed_mut() {
                self.formula(&mut computed.formula);
                computed.compiled.map_user_types(|ty| self.user_type(ty));
            }
        }
    }
}

impl Object {
    /// This object with `replace` applied to its database, and to each id of that database that it
    /// holds. Returns `None` for a kind of object that a new database does not inherit.
    pub fn renumbered(mut self, replace: impl Fn(Oid) -> Oid) -> Option<Object> {
        let each = Renumbering(replace);
        match &mut self {
            Object::Table(table) => each.table(Arc::make_mut(table)),
            Object::Sequence(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database, &mut it.counter]);
            }
            Object::Schema(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database]);
            }
            Object::Extension(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database]);
            }
            Object::Comment(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database]);
                each.addresses([&mut it.subject]);
            }
            Object::View(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database]);
                each.addresses(&mut it.uses);
                it.columns.iter_mut().for_each(|column| each.column(column));
            }
            Object::Type(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database]);
                match &mut it.kind {
                    TypeKind::Enum(labels) => each.ids(labels.0.iter_mut().map(|it| &mut it.id)),
                    TypeKind::Domain(domain) => {
                        each.column(&mut domain.value);
                        each.checks(&mut domain.checks);
                    }
                }
            }
            Object::Publication(it) => {
                let it = Arc::make_mut(it);
                each.ids([&mut it.id, &mut it.database]);
                for member in it.tables.iter_mut().flatten().map(Arc::make_mut) {
                    each.ids([&mut member.id, &mut member.table]);
                }
                it.schemas.iter_mut().for_each(|it| each.ids([&mut it.id, &mut it.schema]));
            }
            Object::Database(_)
            | Object::Role(_)
            | Object::Subscription(_)
            | Object::SubscribedTable(_)
            | Object::Origin(_) => return None,
        }
        Some(self)
    }
}
