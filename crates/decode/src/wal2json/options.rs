//! The options of `wal2json`.

use wakeline_catalog::Table;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Style;

use crate::PluginOptions;
use crate::options::{flag, unknown, unparsable};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Format {
    /// An object for each transaction.
    #[default]
    Transactions,
    /// An object for each change.
    Changes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Insert,
    Update,
    Delete,
    Truncate,
}

impl Action {
    const ALL: [Action; 4] = [Action::Insert, Action::Update, Action::Delete, Action::Truncate];

    pub fn name(self) -> &'static str {
        match self {
            Action::Insert => "insert",
            Action::Update => "update",
            Action::Delete => "delete",
            Action::Truncate => "truncate",
        }
    }
}

/// The `include-` options.
#[derive(Default)]
pub(super) struct Include {
    pub transaction: bool,
    pub xids: bool,
    pub timestamp: bool,
    pub origin: bool,
    pub lsn: bool,
    pub schemas: bool,
    pub types: bool,
    pub typmod: bool,
    /// Whether a domain goes by the name of its base type.
    pub domain_data_type: bool,
    pub type_oids: bool,
    pub positions: bool,
    pub not_null: bool,
    pub default: bool,
    pub primary_key: bool,
}

#[derive(Default)]
pub(super) struct Options {
    pub format: Format,
    pub style: Style,
    pub include: Include,
    pub pretty: bool,
    pub in_chunks: bool,
    pub numbers_as_strings: bool,
    pub actions: Vec<Action>,
    pub filtered_origins: Vec<u32>,
    added_tables: Vec<TablePattern>,
    filtered_tables: Vec<TablePattern>,
    /// The message prefixes to send. An empty list means all.
    added_prefixes: Vec<String>,
    filtered_prefixes: Vec<String>,
}

/// `None` matches any name.
#[derive(Default)]
struct TablePattern {
    schema: Option<String>,
    name: Option<String>,
}

impl Options {
    pub fn parse(given: &PluginOptions, style: Style) -> Result<Options> {
        let mut options = Options {
            include: Include {
                transaction: true,
                schemas: true,
                types: true,
                typmod: true,
                ..Include::default()
            },
            style,
            actions: Action::ALL.into(),
            added_tables: vec![TablePattern::default()],
            ..Options::default()
        };
        for (name, value) in given {
            options.set(name, value.as_deref())?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: Option<&str>) -> Result<()> {
        if let Some(switch) = self.switch(name) {
            *switch = flag(name, value)?;
            return Ok(());
        }
        let text = value.unwrap_or_default();
        let malformed = || unparsable(SqlState::INVALID_NAME, name, text);
        let invalid = |item: &str| unparsable(SqlState::INVALID_PARAMETER_VALUE, name, item);
        let items = || split_list(text).ok_or_else(malformed);
        let words = || items().map(|items| items.into_iter().map(unescape));
        let tables = || -> Result<Vec<TablePattern>> {
            let patterns = items()?.into_iter().map(TablePattern::parse);
            patterns.collect::<Option<_>>().ok_or_else(|| {
                malformed().hint("Name each table as schema.table. Either part may be *.")
            })
        };
        match name {
            "format-version" => {
                let version = value.map_or(Ok(1), |text| text.trim().parse());
                self.format = format(version.map_err(|_| invalid(text))?)?;
            }
            "actions" if value.is_none() => {}
            "actions" => {
                let action = |word: String| {
                    let found = Action::ALL.into_iter().find(|action| action.name() == word);
                    found.ok_or_else(|| invalid(&word))
                };
                self.actions = words()?.map(action).collect::<Result<_>>()?;
            }
            "filter-origins" => {
                for word in words()? {
                    self.filtered_origins.push(word.parse().map_err(|_| invalid(&word))?);
                }
            }
            "add-tables" => self.added_tables = tables()?,
            "filter-tables" => self.filtered_tables.extend(tables()?),
            "add-msg-prefixes" => self.added_prefixes.extend(words()?),
            "filter-msg-prefixes" => self.filtered_prefixes.extend(words()?),
            "include-unchanged-toast" => {
                let message = format!("parameter \"{name}\" was deprecated");
                return Err(Error::new(SqlState::INVALID_NAME, message)
                    .hint("Leave it out: an update always has the whole new row."));
            }
            _ => return Err(unknown(name, value)),
        }
        Ok(())
    }

    fn switch(&mut self, name: &str) -> Option<&mut bool> {
        let include = &mut self.include;
        Some(match name {
            "include-transaction" => &mut include.transaction,
            "include-xids" => &mut include.xids,
            "include-timestamp" => &mut include.timestamp,
            "include-origin" => &mut include.origin,
            "include-lsn" => &mut include.lsn,
            "include-schemas" => &mut include.schemas,
            "include-types" => &mut include.types,
            "include-typmod" => &mut include.typmod,
            "include-domain-data-type" => &mut include.domain_data_type,
            "include-type-oids" => &mut include.type_oids,
            "include-column-positions" => &mut include.positions,
            "include-not-null" => &mut include.not_null,
            "include-default" => &mut include.default,
            "include-pk" => &mut include.primary_key,
            "pretty-print" => &mut self.pretty,
            "write-in-chunks" => &mut self.in_chunks,
            "numeric-data-types-as-string" => &mut self.numbers_as_strings,
            _ => return None,
        })
    }

    pub fn wants_table(&self, table: &Table) -> bool {
        let any = |patterns: &[TablePattern]| patterns.iter().any(|each| each.matches(table));
        any(&self.added_tables) && !any(&self.filtered_tables)
    }

    pub fn wants_prefix(&self, prefix: &str) -> bool {
        let any = |prefixes: &[String]| prefixes.iter().any(|each| each == prefix);
        (self.added_prefixes.is_empty() || any(&self.added_prefixes))
            && !any(&self.filtered_prefixes)
    }
}

fn format(version: i32) -> Result<Format> {
    let limit = match version {
        1 => return Ok(Format::Transactions),
        2 => return Ok(Format::Changes),
        ..1 => "1 or higher",
        3.. => "2 or lower",
    };
    let message =
        format!("client sent format_version={version} but we only support format {limit}");
    Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message))
}

impl TablePattern {
    fn parse(item: &str) -> Option<TablePattern> {
        let (schema, rest) = split_unescaped(item, |next| next == '.');
        let part = |text: &str| (text != "*").then(|| unescape(text));
        Some(TablePattern { schema: part(schema), name: part(rest.strip_prefix('.')?) })
    }

    fn matches(&self, table: &Table) -> bool {
        self.schema.as_ref().is_none_or(|schema| *schema == table.schema)
            && self.name.as_ref().is_none_or(|name| *name == table.name)
    }
}

/// Reads `a, b\ c`. The items keep their backslashes.
fn split_list(text: &str) -> Option<Vec<&str>> {
    let mut items = Vec::new();
    let mut rest = text.trim_ascii_start();
    while !rest.is_empty() {
        if !items.is_empty() {
            rest = rest.strip_prefix(',')?.trim_ascii_start();
        }
        let (item, after) = split_unescaped(rest, |next| next == ',' || next.is_ascii_whitespace());
        items.push(Some(item).filter(|item| !item.is_empty())?);
        rest = after.trim_ascii_start();
    }
    Some(items)
}

/// Splits before the first character that `ends` accepts and that no backslash protects.
fn split_unescaped(text: &str, ends: impl Fn(char) -> bool) -> (&str, &str) {
    let mut characters = text.char_indices();
    while let Some((at, next)) = characters.next() {
        if next == '\\' {
            characters.next();
        } else if ends(next) {
            return text.split_at(at);
        }
    }
    (text, "")
}

fn unescape(text: &str) -> String {
    let mut characters = text.chars();
    std::iter::from_fn(|| match characters.next()? {
        '\\' => characters.next(),
        next => Some(next),
    })
    .collect()
}
