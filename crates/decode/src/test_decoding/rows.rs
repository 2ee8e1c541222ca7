//! Rows as `test_decoding` prints them.

use wakeline_catalog::{SourceType, Table};
use wakeline_types::Result;
use wakeline_value::row::Positions;
use wakeline_value::{Style, Type, Value, quote_identifier, row};

use crate::RowChange;
use crate::buffer::Buffer;

/// The quoted names of a table and its columns.
pub(super) struct Labels {
    heading: String,
    columns: Vec<String>,
}

impl Labels {
    pub fn new(table: &Table) -> Labels {
        let columns = table.columns.iter().map(|column| {
            let own = column.domain.map_or(column.ty.sql_name(), |domain| domain.sql_name());
            let ty = column.foreign.as_ref().map_or(own, |foreign| &foreign.own.sql_name);
            format!(" {}[{ty}]:", quote_identifier(&column.name))
        });
        Labels { heading: format!("table {}: ", qualified(table)), columns: columns.collect() }
    }

    pub fn write_change(
        &self,
        table: &Table,
        (change, unchanged): (RowChange<'_>, Positions<'_>),
        style: &Style,
        line: &mut Vec<u8>,
    ) -> Result<()> {
        let parts: [(&str, Option<&[u8]>, bool); 2] = match change {
            RowChange::Insert { new } => [("INSERT:", Some(new), true), ("", None, false)],
            RowChange::Update { old: None, new } => {
                [("UPDATE:", Some(new), true), ("", None, false)]
            }
            RowChange::Update { old, new } => {
                [("UPDATE: old-key:", old, false), (" new-tuple:", Some(new), true)]
            }
            RowChange::Delete { old: None } => {
                [("DELETE: (no-tuple-data)", None, false), ("", None, false)]
            }
            RowChange::Delete { old } => [("DELETE:", old, false), ("", None, false)],
        };
        line.put(&self.heading);
        for (words, row, with_nulls) in parts {
            line.put(words);
            row.map_or(Ok(()), |row| {
                self.write_row(table, (row, unchanged), with_nulls, style, line)
            })?;
        }
        Ok(())
    }

    /// An old row leaves out its nulls, which stand for columns outside the replica identity.
    fn write_row(
        &self,
        table: &Table,
        (stored, unchanged): (&[u8], Positions<'_>),
        with_nulls: bool,
        style: &Style,
        line: &mut Vec<u8>,
    ) -> Result<()> {
        for (position, (label, field)) in self.columns.iter().zip(table.fields(stored)?).enumerate()
        {
            let (column, bytes) = field?;
            let bytes = bytes.filter(|_| !column.is_virtual());
            if !column.dropped && (with_nulls || bytes.is_some()) {
                line.extend_from_slice(label.as_bytes());
                if with_nulls && unchanged.contains(position) {
                    line.put("unchanged-toast-datum");
                    continue;
                }
                let foreign = column.foreign.as_ref().map(|foreign| &foreign.own);
                let is_bits =
                    |ty: &SourceType| ty.is_built_in() && matches!(&*ty.name, "bit" | "varbit");
                if bytes.is_some() && foreign.is_some_and(is_bits) {
                    line.push(b'B');
                }
                // PostgreSQL quotes the value of a domain, whatever its base type.
                let is_quoted = column.domain.is_some() || foreign.is_some();
                let shown_as = if is_quoted { Type::Text } else { column.ty };
                write_literal([column.ty, shown_as], bytes, style, line)?;
            }
        }
        Ok(())
    }
}

pub(super) fn qualified(table: &Table) -> String {
    format!("{}.{}", quote_identifier(&table.schema), quote_identifier(&table.name))
}

fn write_literal(
    [ty, shown_as]: [Type; 2],
    bytes: Option<&[u8]>,
    style: &Style,
    line: &mut Vec<u8>,
) -> Result<()> {
    match (shown_as, bytes) {
        (_, None) => line.extend_from_slice(b"null"),
        (Type::Bool, Some(bytes)) => {
            line.extend_from_slice(if row::decode_field(ty, bytes)? == Value::Bool(true) {
                b"true"
            } else {
                b"false"
            });
        }
        (
            Type::Int2
            | Type::Int4
            | Type::Int8
            | Type::Oid
            | Type::Float4
            | Type::Float8
            | Type::Numeric,
            Some(bytes),
        ) => {
            row::write_field_text(ty, bytes, style, line)?;
        }
        (_, Some(bytes)) => {
            line.push(b'\'');
            let start = line.len();
            row::write_field_text(ty, bytes, style, line)?;
            if line[start..].contains(&b'\'') {
                let raw = start..line.len();
                for at in raw.clone() {
                    let byte = line[at];
                    line.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'\'')));
                }
                line.drain(raw);
            }
            line.push(b'\'');
        }
    }
    Ok(())
}
