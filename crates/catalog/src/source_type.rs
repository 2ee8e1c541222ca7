//! The types of a relay's source that are not among Wakeline's own.
//!
//! A column carries the descriptions of its type with it, so they change and go with its table.

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;
use wakeline_value::{Typmod, quote_identifier};

use crate::{Object, PUBLIC, View};

/// PostgreSQL gives a type of its own the same id, below this, on every server.
const FIRST_UNFIXED_ID: Oid = Oid(10_000);
/// The bit that keeps the ids of the source's other types apart from those of local objects.
const SOURCE_ID_BIT: u32 = 1 << 30;

const PG_CATALOG: &str = "pg_catalog";

/// The type that a mirror's column has on the source. The column's own `ty` is how it is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignType {
    pub own: SourceType,
    /// The types that `own` is built of: its base, its elements and its fields, and then theirs.
    pub parts: Vec<SourceType>,
    pub typmod: Typmod,
    /// The name with its modifier, such as `bit(3)`.
    pub declared: String,
    /// Whether the stored type has the same binary form.
    pub has_binary_form: bool,
}

/// A row of the source's `pg_type`. Its ids are as [`shown_type_id`] gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceType {
    pub id: Oid,
    pub schema: String,
    pub name: String,
    /// The name as SQL spells it, such as `bit varying` for `varbit`.
    pub sql_name: String,
    /// `typtype`.
    pub kind: char,
    /// `typcategory`.
    pub category: char,
    pub length: i16,
    pub delimiter: char,
    pub not_null: bool,
    pub element: Option<Oid>,
    pub array: Option<Oid>,
    /// A domain's base type, and its modifier.
    pub base: Option<(Oid, Typmod)>,
    /// The labels of an enum, in the order of their creation.
    pub labels: Vec<SourceLabel>,
    /// The numbers and the types of a composite type's fields. A range has its subtype as field 0.
    pub fields: Vec<(i16, Oid)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceLabel {
    pub id: Oid,
    pub text: String,
    /// `enumsortorder`, as text.
    pub order: String,
    /// The transaction that last wrote the label, which reveals a rename that was undone.
    pub xmin: u32,
}

/// The id under which a relay shows one of its source's types.
pub fn shown_type_id(on_source: Oid) -> Oid {
    if on_source < FIRST_UNFIXED_ID { on_source } else { Oid(on_source.0 ^ SOURCE_ID_BIT) }
}

impl SourceType {
    pub const DOMAIN: char = 'd';
    pub const ENUM: char = 'e';

    /// A type of which only the name is known. An empty schema stands for `pg_catalog`.
    pub fn named(id: Oid, schema: &str, name: &str) -> SourceType {
        let schema = if schema.is_empty() { PG_CATALOG } else { schema };
        let sql_name = match schema {
            PUBLIC | PG_CATALOG => quote_identifier(name).into_owned(),
            _ => format!("{}.{}", quote_identifier(schema), quote_identifier(name)),
        };
        SourceType {
            id,
            schema: schema.to_owned(),
            name: name.to_owned(),
            sql_name,
            kind: 'b',
            category: 'U',
            length: -1,
            delimiter: ',',
            ..SourceType::default()
        }
    }

    pub fn is_built_in(&self) -> bool {
        self.id < FIRST_UNFIXED_ID
    }

    pub fn is_array(&self) -> bool {
        self.element.is_some() && self.length < 0
    }

    /// Whether every value that was written under `earlier` still has the same text.
    pub fn extends(&self, earlier: &SourceType) -> bool {
        let is_kept = |(old, new): (&SourceLabel, &SourceLabel)| {
            (old.id, &old.text, old.xmin) == (new.id, &new.text, new.xmin)
        };
        self.fields == earlier.fields
            && self.labels.len() >= earlier.labels.len()
            && earlier.labels.iter().zip(&self.labels).all(is_kept)
    }
}

impl ForeignType {
    pub fn all(&self) -> impl Iterator<Item = &SourceType> {
        std::iter::once(&self.own).chain(&self.parts)
    }

    pub fn find(&self, id: Oid) -> Option<&SourceType> {
        self.all().find(|ty| ty.id == id)
    }

    /// The type that is left when every domain has been replaced by its base, and its modifier.
    pub fn base(&self) -> (&SourceType, Typmod) {
        let below = |(ty, _): &(&SourceType, Typmod)| {
            let (id, typmod) = ty.base?;
            Some((self.find(id)?, typmod))
        };
        let chain = std::iter::successors(Some((&self.own, self.typmod)), below);
        // The limit ends a cycle, which only a faulty source could send.
        chain.take(1 + self.parts.len()).last().unwrap_or((&self.own, self.typmod))
    }

    /// The schema and the name in the Type message that `pgoutput` sends for the column, if any.
    pub fn announced_name(&self) -> Option<[&str; 2]> {
        let SourceType { schema, name, .. } = self.base().0;
        let schema = if schema == PG_CATALOG { "" } else { schema };
        (!self.own.is_built_in()).then_some([schema, name])
    }
}

impl View<'_> {
    /// Passes a foreign type in which the type `id` has a part to `read`, until that returns a value.
    pub fn find_foreign_type<T>(
        &self,
        id: Oid,
        read: impl Fn(&ForeignType) -> Option<T>,
    ) -> Option<T> {
        self.candidates([id]).into_iter().filter_map(Object::into_table).find_map(|table| {
            let foreign = table.live_columns().filter_map(|(_, column)| column.foreign.as_deref());
            foreign.filter(|it| it.find(id).is_some()).find_map(&read)
        })
    }
}
