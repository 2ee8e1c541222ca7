//! A transaction that is streamed before it commits, kept in an unlinked file until then.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use wakeline_pgclient::Fields;
use wakeline_types::temporary::TemporarySpace;
use wakeline_types::{IoContext, Result};

use crate::message::{Content, RemoteXid};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) struct Spool {
    directory: PathBuf,
    /// Each entry is a length, a tag, a subtransaction's id, and the message's other fields.
    file: BufWriter<File>,
    entries: u64,
    /// The subtransactions that were rolled back, each with the number of entries at that time.
    undone: HashMap<RemoteXid, u64>,
    /// Whether the publisher replicated this transaction from another server.
    pub has_origin: bool,
}

impl Spool {
    pub fn new(space: &TemporarySpace) -> Result<Spool> {
        let file = space.create_file()?;
        Ok(Spool {
            directory: space.directory().to_owned(),
            file: BufWriter::with_capacity(BUFFER_BYTES, file),
            entries: 0,
            undone: HashMap::new(),
            has_origin: false,
        })
    }

    pub fn push(&mut self, Content { tag, fields }: Content<'_>) -> Result<()> {
        self.entries += 1;
        let [a, b, c, d] = (fields.0.len() as u32).to_le_bytes();
        let written = self.file.write_all(&[a, b, c, d, tag]);
        written.and_then(|()| self.file.write_all(fields.0)).on("write a file in", &self.directory)
    }

    pub fn undo(&mut self, subxid: RemoteXid) {
        self.undone.insert(subxid, self.entries);
    }

    /// Calls `each` for the messages that were not rolled back, and for every relation message.
    pub fn replay(self, mut each: impl FnMut(Content<'_>) -> Result<()>) -> Result<()> {
        let action = "read a file in";
        let directory = &self.directory;
        let mut file =
            self.file.into_inner().map_err(Into::into).on("write a file in", directory)?;
        file.rewind().on(action, directory)?;
        let mut file = BufReader::with_capacity(BUFFER_BYTES, file);
        let mut body = Vec::new();
        for entry in 0..self.entries {
            let mut header = [0; 5];
            file.read_exact(&mut header).on(action, directory)?;
            let [a, b, c, d, tag] = header;
            body.resize(u32::from_le_bytes([a, b, c, d]) as usize, 0);
            file.read_exact(&mut body).on(action, directory)?;
            let mut fields = Fields(&body);
            let subxid = RemoteXid(fields.u32()?);
            let content = Content { tag, fields };
            if content.is_relation() || self.undone.get(&subxid).is_none_or(|until| entry >= *until)
            {
                each(content)?;
            }
        }
        Ok(())
    }
}
