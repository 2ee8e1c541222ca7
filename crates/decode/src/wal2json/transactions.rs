//! Format 1: an object for each transaction, with a list of its changes.

use wakeline_catalog::Table;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::row::Positions;

use super::json::{write_string, write_time, write_value};
use super::options::Options;
use super::shape::{Attribute, Attributes};
use super::{Change, Layout, Message, origin_number};
use crate::Context;
use crate::buffer::Buffer;
use crate::plugin::Emit;

/// Unless it is written in chunks, a transaction is one message, and so is held in memory.
const MESSAGE_BYTES_MAX: usize = (1 << 30) - (1 << 10);

const COLUMN_LISTS: [(Attribute, &str); 6] = [
    (Attribute::Name, "columnnames"),
    (Attribute::Type, "columntypes"),
    (Attribute::TypeOid, "columntypeoids"),
    (Attribute::Position, "columnpositions"),
    (Attribute::Optional, "columnoptionals"),
    (Attribute::Default, "columndefaults"),
];
const KEY_LISTS: [(Attribute, &str); 3] = [
    (Attribute::Name, "keynames"),
    (Attribute::Type, "keytypes"),
    (Attribute::TypeOid, "keytypeoids"),
];

/// How deep a change's braces are indented.
const CHANGE: usize = 2;

/// Writes the punctuation of JSON, with white space if it is to be pretty.
#[derive(Clone, Copy)]
struct Printer {
    pretty: bool,
}

impl Printer {
    fn of(options: &Options) -> Printer {
        Printer { pretty: options.pretty }
    }

    fn indent(self, depth: usize, out: &mut Vec<u8>) -> &mut Vec<u8> {
        out.put(&"\t\t\t\t"[..if self.pretty { depth } else { 0 }])
    }

    fn line(self, depth: usize, out: &mut Vec<u8>) -> &mut Vec<u8> {
        self.indent(depth, out.put(if self.pretty { "\n" } else { "" }))
    }

    /// Begins a member of the object whose braces are at `depth`.
    fn member<'a>(self, depth: usize, name: &str, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
        out.put(if out.last() == Some(&b'{') { "" } else { "," });
        self.line(depth + 1, out).put("\"").put(name).put(if self.pretty { "\": " } else { "\":" })
    }

    /// Begins an item of a list.
    fn item(self, out: &mut Vec<u8>) -> &mut Vec<u8> {
        match (out.last(), self.pretty) {
            (Some(b'['), _) => out,
            (_, true) => out.put(", "),
            (_, false) => out.put(","),
        }
    }

    fn list<'a>(
        self,
        (depth, name): (usize, &str),
        items: impl Iterator<Item = &'a [u8]>,
        out: &mut Vec<u8>,
    ) {
        self.member(depth, name, out).push(b'[');
        items.for_each(|item| _ = self.item(out).put(item));
        out.push(b']');
    }
}

/// The members that are the same for every row of a table.
pub(super) struct Shape {
    attributes: Vec<Attributes>,
    /// Whether each column, by position, is in the replica identity.
    identifies: Vec<bool>,
    name: Vec<u8>,
    columns: Vec<u8>,
    primary_key: Vec<u8>,
}

/// Writes the lists that describe a row's columns, without those that are `left_out`.
fn describe_columns(
    table: &Table,
    attributes: &[Attributes],
    left_out: Positions<'_>,
    options: &Options,
    out: &mut Vec<u8>,
) {
    for (attribute, list) in COLUMN_LISTS {
        if attribute.is_included(options) {
            let sent = table.live_columns().filter(|(position, _)| !left_out.contains(*position));
            let items = sent.map(|(position, _)| attributes[position].get(attribute));
            Printer::of(options).list((CHANGE, list), items, out);
        }
    }
}

impl Shape {
    fn new(context: &Context<'_>, table: &Table, options: &Options) -> Shape {
        let printer = Printer::of(options);
        let attributes = Attributes::of(context.catalog, table, options);
        let [mut name, mut columns, mut primary_key] = <[Vec<u8>; 3]>::default();
        if options.include.schemas {
            write_string(&table.schema, printer.member(CHANGE, "schema", &mut name));
        }
        write_string(&table.name, printer.member(CHANGE, "table", &mut name));
        describe_columns(table, &attributes, Positions::default(), options, &mut columns);
        let identifies: Vec<_> = (0..attributes.len()).map(|each| table.identifies(each)).collect();
        if options.include.primary_key && table.primary_key.is_some() {
            printer.member(CHANGE, "pk", &mut primary_key).push(b'{');
            for (attribute, list) in [(Attribute::Name, "pknames"), (Attribute::Type, "pktypes")] {
                let key = (0..attributes.len()).filter(|each| table.key_columns().contains(each));
                let items = key.map(|position| attributes[position].get(attribute));
                let items = items.filter(|_| attribute.is_included(options));
                printer.list((CHANGE + 1, list), items, &mut primary_key);
            }
            printer.line(CHANGE + 1, &mut primary_key).push(b'}');
        }
        Shape { attributes, identifies, name, columns, primary_key }
    }
}

#[derive(Default)]
pub(super) struct Transactions {
    has_changes: bool,
    out: Vec<u8>,
}

impl Transactions {
    fn open_change(&mut self, kind: &str, options: &Options) {
        let printer = Printer::of(options);
        let out = &mut self.out;
        if options.in_chunks {
            printer.indent(CHANGE, out);
        } else {
            printer.line(CHANGE, out);
        }
        out.put(if std::mem::replace(&mut self.has_changes, true) { ",{" } else { "{" });
        write_string(kind, printer.member(CHANGE, "kind", out));
    }

    fn close_change(&mut self, options: &Options, emit: &mut Emit<'_>) -> Result<()> {
        Printer::of(options).line(CHANGE, &mut self.out).push(b'}');
        if options.in_chunks {
            return self.out.send(emit);
        }
        if self.out.len() > MESSAGE_BYTES_MAX {
            let message =
                "a transaction is too large for one message of wal2json, which holds 1 GB";
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Use the option \"write-in-chunks\", or \"format-version\" 2."));
        }
        Ok(())
    }

    /// Writes `oldkeys`: the replica identity's old values, except for nulls.
    fn write_old_keys(
        &mut self,
        (table, shape): (&Table, &Shape),
        stored: &[u8],
        options: &Options,
    ) -> Result<()> {
        let printer = Printer::of(options);
        let out = &mut self.out;
        printer.member(CHANGE, "oldkeys", out).push(b'{');
        let lists = KEY_LISTS.into_iter().filter(|(attribute, _)| attribute.is_included(options));
        for (attribute, list) in
            lists.map(|(attribute, list)| (Some(attribute), list)).chain([(None, "keyvalues")])
        {
            printer.member(CHANGE + 1, list, out).push(b'[');
            for (position, field) in table.fields(stored)?.enumerate() {
                let (column, bytes) = field?;
                if column.dropped
                    || column.is_virtual()
                    || bytes.is_none()
                    || !shape.identifies[position]
                {
                    continue;
                }
                match attribute {
                    Some(attribute) => {
                        _ = printer.item(out).put(shape.attributes[position].get(attribute))
                    }
                    None => write_value(column, bytes, options, printer.item(out))?,
                }
            }
            out.push(b']');
        }
        printer.line(CHANGE + 1, out).push(b'}');
        Ok(())
    }

    fn write_message(&mut self, message: Message<'_>, options: &Options) {
        let printer = Printer::of(options);
        let out = &mut self.out;
        printer.member(CHANGE, "transactional", out).print(message.transactional);
        write_string(message.prefix, printer.member(CHANGE, "prefix", out));
        write_string(message.content, printer.member(CHANGE, "content", out));
    }
}

impl Layout for Transactions {
    type Shape = Shape;

    fn shape(context: &Context<'_>, table: &Table, options: &Options) -> Shape {
        Shape::new(context, table, options)
    }

    fn begin(
        &mut self,
        context: &Context<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let printer = Printer::of(options);
        let out = self.out.put("{");
        let transaction = context.transaction;
        if options.include.xids {
            printer.member(0, "xid", out).print(transaction.xid.0 as u32);
        }
        if options.include.lsn {
            printer.member(0, "nextlsn", out).print(format_args!("\"{}\"", transaction.end));
        }
        if options.include.timestamp {
            write_time(transaction.time, options, printer.member(0, "timestamp", out));
        }
        if options.include.origin {
            printer.member(0, "origin", out).print(origin_number(transaction));
        }
        printer.member(0, "change", out).push(b'[');
        self.has_changes = false;
        if options.in_chunks { out.send(emit) } else { Ok(()) }
    }

    fn commit(&mut self, _: &Context<'_>, options: &Options, emit: &mut Emit<'_>) -> Result<()> {
        let printer = Printer::of(options);
        let out = &mut self.out;
        if options.in_chunks { printer.indent(1, out) } else { printer.line(1, out) }.push(b']');
        printer.line(0, out).put("}").send(emit)
    }

    fn change(
        &mut self,
        context: &Context<'_>,
        Change { action, table, shape, new, identity }: Change<'_, Shape>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        // Format 1 cannot express a truncation.
        if new.is_none() && identity.is_none() {
            return Ok(());
        }
        self.open_change(action.name(), options);
        let printer = Printer::of(options);
        let out = self.out.put(&shape.name);
        if let Some(new) = new {
            let unchanged = context.unchanged;
            match unchanged.is_empty() {
                true => out.extend_from_slice(&shape.columns),
                false => describe_columns(table, &shape.attributes, unchanged, options, out),
            }
            printer.member(CHANGE, "columnvalues", out).push(b'[');
            for (position, field) in table.fields(new)?.enumerate() {
                let (column, bytes) = field?;
                if !column.dropped && !column.is_virtual() && !unchanged.contains(position) {
                    write_value(column, bytes, options, printer.item(out))?;
                }
            }
            out.push(b']');
        }
        out.put(&shape.primary_key);
        identity.map_or(Ok(()), |old| self.write_old_keys((table, shape), old, options))?;
        self.close_change(options, emit)
    }

    fn message(
        &mut self,
        _: &Context<'_>,
        message: Message<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        if message.transactional {
            self.open_change("message", options);
            self.write_message(message, options);
            return self.close_change(options, emit);
        }
        let printer = Printer::of(options);
        printer.member(0, "change", self.out.put("{")).push(b'[');
        printer.line(CHANGE, &mut self.out).push(b'{');
        write_string("message", printer.member(CHANGE, "kind", &mut self.out));
        self.write_message(message, options);
        printer.line(CHANGE, &mut self.out).push(b'}');
        printer.line(1, &mut self.out).push(b']');
        printer.line(0, &mut self.out).put("}").send(emit)
    }
}
