//! The changes that a table gets while it is being copied, kept in a file until the copy takes them.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::sync::Arc;

use wakeline_pgclient::Fields;
use wakeline_types::temporary::TemporarySpace;
use wakeline_types::{IoContext, Lsn, Result};

use crate::message::{Content, RemoteRelation};

const USE: &str = "use a temporary file in";

pub(super) struct Backlog {
    space: TemporarySpace,
    /// It is made at the first change. An error is kept for the copy, and does not stop the stream.
    file: Option<Result<BufWriter<File>>>,
    descriptions: Vec<Arc<RemoteRelation>>,
    pub count: u64,
    /// Whether some changes are of a partition that the table no longer has.
    pub has_stray_rows: bool,
}

impl Backlog {
    pub fn new(space: TemporarySpace) -> Backlog {
        Backlog { space, file: None, descriptions: Vec::new(), count: 0, has_stray_rows: false }
    }

    /// Adds a change of the transaction that commits at `finish`. If the disk has no room, the file is
    /// dropped and the copy fails, which costs less than the slots that a full disk would.
    pub fn push(&mut self, finish: Lsn, relation: &Arc<RemoteRelation>, content: Content<'_>) {
        if self.descriptions.last().is_none_or(|last| last != relation) {
            self.descriptions.push(relation.clone());
        }
        self.count += 1;
        let create = || self.space.create_file().map(BufWriter::new);
        let Ok(file) = self.file.get_or_insert_with(create) else { return };
        let header = [finish.0, self.descriptions.len() as u64 - 1, content.fields.0.len() as u64]
            .map(u64::to_le_bytes);
        let parts = [header.as_flattened(), &[content.tag], content.fields.0];
        let bytes = parts.iter().map(|part| part.len()).sum();
        let outcome = self.space.take(bytes, "Free some disk space.").and_then(|()| {
            parts.iter().try_for_each(|part| file.write_all(part)).on(USE, self.space.directory())
        });
        if let Err(error) = outcome {
            self.file = Some(Err(error));
        }
    }

    /// Returns the changes so far, and leaves none.
    pub fn take(&mut self) -> Backlog {
        std::mem::replace(self, Backlog::new(self.space.clone()))
    }

    /// Gives `apply` the changes of the transactions that commit at `from` or later.
    pub fn replay(
        self,
        from: Lsn,
        mut apply: impl FnMut(&RemoteRelation, Content<'_>) -> Result<()>,
    ) -> Result<()> {
        let Backlog { space, file: Some(file), descriptions, count, .. } = self else {
            return Ok(());
        };
        let directory = space.directory();
        let mut file = file?.into_inner().map_err(io::Error::from).on(USE, directory)?;
        file.rewind().on(USE, directory)?;
        let (mut input, mut message) = (BufReader::new(file), Vec::new());
        for _ in 0..count {
            let mut header = [[0; size_of::<u64>()]; 3];
            input.read_exact(header.as_flattened_mut()).on(USE, directory)?;
            let [finish, description, length] = header.map(u64::from_le_bytes);
            message.resize(1 + length as usize, 0);
            input.read_exact(&mut message).on(USE, directory)?;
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
