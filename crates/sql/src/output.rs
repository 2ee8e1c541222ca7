//! Where a session sends what its statements produce.

use wakeline_catalog::{Column, SourceType, Table, lacks_binary_form};
use wakeline_engine::{CommitWait, PendingCommit};
use wakeline_settings::Settings;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Style, Type, Typmod, UserType, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResultColumn {
    pub name: String,
    pub ty: Type,
    pub source: ColumnSource,
}

/// What a result column inherits from the table column, cast or function call that produces it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ColumnSource {
    /// The table's OID, and the column's number in the table, counted from 1.
    pub column: Option<(Oid, u16)>,
    pub typmod: Typmod,
    /// For a column of a relay's source, the type to report in place of the one that it is kept as.
    pub foreign: Option<ForeignResult>,
    /// Whether the collation is `C` or its like, rather than the database's.
    pub is_collated_c: bool,
    /// The names and types of the fields, if the column is a record that a function returned.
    pub fields: &'static [(&'static str, Type)],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ForeignResult {
    pub id: Oid,
    pub length: i16,
    pub typmod: Typmod,
    has_binary_form: bool,
    /// The type's name, for an error.
    name: UserType,
}

impl ResultColumn {
    /// The id, the length and the modifier of the type that a client is told of.
    pub fn reported_type(&self) -> (Oid, i16, Typmod) {
        match self.source.foreign {
            Some(ForeignResult { id, length, typmod, .. }) => (id, length, typmod),
            None => (self.ty.oid(), self.ty.length(), self.source.typmod),
        }
    }

    /// Fails if the values cannot be written in `format`.
    pub fn require_format(&self, format: Format) -> Result<()> {
        match self.source.foreign {
            Some(foreign) if format == Format::Binary && !foreign.has_binary_form => {
                Err(lacks_binary_form(foreign.name.name()))
            }
            _ => Ok(()),
        }
    }

    pub fn computed(name: &str, ty: Type) -> ResultColumn {
        ResultColumn { name: name.to_owned(), ty, source: ColumnSource::default() }
    }

    pub(crate) fn stored(table: &Table, place: usize) -> ResultColumn {
        let column = &table.columns[place];
        ResultColumn {
            name: column.name.clone(),
            ty: column.ty,
            source: ColumnSource::of(table.id, &table.columns, place),
        }
    }
}

impl ColumnSource {
    pub(crate) fn of(relation: Oid, columns: &[Column], place: usize) -> ColumnSource {
        let foreign = columns[place].foreign.as_ref().map(|foreign| {
            let (SourceType { id, length, schema, name, .. }, typmod) = foreign.base();
            let (name, has_binary_form) =
                (UserType::new(*id, schema, name), foreign.has_binary_form);
            ForeignResult { id: *id, length: *length, typmod, has_binary_form, name }
        });
        ColumnSource {
            foreign,
            column: Some((relation, place as u16 + 1)),
            typmod: columns[place].typmod,
            is_collated_c: columns[place].collation.is_some(),
            fields: &[],
        }
    }
}

/// How a value is written on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text = 0,
    Binary = 1,
}

impl Format {
    pub fn from_code(code: u16) -> Result<Format> {
        [Format::Text, Format::Binary].get(usize::from(code)).copied().ok_or_else(|| {
            Error::new(
                SqlState::INVALID_PARAMETER_VALUE,
                format!("unsupported format code: {code}"),
            )
        })
    }

    /// Expands the formats of a Bind message to one for each of `count` values. An empty list means
    /// text for all, and a single format applies to all.
    pub fn spread(given: &[Format], count: usize, noun: &str) -> Result<Vec<Format>> {
        match given {
            [] => Ok(vec![Format::Text; count]),
            [all] => Ok(vec![*all; count]),
            each if each.len() == count => Ok(each.to_vec()),
            _ => Err(Error::new(
                SqlState::PROTOCOL_VIOLATION,
                format!("bind message has {} {noun} formats for {count} values", given.len()),
            )),
        }
    }
}

/// Receives the results of a query. Each statement sends its columns and rows, if it has any, and
/// then its tag. Notices may come at any point. An error from any method ends the query.
pub trait Output {
    /// Called before each statement of a query, since the previous one may have changed a setting.
    fn follow_settings(&mut self, _settings: &Settings) {}

    fn describe(&mut self, columns: &[ResultColumn]) -> Result<()>;

    /// `style` is what [`Value::write_text`] needs.
    fn row(&mut self, values: &[Value], style: &Style) -> Result<()>;

    fn complete(&mut self, tag: &str) -> Result<()>;

    /// Sends a notice or a warning. The session has already applied `client_min_messages`.
    fn notice(&mut self, notice: &Error) -> Result<()>;

    /// The query held no statement.
    fn empty_query(&mut self) -> Result<()>;

    fn copy_link(&mut self) -> Result<&mut dyn CopyLink> {
        Err(Error::unsupported("COPY on this kind of connection"))
    }

    /// Whether the output can take over the wait for a commit, by [`hold_until`](Self::hold_until).
    fn commit_wait(&self) -> CommitWait {
        CommitWait::Blocking
    }

    /// Sends nothing more until `commit` has succeeded, and lets the session run nothing until then.
    fn hold_until(&mut self, _commit: PendingCommit) {
        unreachable!("an output that takes no commit is given none");
    }
}

/// The client's end of a `COPY`.
pub trait CopyLink {
    fn begin_in(&mut self, format: Format, columns: usize) -> Result<()>;

    /// Waits for the next piece of the data, which may end in mid-row. Returns `None` at the end.
    fn receive(&mut self) -> Result<Option<Vec<u8>>>;

    fn begin_out(&mut self, format: Format, columns: usize) -> Result<()>;

    fn send(&mut self, data: &[u8]) -> Result<()>;

    fn end_out(&mut self) -> Result<()>;
}
