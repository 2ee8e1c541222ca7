//! `pg_relation_filenode`: the id of a relation's storage, by which WAL records refer to it.

use wakeline_types::Oid;
use wakeline_value::Value;

use super::{Section, ok};
use crate::dictionary::{Dictionary, Relation};

#[rustfmt::skip]
pub(super) const STORAGE: Section = &[
    ("pg_relation_filenode(regclass) -> oid", |context, v| {
        let id = match &v[0] {
            Value::Named(id, _) => *id,
            number => Oid(number.as_int()? as u32),
        };
        let storage = Dictionary::of(context)?.relation(id).and_then(|relation| match relation {
            Relation::Table(table) => Some(table.space),
            Relation::Index(_, index) => Some(index.space),
            Relation::Sequence(sequence) => Some(sequence.counter),
            Relation::View(_) => None,
        });
        ok(storage.map(|id| i64::from(id.0)))
    }),
];
