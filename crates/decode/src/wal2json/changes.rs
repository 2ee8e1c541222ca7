//! Format 2: an object for each change, and one at each end of a transaction.

use wakeline_catalog::Table;
use wakeline_types::{Lsn, Result};
use wakeline_value::row::Positions;

use super::json::{write_string, write_time, write_value};
use super::options::{Action, Options};
use super::shape::{Attribute, Attributes};
use super::{Change, Layout, Message, origin_number};
use crate::buffer::Buffer;
use crate::plugin::Emit;
use crate::{Context, Transaction};

const BEFORE_VALUE: [(Attribute, &str); 3] = [
    (Attribute::Name, "{\"name\":"),
    (Attribute::Type, ",\"type\":"),
    (Attribute::TypeOid, ",\"typeoid\":"),
];
const AFTER_VALUE: [(Attribute, &str); 3] = [
    (Attribute::Optional, ",\"optional\":"),
    (Attribute::Position, ",\"position\":"),
    (Attribute::Default, ",\"default\":"),
];

/// The members that are the same for every row of a table.
pub(super) struct Shape {
    name: Vec<u8>,
    /// Indexed by column position.
    columns: Vec<ColumnShape>,
    primary_key: Vec<u8>,
}

struct ColumnShape {
    identifies: bool,
    before_value: Vec<u8>,
    /// The members after the value, which the `identity` list leaves out.
    after_value: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Columns,
    Identity,
}

#[derive(Default)]
pub(super) struct Changes {
    out: Vec<u8>,
}

impl Changes {
    /// Begins an object. If there is no transaction, its members are written as null.
    fn open(&mut self, action: &str, of: Option<&Transaction>, position: Lsn, options: &Options) {
        let include = &options.include;
        let out = self.out.put("{\"action\":\"").put(action).put("\"");
        let mut member = |included: bool, name, write: &dyn Fn(&Transaction, &mut Vec<u8>)| match of
        {
            _ if !included => {}
            Some(transaction) => write(transaction, out.put(name)),
            None => _ = out.put(name).put("null"),
        };
        member(include.xids, ",\"xid\":", &|of, out| _ = out.print(of.xid.0 as u32));
        member(include.timestamp, ",\"timestamp\":", &|of, out| write_time(of.time, options, out));
        member(include.origin, ",\"origin\":", &|of, out| _ = out.print(origin_number(of)));
        if include.lsn {
            out.print(format_args!(",\"lsn\":\"{position}\""));
        }
    }

    fn send_boundary(
        &mut self,
        action: &str,
        transaction: &Transaction,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        if !options.include.transaction {
            return Ok(());
        }
        self.open(action, Some(transaction), transaction.last_record, options);
        if options.include.lsn {
            self.out.print(format_args!(",\"nextlsn\":\"{}\"", transaction.end));
        }
        self.out.put("}").send(emit)
    }

    fn write_list(
        &mut self,
        list: List,
        (table, shape): (&Table, &Shape),
        (stored, unchanged): (&[u8], Positions<'_>),
        options: &Options,
    ) -> Result<()> {
        let out =
            self.out.put(if list == List::Columns { ",\"columns\":[" } else { ",\"identity\":[" });
        let mut separator = "";
        for (position, (field, shape)) in table.fields(stored)?.zip(&shape.columns).enumerate() {
            let (column, bytes) = field?;
            if column.dropped
                || column.is_virtual()
                || bytes.is_none() && unchanged.contains(position)
                || (list == List::Identity && !shape.identifies)
            {
                continue;
            }
            out.put(std::mem::replace(&mut separator, ",")).put(&shape.before_value);
            write_value(column, bytes, options, out.put(",\"value\":"))?;
            if list == List::Columns {
                out.put(&shape.after_value);
            }
            out.push(b'}');
        }
        out.push(b']');
        Ok(())
    }
}

impl Layout for Changes {
    type Shape = Shape;

    fn shape(context: &Context<'_>, table: &Table, options: &Options) -> Shape {
        let column = |(position, attributes): (usize, Attributes)| {
            let [before_value, after_value] = [BEFORE_VALUE, AFTER_VALUE].map(|members| {
                let included =
                    members.into_iter().filter(|(attribute, _)| attribute.is_included(options));
                included
                    .flat_map(|(attribute, name)| {
                        [name.as_bytes(), attributes.get(attribute)].concat()
                    })
                    .collect()
            });
            ColumnShape { identifies: table.identifies(position), before_value, after_value }
        };
        let attributes = Attributes::of(context.catalog, table, options);
        let columns: Vec<_> = attributes.into_iter().enumerate().map(column).collect();
        let mut name = Vec::new();
        let mut primary_key = Vec::new();
        if options.include.schemas {
            write_string(&table.schema, name.put(",\"schema\":"));
        }
        write_string(&table.name, name.put(",\"table\":"));
        if options.include.primary_key {
            let key = (0..columns.len()).filter(|position| table.key_columns().contains(position));
            let key: Vec<_> =
                key.map(|at| [&columns[at].before_value[..], b"}"].concat()).collect();
            primary_key.put(",\"pk\":[").put(key.join(&b',')).push(b']');
        }
        Shape { name, columns, primary_key }
    }

    fn begin(
        &mut self,
        context: &Context<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        self.send_boundary("B", context.transaction, options, emit)
    }

    fn commit(
        &mut self,
        context: &Context<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        self.send_boundary("C", context.transaction, options, emit)
    }

    fn change(
        &mut self,
        context: &Context<'_>,
        Change { action, table, shape, new, identity }: Change<'_, Shape>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let letter = match action {
            Action::Insert => "I",
            Action::Update => "U",
            Action::Delete => "D",
            Action::Truncate => "T",
        };
        self.open(letter, Some(context.transaction), context.position, options);
        self.out.put(&shape.name);
        for (list, row) in [(List::Columns, new), (List::Identity, identity)] {
            row.map_or(Ok(()), |row| {
                self.write_list(list, (table, shape), (row, context.unchanged), options)
            })?;
        }
        if action != Action::Truncate {
            self.out.put(&shape.primary_key);
        }
        self.out.put("}").send(emit)
    }

    fn message(
        &mut self,
        context: &Context<'_>,
        Message { transactional, prefix, content }: Message<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        self.open("M", transactional.then_some(context.transaction), context.position, options);
        let out = self.out.put(",\"transactional\":").print(transactional);
        write_string(prefix, out.put(",\"prefix\":"));
        write_string(content, out.put(",\"content\":"));
        out.put("}").send(emit)
    }
}
