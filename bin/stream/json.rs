//! The lines that `wakeline stream` prints, as `docs/stream-command.md` describes them.
//!
//! They are written piece by piece, which keeps columns in their order and numbers exact, and
//! builds nothing for each row.

use std::io::{Result, Write};

use jiff::Timestamp;
use wakeline_proto::value::Kind;
use wakeline_proto::{
    Begin, Column, LogicalMessage, Row, RowChange, SchemaChange, SequenceAdvance, Table,
    schema_change,
};
use wakeline_types::Lsn;
use wakeline_value::json_lines::{bytes, instant, number, string};

use super::file::Source;
use super::token::Token;

const TIMESTAMPTZ_OID: u32 = 1184;

pub fn source(out: &mut impl Write, source: &Source) -> Result<()> {
    write!(out, r#"{{"op":"source","cluster":"{}","database":"#, source.cluster)?;
    string(out, &source.database)?;
    out.write_all(br#","tables":"#)?;
    serde_json::to_writer(&mut *out, &source.tables)?;
    writeln!(out, r#","snapshot":{}}}"#, source.snapshot)
}

pub fn begin(out: &mut impl Write, transaction: &Begin) -> Result<()> {
    boundary(out, "begin", transaction)?;
    if let Some(origin) = &transaction.origin {
        out.write_all(br#","origin":"#)?;
        string(out, &origin.name)?;
        write!(out, r#","origin_lsn":"{}""#, Lsn(origin.position))?;
    }
    end(out, None)
}

pub fn commit(out: &mut impl Write, transaction: &Begin, token: &Token) -> Result<()> {
    boundary(out, "commit", transaction)?;
    end(out, Some(token))
}

/// A line that has nothing but its place.
pub fn mark(out: &mut impl Write, op: &str, token: &Token) -> Result<()> {
    write!(out, r#"{{"op":"{op}","lsn":"{}""#, token.position())?;
    end(out, Some(token))
}

/// The token comes last, which is where `--output` looks for it.
fn end(out: &mut impl Write, token: Option<&Token>) -> Result<()> {
    match token {
        Some(token) => writeln!(out, r#","resume":"{token}"}}"#),
        None => out.write_all(b"}\n"),
    }
}

fn boundary(out: &mut impl Write, op: &str, transaction: &Begin) -> Result<()> {
    let (xid, lsn) = (transaction.xid, Lsn(transaction.commit_position));
    write!(out, r#"{{"op":"{op}","xid":{xid},"lsn":"{lsn}","time":"#)?;
    match Timestamp::from_microsecond(transaction.commit_time_unix_micros) {
        Ok(time) => write!(out, r#""{time:.6}""#),
        Err(_) => write!(out, "null"),
    }
}

pub fn change(out: &mut impl Write, op: &str, table: &Table, change: &RowChange) -> Result<()> {
    write!(out, r#"{{"op":"{op}","#)?;
    table_name(out, table)?;
    if let Some(old) = &change.old {
        out.write_all(br#","old":"#)?;
        // The other columns arrive as nulls, which would pass for their values.
        row(out, table, old, |column| column.identity)?;
    }
    if let Some(new) = &change.new {
        out.write_all(br#","new":"#)?;
        row(out, table, new, |_| true)?;
    }
    out.write_all(b"}\n")
}

pub fn truncate(out: &mut impl Write, tables: &[&Table], restart_identity: bool) -> Result<()> {
    out.write_all(br#"{"op":"truncate","tables":["#)?;
    for (index, table) in tables.iter().enumerate() {
        out.write_all(if index == 0 { b"{" } else { b",{" })?;
        table_name(out, table)?;
        out.write_all(b"}")?;
    }
    writeln!(out, r#"],"restart_identity":{restart_identity}}}"#)
}

pub fn message(out: &mut impl Write, sent: &LogicalMessage, token: Option<&Token>) -> Result<()> {
    out.write_all(br#"{"op":"message","prefix":"#)?;
    string(out, &sent.prefix)?;
    match str::from_utf8(&sent.content) {
        Ok(text) => out.write_all(br#","content":"#).and_then(|()| string(out, text))?,
        Err(_) => out.write_all(br#","bytes":"#).and_then(|()| bytes(out, &sent.content))?,
    }
    end(out, token)
}

pub fn sequence(out: &mut impl Write, sent: &SequenceAdvance, token: Option<&Token>) -> Result<()> {
    out.write_all(br#"{"op":"sequence","schema":"#)?;
    string(out, &sent.schema)?;
    out.write_all(br#","sequence":"#)?;
    string(out, &sent.name)?;
    write!(out, r#","value":{}"#, sent.value)?;
    end(out, token)
}

/// `table` is the new one, or in a drop the old.
pub fn schema_change(out: &mut impl Write, change: &SchemaChange, table: &Table) -> Result<()> {
    let op = match change.kind() {
        schema_change::Kind::Create => "create",
        schema_change::Kind::Rename => "rename",
        schema_change::Kind::Drop => "drop",
        schema_change::Kind::Alter | schema_change::Kind::Unspecified => "alter",
    };
    write!(out, r#"{{"op":"{op}","#)?;
    table_name(out, table)?;
    if let Some(old) = change.old.as_ref().filter(|_| op == "rename") {
        out.write_all(br#","from":{"#)?;
        table_name(out, old)?;
        out.write_all(b"}")?;
    }
    if change.new.is_some() {
        out.write_all(br#","columns":["#)?;
        for (index, column) in table.columns.iter().enumerate() {
            out.write_all(if index == 0 { b"" } else { b"," })?;
            column_definition(out, column)?;
        }
        out.write_all(br#"],"primary_key":"#)?;
        serde_json::to_writer(&mut *out, &table.primary_key)?;
        out.write_all(br#","replica_identity":"#)?;
        let identity = table.columns.iter().filter(|column| column.identity);
        serde_json::to_writer(&mut *out, &identity.map(|each| &each.name).collect::<Vec<_>>())?;
    }
    if change.rewritten {
        out.write_all(br#","rewritten":true"#)?;
    }
    end(out, None)
}

fn column_definition(out: &mut impl Write, column: &Column) -> Result<()> {
    write!(out, r#"{{"number":{},"name":"#, column.number)?;
    string(out, &column.name)?;
    out.write_all(br#","type":"#)?;
    string(out, &column.declared_type)?;
    write!(out, r#","not_null":{}"#, column.not_null)?;
    if column.serial {
        out.write_all(br#","serial":true"#)?;
    }
    if !column.default_expression.is_empty() {
        out.write_all(br#","default":"#)?;
        string(out, &column.default_expression)?;
    }
    if let Some(backfill) = &column.backfill {
        out.write_all(br#","backfill":"#)?;
        value(out, column, backfill.kind.as_ref())?;
    }
    out.write_all(b"}")
}

fn table_name(out: &mut impl Write, table: &Table) -> Result<()> {
    out.write_all(br#""schema":"#)?;
    string(out, &table.schema)?;
    out.write_all(br#","table":"#)?;
    string(out, &table.name)
}

fn row(out: &mut impl Write, table: &Table, row: &Row, wanted: fn(&Column) -> bool) -> Result<()> {
    let fields = table.columns.iter().zip(&row.values).filter(|(column, _)| wanted(column));
    out.write_all(b"{")?;
    for (index, (column, field)) in fields.enumerate() {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        string(out, &column.name)?;
        out.write_all(b":")?;
        value(out, column, field.kind.as_ref())?;
    }
    out.write_all(b"}")
}

fn value(out: &mut impl Write, column: &Column, value: Option<&Kind>) -> Result<()> {
    match value {
        None => out.write_all(b"null"),
        Some(Kind::Bool(flag)) => write!(out, "{flag}"),
        Some(Kind::Integer(integer)) => write!(out, "{integer}"),
        Some(Kind::Numeric(text)) => number(out, text),
        Some(Kind::Text(text)) if column.type_oid == TIMESTAMPTZ_OID => instant(out, text),
        Some(Kind::Text(text)) => string(out, text),
        Some(Kind::Bytes(content)) => bytes(out, content),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_json_or_rfc_3339_cannot_hold_stays_text() {
        let column = Column { type_oid: TIMESTAMPTZ_OID, ..Column::default() };
        for (kind, expected) in [
            (Kind::Numeric("-0.10".into()), "-0.10"),
            (Kind::Numeric("1.5e-07".into()), "1.5e-07"),
            (Kind::Numeric("-Infinity".into()), r#""-Infinity""#),
            (Kind::Text("2024-02-29 11:00:00+00".into()), r#""2024-02-29T11:00:00Z""#),
            (Kind::Text("0044-03-15 00:00:00+00 BC".into()), r#""0044-03-15 00:00:00+00 BC""#),
            (Kind::Text("10000-01-01 00:00:00+00".into()), r#""10000-01-01 00:00:00+00""#),
        ] {
            let mut out = Vec::new();
            value(&mut out, &column, Some(&kind)).unwrap();
            assert_eq!(String::from_utf8(out).unwrap(), expected);
        }
    }
}
