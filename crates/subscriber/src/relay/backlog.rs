//! The changes that a table gets while it is being copied, kept in a file until the copy takes them.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use wakeline_pgclient::Fields;
use wakeline_types::{Error, Lsn, Result};

use crate::message::{Content, RemoteRelation};

pub(super) struct Backlog {
    directory: PathBuf,
    /// It is made at the first change. An error is kept for the copy, and does not stop the stream.
    file: Option<io::Result<BufWriter<File>>>,
    descriptions: Vec<Arc<RemoteRelation>>,
    pub count: u64,
    /// Whether some changes are of a partition that the table no longer has.
    pub has_stray_rows: bool,
}

impl Backlog {
    pub fn new(directory: &Path) -> Backlog {
        Backlog {
            directory: directory.to_owned(),
            file: None,
            descriptions: Vec::new(),
            count: 0,
            has_stray_rows: false,
        }
    }

    /// Adds a change of the transaction that commits at `finish`.
    pub fn push(&mut self, finish: Lsn, relation: &Arc<RemoteRelation>, content: Content<'_>) {
        if self.descriptions.last().is_none_or(|last| last != relation) {
            self.descriptions.push(relation.clone());
        }
        let create = || tempfile::tempfile_in(&self.directory).map(BufWriter::new);
        let header = [finish.0, self.descriptions.len() as u64 - 1, content.fields.0.len() as u64];
        if let Ok(file) = self.file.get_or_insert_with(create) {
            let parts =
                [header.map(u64::to_le_bytes).as_flattened(), &[content.tag], content.fields.0]
                    .map(|part| file.write_all(part));
            if let Some(cause) = parts.into_iter().find_map(Result::err) {
                self.file = Some(Err(cause));
            }
        }
        self.count += 1;
    }

    /// Returns the changes so far, and leaves none.
    pub fn take(&mut self) -> Backlog {
        std::mem::replace(self, Backlog::new(&self.directory))
    }

    /// Gives `apply` the changes of the transactions that commit at `from` or later.
    pub fn replay(
        self,
        from: Lsn,
        mut apply: impl FnMut(&RemoteRelation, Content<'_>) -> Result<()>,
    ) -> Result<()> {
        let Backlog { directory, file: Some(file), descriptions, count, .. } = self else {
            return Ok(());
        };
        let failed = |cause: io::Error| Error::io("use a temporary file in", &directory, &cause);
        let mut file =
            file.and_then(|file| file.into_inner().map_err(io::Error::from)).map_err(failed)?;
        file.rewind().map_err(failed)?;
        let (mut input, mut message) = (BufReader::new(file), Vec::new());
        for _ in 0..count {
            let mut header = [[0; size_of::<u64>()]; 3];
            input.read_exact(header.as_flattened_mut()).map_err(failed)?;
            let [finish, description, length] = header.map(u64::from_le_bytes);
            message.resize(1 + length as usize, 0);
            input.read_exact(&mut message).map_err(failed)?;
            if Lsn(finish) >= from {
                apply(
                    &descriptions[description as usize],
                    Content { tag: message[0], fields: Fields(&message[1..]) },
                )?;
            }
        }
        Ok(())
    }
}
