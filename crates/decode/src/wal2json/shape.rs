//! A table's names, types and defaults, encoded once as JSON.

use wakeline_catalog::{Column, ColumnDefault, PUBLIC, SourceType, Table, View};
use wakeline_value::{Category, Type, quote_identifier};

use super::json::write_string;
use super::options::{Format, Options};

/// An attribute of a column that the output can include beside its value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attribute {
    Name,
    Type,
    TypeOid,
    Position,
    Optional,
    Default,
}

impl Attribute {
    pub fn is_included(self, options: &Options) -> bool {
        let include = &options.include;
        match self {
            Attribute::Name => true,
            Attribute::Type => include.types,
            Attribute::TypeOid => include.type_oids,
            Attribute::Position => include.positions,
            Attribute::Optional => include.not_null,
            Attribute::Default => include.default,
        }
    }
}

/// The JSON text of each of a column's [`Attribute`]s.
pub(super) struct Attributes([Vec<u8>; 6]);

impl Attributes {
    /// Returns one entry for every column, including dropped ones.
    pub fn of(catalog: View<'_>, table: &Table, options: &Options) -> Vec<Attributes> {
        let attributes = |(position, column): (usize, &Column)| {
            Attributes([
                string(&column.name),
                string(type_name(column, options)),
                column.type_id().to_string().into(),
                (position + 1).to_string().into(),
                (!column.not_null).to_string().into(),
                default(catalog, column).map_or("null".into(), string),
            ])
        };
        table.columns.iter().enumerate().map(attributes).collect()
    }

    pub fn get(&self, attribute: Attribute) -> &[u8] {
        &self.0[attribute as usize]
    }
}

fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut out = Vec::new();
    write_string(text, &mut out);
    out
}

fn type_name(column: &Column, options: &Options) -> String {
    if let Some(domain) = column.domain.filter(|_| !options.include.domain_data_type) {
        return domain.sql_name().into();
    }
    // Format 2 has the modifier whatever `include-typmod` says.
    let bare = options.format == Format::Transactions && !options.include.typmod;
    match column.foreign.as_deref() {
        Some(it) if it.own.kind == SourceType::DOMAIN && options.include.domain_data_type => {
            if let (base, _) = it.base()
                && base.id != column.ty.oid()
            {
                return if bare { &base.name } else { &base.sql_name }.clone();
            }
        }
        Some(it) => return if bare { &it.own.name } else { &it.declared }.clone(),
        None => {}
    }
    match bare || column.ty == Type::Char {
        true => column.ty.name().into(),
        false => column.typmod.format(column.ty),
    }
}

fn default(catalog: View<'_>, column: &Column) -> Option<String> {
    match column.default.as_ref().filter(|_| column.identity.is_none())? {
        ColumnDefault::Expression(text) if is_string_literal(text) => {
            // A literal is shown with a cast to its type, unless it is a number or a boolean.
            let plain = matches!(column.ty.category(), Category::Number | Category::Boolean);
            let ty = wakeline_value::Typmod::NONE.format(column.ty);
            Some(if plain { text.clone() } else { format!("{text}::{ty}") })
        }
        ColumnDefault::Expression(text) | ColumnDefault::Foreign(text) => Some(text.clone()),
        ColumnDefault::Sequence(id) => {
            let sequence = catalog.object(*id)?.into_sequence()?;
            let name = match quote_identifier(&sequence.name) {
                name if sequence.schema == PUBLIC => name.into_owned(),
                name => format!("{}.{name}", quote_identifier(&sequence.schema)),
            };
            Some(format!("nextval('{}'::regclass)", name.replace('\'', "''")))
        }
    }
}

fn is_string_literal(text: &str) -> bool {
    let inside = text.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\''));
    inside.is_some_and(|inside| !inside.replace("''", "").contains('\''))
}
