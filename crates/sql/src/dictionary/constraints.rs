//! The constraints of tables and domains, as `pg_constraint` lists them.

use std::sync::Arc;

use wakeline_catalog::{Check, Deferral, ForeignKey, Handle, Index, Object, Table};
use wakeline_types::Oid;

use super::Dictionary;
use crate::bind::domain_table;

/// A default and a `NOT NULL` constraint have no id in the catalog. Theirs is made of a flag, the low
/// bits of their holder's id, and their column's position.
const DERIVED: u32 = 1 << 31;
const POSITION_BITS: u32 = 11;
const HOLDERS: u32 = DERIVED >> POSITION_BITS;

pub fn derived_id(holder: Oid, position: usize) -> Oid {
    Oid(DERIVED | (holder.0 % HOLDERS) << POSITION_BITS | position as u32)
}

pub struct Constraint {
    /// A primary key or a unique constraint has the same id as its index.
    pub id: Oid,
    pub name: String,
    /// For a domain, this has the domain's schema and its value as its one column.
    pub table: Arc<Table>,
    pub domain: Option<Oid>,
    pub rule: Rule,
}

pub enum Rule {
    Key(Index),
    Check(Check),
    ForeignKey(ForeignKey),
    NotNull(usize),
}

impl Constraint {
    fn all_of(object: Object) -> Vec<Constraint> {
        let (table, domain, not_nulls) = match &object {
            Object::Table(table) => (table.clone(), None, table.not_null_names().collect()),
            Object::Type(ty) if let Some(domain) = ty.domain() => {
                let (schema, checks) = (ty.schema.clone(), domain.checks.clone());
                let table = Table { schema, checks, ..domain_table(&domain.value) };
                (
                    table.into(),
                    Some(ty.id),
                    Vec::from_iter(domain.not_null_name(&ty.name).map(|it| (0, it))),
                )
            }
            _ => return Vec::new(),
        };
        let keys = table.all_indexes().filter(|index| index.constraint);
        keys.map(|it| (it.id, it.name.clone(), Rule::Key(it)))
            .chain(table.checks.iter().map(|it| (it.id, it.name.clone(), Rule::Check(it.clone()))))
            .chain(
                table
                    .foreign_keys
                    .iter()
                    .map(|it| (it.id, it.name.clone(), Rule::ForeignKey(it.clone()))),
            )
            .chain(
                not_nulls
                    .into_iter()
                    .map(|(at, name)| (derived_id(object.id(), at), name, Rule::NotNull(at))),
            )
            .map(|(id, name, rule)| Constraint { id, name, table: table.clone(), domain, rule })
            .collect()
    }

    /// The positions of the columns that it constrains.
    pub fn positions(&self) -> Vec<usize> {
        match &self.rule {
            Rule::Key(index) => index.positions().collect(),
            Rule::Check(check) => check.condition.positions().collect(),
            Rule::ForeignKey(key) => key.columns.clone(),
            Rule::NotNull(place) => vec![*place],
        }
    }

    pub fn foreign_key(&self) -> Option<&ForeignKey> {
        if let Rule::ForeignKey(key) = &self.rule { Some(key) } else { None }
    }

    pub fn deferral(&self) -> Deferral {
        self.foreign_key().map(|key| key.deferral).unwrap_or_default()
    }

    pub fn is_valid(&self) -> bool {
        !matches!(
            self.rule,
            Rule::Check(Check { not_valid: true, .. })
                | Rule::ForeignKey(ForeignKey { not_valid: true, .. })
        )
    }
}

impl Dictionary<'_> {
    pub fn constraints(&self) -> Vec<Constraint> {
        self.objects().flat_map(Constraint::all_of).collect()
    }

    pub fn constraint(&self, id: Oid) -> Option<Constraint> {
        let within = |holder| Constraint::all_of(holder).into_iter().find(|it| it.id == id);
        self.find(Handle::Part(id)).and_then(within).or_else(|| {
            let low = id.0.checked_sub(DERIVED)? >> POSITION_BITS;
            (low..DERIVED)
                .step_by(HOLDERS as usize)
                .filter_map(|it| self.object(Oid(it)))
                .find_map(within)
        })
    }
}
