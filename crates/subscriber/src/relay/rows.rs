//! Turns the text of the source's values into stored rows.

use wakeline_catalog::Table;
use wakeline_engine::{RelayedRow, RowAction};
use wakeline_pgclient::{malformed, text};
use wakeline_types::codec::put_varint;
use wakeline_types::{Error, Result};
use wakeline_value::row::{self, Positions};
use wakeline_value::{Style, Type, Value};

use crate::copy;
use crate::message::{Datum, RowChange, Tuple};
use crate::target::UNREADABLE;

/// Appends the stored bytes of one value.
#[inline]
pub(super) fn append_value(ty: Type, text: &str, style: &Style, out: &mut Vec<u8>) -> Result<()> {
    Value::parse(ty, text, style).map(|value| row::encode_field(&value, out))
}

/// The name of the column whose value the source has and its type here lacks, if that is the error.
pub(super) fn unreadable_column(error: &Error) -> Option<&str> {
    error
        .column
        .as_ref()
        .filter(|_| error.routine == Some(UNREADABLE))
        .map(|[.., name]| name.as_str())
}

/// Its buffers are used again for each row.
#[derive(Default)]
pub(super) struct RowReader {
    pub row: RelayedRow,
    style: Style,
    field: Vec<u8>,
    unescaped: Vec<u8>,
}

/// Writes one row, from a value for each of the table's live columns in order.
struct RowWriter<'a> {
    table: &'a Table,
    style: &'a Style,
    field: &'a mut Vec<u8>,
    out: &'a mut Vec<u8>,
    position: usize,
}

impl RowReader {
    #[inline]
    pub fn read_change(&mut self, table: &Table, change: RowChange<'_>) -> Result<()> {
        let (action, old, new) = match change {
            RowChange::Insert { new } => (RowAction::Insert, None, Some(new)),
            RowChange::Update { old, new } => (RowAction::Update, old, Some(new)),
            RowChange::Delete { old } => (RowAction::Delete, Some(old), None),
        };
        let RowReader { row, style, field, .. } = self;
        row.action = action;
        for (tuple, out) in [(old, &mut row.old), (new, &mut row.new)] {
            out.clear();
            row.unchanged.clear();
            if let Some(tuple) = tuple {
                RowWriter::new(table, style, field, out).write_tuple(tuple, &mut row.unchanged)?;
            }
        }
        Ok(())
    }

    /// Reads a line of a `COPY` as an insert. `width` is the number of live columns.
    #[inline]
    pub fn read_line(&mut self, table: &Table, width: usize, line: &[u8]) -> Result<()> {
        let RowReader { row, style, field, unescaped } = self;
        row.action = RowAction::Insert;
        [&mut row.old, &mut row.new, &mut row.unchanged].into_iter().for_each(Vec::clear);
        let mut writer = RowWriter::new(table, style, field, &mut row.new);
        if copy::read_line(line, width, unescaped, |_, datum| writer.push(datum))? != width {
            return Err(wrong_width());
        }
        writer.finish()
    }
}

fn wrong_width() -> Error {
    malformed("a row that does not fit its table")
}

impl<'a> RowWriter<'a> {
    fn new(
        table: &'a Table,
        style: &'a Style,
        field: &'a mut Vec<u8>,
        out: &'a mut Vec<u8>,
    ) -> Self {
        put_varint(out, table.columns.len() as u64);
        let mut writer = RowWriter { table, style, field, out, position: 0 };
        writer.pass_gaps();
        writer
    }

    #[inline]
    fn pass_gaps(&mut self) {
        while self.table.columns.get(self.position).is_some_and(|column| column.dropped) {
            row::put_field(None, self.out);
            self.position += 1;
        }
    }

    fn write_tuple(mut self, tuple: Tuple<'_>, unchanged: &mut Vec<u8>) -> Result<()> {
        for datum in tuple {
            let datum = datum?;
            if datum == Datum::Unchanged {
                Positions::insert(unchanged, self.position);
            }
            self.push(datum)?;
        }
        self.finish()
    }

    #[inline]
    fn push(&mut self, datum: Datum<'_>) -> Result<()> {
        let column = self.table.columns.get(self.position).ok_or_else(wrong_width)?;
        let field = match (datum, column.ty) {
            (Datum::Null | Datum::Unchanged, _) => None,
            (Datum::Binary(_), _) => {
                return Err(malformed("a binary value that was not asked for"));
            }
            // These are stored as their text, which the source has already checked.
            (Datum::Text(bytes), Type::Text | Type::Varchar | Type::Bpchar | Type::Json) => {
                Some(text(bytes)?.as_bytes())
            }
            (Datum::Text(bytes), ty) => {
                self.field.clear();
                append_value(ty, text(bytes)?, self.style, self.field).map_err(|error| {
                    error.routine(UNREADABLE).column(
                        &self.table.schema,
                        &self.table.name,
                        &column.name,
                    )
                })?;
                Some(&self.field[..])
            }
        };
        row::put_field(field, self.out);
        self.position += 1;
        self.pass_gaps();
        Ok(())
    }

    fn finish(self) -> Result<()> {
        if self.position == self.table.columns.len() { Ok(()) } else { Err(wrong_width()) }
    }
}
