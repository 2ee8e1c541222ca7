//! Reading a logical slot with SQL.
//!
//! A call decodes all the requested changes before it returns its first row, and a `get` function
//! also advances the slot first. The messages are held in a [`Spool`] until they are read.

use std::fs::File;
use std::io::{self, BufReader, Cursor, Read, Seek, Write};
use std::path::PathBuf;

use wakeline_decode::{ChangeRequest, read_changes};
use wakeline_settings::MessageLevel;
use wakeline_types::temporary::{Purpose, TemporarySpace};
use wakeline_types::{Error, IoContext, Lsn, Result, SqlState};
use wakeline_value::Value;

use super::{Set, SetSection, record, required};
use crate::context::Context;

/// A spool writes its messages to a temporary file when it has more than this in memory.
const SPOOL_MEMORY_BYTES: usize = 4 << 20;

macro_rules! signature {
    ($name:literal, $data:literal) => {
        concat!(
            $name,
            "(slot_name name, upto_lsn pg_lsn, upto_nchanges int4, variadic text)",
            concat!(" -> setof (lsn pg_lsn, xid xid, data ", $data, "), volatile, takes nulls"),
        )
    };
}

#[rustfmt::skip]
pub(super) const CHANGES: SetSection = &[
    (signature!("pg_logical_slot_get_changes", "text"),
     |context, v| read(context, v, Verb::Get, Form::Text)),
    (signature!("pg_logical_slot_peek_changes", "text"),
     |context, v| read(context, v, Verb::Peek, Form::Text)),
    (signature!("pg_logical_slot_get_binary_changes", "bytea"),
     |context, v| read(context, v, Verb::Get, Form::Binary)),
    (signature!("pg_logical_slot_peek_binary_changes", "bytea"),
     |context, v| read(context, v, Verb::Peek, Form::Binary)),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Get,
    Peek,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Text,
    Binary,
}

fn read(context: &mut Context, v: &[Value], verb: Verb, form: Form) -> Result<Box<dyn Set>> {
    let request = ChangeRequest {
        slot: required(&v[0], "slot name")?.as_text()?,
        // Null and zero both mean no limit.
        up_to: v[1].as_lsn().ok().and_then(Lsn::nonzero),
        max_rows: v[2].as_int().ok().filter(|rows| *rows != 0).map(|rows| rows.max(1) as u64),
        options: &plugin_options(&v[3..])?,
        style: context.style.clone(),
        binary: form == Form::Binary,
        consume: verb == Verb::Get,
    };
    let directory = &context.engine.directory().to_owned();
    let mut spool = Spool::new(context.engine.temporary_space(Purpose::ReadingSlot));
    let warnings = read_changes(&context.connection, request, |position, xid, message| {
        spool.push([position.0, xid.0], message)
    })?;
    warnings.into_iter().for_each(|warning| context.tell(MessageLevel::Warning, warning));
    let left = spool.messages;
    let source = spool.into_reader().on(READ, directory)?;
    Ok(Box::new(Changes { source, left, form, directory: directory.to_owned() }))
}

const WRITE: &str = "write a temporary file in";
const READ: &str = "read a temporary file in";

fn plugin_options(words: &[Value]) -> Result<Vec<(String, Option<String>)>> {
    let invalid = |message| Error::new(SqlState::FEATURE_NOT_SUPPORTED, message);
    let (pairs, []) = words.as_chunks() else {
        return Err(invalid("array must have even number of elements")
            .hint("Give each option's name, and then its value."));
    };
    if words.iter().any(Value::is_null) {
        return Err(invalid("array must not contain nulls"));
    }
    let option =
        |[name, value]: &[Value; 2]| Ok((name.as_text()?.into(), Some(value.as_text()?.into())));
    pairs.iter().map(option).collect()
}

/// A queue of messages. Each has a header of three little-endian words: LSN, xid and length.
///
/// The newest messages stay in memory, so there is no final write that could fail after the slot
/// has advanced.
struct Spool {
    space: TemporarySpace,
    older: Option<File>,
    newest: Vec<u8>,
    messages: u64,
}

impl Spool {
    fn new(space: TemporarySpace) -> Spool {
        Spool { space, older: None, newest: Vec::new(), messages: 0 }
    }

    fn push(&mut self, [position, xid]: [u64; 2], message: &[u8]) -> Result<()> {
        self.newest
            .extend([position, xid, message.len() as u64].map(u64::to_le_bytes).as_flattened());
        self.newest.extend_from_slice(message);
        self.messages += 1;
        if self.newest.len() > SPOOL_MEMORY_BYTES {
            let hint =
                "Free some space, ask for fewer changes with upto_nchanges, or stream the slot.";
            self.space.take(self.newest.len(), hint)?;
            let file = self.older.take().map_or_else(|| self.space.create_file(), Ok)?;
            self.older.insert(file).write_all(&self.newest).on(WRITE, self.space.directory())?;
            self.newest.clear();
        }
        Ok(())
    }

    fn into_reader(self) -> io::Result<Box<dyn Read>> {
        let newest = Cursor::new(self.newest);
        let Some(mut older) = self.older else { return Ok(Box::new(newest)) };
        older.rewind()?;
        Ok(Box::new(BufReader::new(older).chain(newest)))
    }
}

struct Changes {
    source: Box<dyn Read>,
    left: u64,
    form: Form,
    directory: PathBuf,
}

impl Set for Changes {
    fn next(&mut self, _: &mut Context) -> Result<Option<Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        let mut header = [[0; 8]; 3];
        self.source.read_exact(header.as_flattened_mut()).on(READ, &self.directory)?;
        let [position, xid, length] = header.map(u64::from_le_bytes);
        let mut message = vec![0; length as usize];
        self.source.read_exact(&mut message).on(READ, &self.directory)?;
        let data = match self.form {
            Form::Binary => message.into(),
            Form::Text => String::from_utf8_lossy(&message).as_ref().into(),
        };
        Ok(Some(record([Lsn(position).into(), i64::from(xid as u32).into(), data])))
    }
}
