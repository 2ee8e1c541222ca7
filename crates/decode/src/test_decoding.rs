//! The `test_decoding` format: a line of text for each event.

use std::io::Write;
use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value, quote_identifier, row};

use crate::plugin::Emit;
use crate::{Context, Event, Plugin, PluginOptions, RowChange, Transaction};

const KEPT_LINE_BYTES: usize = 1 << 20;

pub(crate) struct TestDecoding {
    include_xids: bool,
    include_timestamp: bool,
    skip_empty: bool,
    binary: bool,
    style: Style,
    begun: bool,
    labels: Option<Labels>,
    line: Vec<u8>,
}

/// The quoted names of the table last printed, since runs of rows share one.
struct Labels {
    table: Arc<Table>,
    heading: String,
    columns: Vec<String>,
}

impl Labels {
    fn new(table: &Arc<Table>) -> Labels {
        let columns = table.columns.iter().map(|column| {
            format!(" {}[{}]:", quote_identifier(&column.name), column.ty.sql_name())
        });
        Labels {
            table: table.clone(),
            heading: format!("table {}: ", qualified(table)),
            columns: columns.collect(),
        }
    }

    /// An old row leaves out its nulls, which stand for columns outside the replica identity.
    fn write_row(
        &self,
        stored: &[u8],
        with_nulls: bool,
        style: &Style,
        line: &mut Vec<u8>,
    ) -> Result<()> {
        for (label, field) in self.columns.iter().zip(self.table.fields(stored)?) {
            let (column, bytes) = field?;
            if !column.dropped && (with_nulls || bytes.is_some()) {
                line.extend_from_slice(label.as_bytes());
                write_literal(column.ty, bytes, style, line)?;
            }
        }
        Ok(())
    }
}

fn qualified(table: &Table) -> String {
    format!("{}.{}", quote_identifier(&table.schema), quote_identifier(&table.name))
}

fn write_literal(ty: Type, bytes: Option<&[u8]>, style: &Style, line: &mut Vec<u8>) -> Result<()> {
    match (ty, bytes) {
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
                for byte in line.split_off(start) {
                    line.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b'\'')));
                }
            }
            line.push(b'\'');
        }
    }
    Ok(())
}

impl TestDecoding {
    pub fn new(options: &PluginOptions, style: Style) -> Result<TestDecoding> {
        let mut plugin = TestDecoding {
            include_xids: true,
            include_timestamp: false,
            skip_empty: false,
            binary: false,
            style,
            begun: false,
            labels: None,
            line: Vec::new(),
        };
        for (name, value) in options {
            let invalid = |message| Error::new(SqlState::INVALID_PARAMETER_VALUE, message);
            let flag = || match value {
                None => Ok(true),
                Some(text) => Value::parse(Type::Bool, text, &Style::default())
                    .map(|parsed| parsed == Value::Bool(true))
                    .map_err(|_| {
                        invalid(format!(
                            "could not parse value \"{text}\" for parameter \"{name}\""
                        ))
                    }),
            };
            match name.as_str() {
                "include-xids" => plugin.include_xids = flag()?,
                "include-timestamp" => plugin.include_timestamp = flag()?,
                "skip-empty-xacts" => plugin.skip_empty = flag()?,
                "force-binary" => plugin.binary = value.is_some() && flag()?,
                // Every change here has a local origin.
                "only-local" => drop(flag()?),
                "include-rewrites" | "stream-changes" if flag()? => {
                    return Err(Error::unsupported(format!("option \"{name}\"")));
                }
                "include-rewrites" | "stream-changes" => {}
                _ => {
                    return Err(invalid(format!(
                        "option \"{name}\" = \"{}\" is unknown",
                        value.as_deref().unwrap_or("(null)")
                    )));
                }
            }
        }
        Ok(plugin)
    }

    fn write_boundary(&mut self, word: &str, transaction: &Transaction) {
        self.line.extend_from_slice(word.as_bytes());
        if self.include_xids {
            // PostgreSQL's transaction ids are 32 bits wide here.
            write!(self.line, " {}", transaction.xid.0 as u32).expect("a vector takes any write");
        }
    }

    fn write_change(&mut self, table: &Arc<Table>, change: RowChange<'_>) -> Result<()> {
        let labels = match self.labels.take().filter(|labels| Arc::ptr_eq(&labels.table, table)) {
            Some(labels) => self.labels.insert(labels),
            None => self.labels.insert(Labels::new(table)),
        };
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
        self.line.extend_from_slice(labels.heading.as_bytes());
        for (words, row, with_nulls) in parts {
            self.line.extend_from_slice(words.as_bytes());
            row.map_or(Ok(()), |row| {
                labels.write_row(row, with_nulls, &self.style, &mut self.line)
            })?;
        }
        Ok(())
    }

    fn finish_line(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        let emitted = emit(&self.line);
        self.line.clear();
        self.line.shrink_to(KEPT_LINE_BYTES);
        emitted
    }
}

impl Plugin for TestDecoding {
    fn encode(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let transaction = context.transaction;
        if matches!(event, Event::Message { .. }) {
            return Err(Error::unsupported("a logical message in test_decoding"));
        }
        if !self.begun {
            if self.skip_empty && matches!(event, Event::Begin | Event::Commit) {
                return Ok(());
            }
            self.begun = true;
            self.write_boundary("BEGIN", transaction);
            self.finish_line(emit)?;
        }
        match event {
            Event::Row(table, change) => self.write_change(table, change)?,
            Event::Truncate { tables, restart_identity, cascade } => {
                let names: Vec<_> = tables.iter().map(|table| qualified(table)).collect();
                let flags = match (restart_identity, cascade) {
                    (false, false) => "(no-flags)",
                    (true, false) => "restart_seqs",
                    (false, true) => "cascade",
                    (true, true) => "restart_seqs cascade",
                };
                self.line.extend(format!("table {}: TRUNCATE: {flags}", names.join(", ")).bytes());
            }
            Event::Commit => {
                self.begun = false;
                self.write_boundary("COMMIT", transaction);
                if self.include_timestamp {
                    self.line.extend_from_slice(b" (at ");
                    Value::Timestamptz(transaction.time).write_text(&self.style, &mut self.line);
                    self.line.push(b')');
                }
            }
            _ => return Ok(()),
        }
        self.finish_line(emit)
    }

    fn is_binary(&self) -> bool {
        self.binary
    }
}
