//! The changes that a table gets while it is being copied, kept in a file until the copy takes them.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::sync::Arc;

use wakeline_pgclient::Fields;
use wakeline_types::temporary::TemporarySpace;
use wakeline_types::{IoContext, Lsn, Result};

use crate::message::{Content, RemoteRelation};

/// A backlog may be this large however full the disk is, so that a short copy can still finish.
const ALLOWED_BYTES: usize = 16 << 20;
const USE: &str = "use a temporary file in";

pub(super) struct Backlog {
    space: TemporarySpace,
    /// It is made at the first change. An error is kept for the copy, and does not stop the stream.
    file: Option<Result<BufWriter<File>>>,
    bytes: usize,
    descriptions: Vec<Arc<RemoteRelation>>,
    pub count: u64,
    /// Whether some changes are of a partition that the table no longer has.
    pub has_stray_rows: bool,
}

impl Backlog {
    pub fn new(space: TemporarySpace) -> Backlog {
        Backlog {
            space,
            file: None,
            bytes: 0,
            descriptions: Vec::new(),
            count: 0,
            has_stray_rows: false,
        }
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
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        self.bytes += bytes;
        let room = match self.bytes {
            ..ALLOWED_BYTES => Ok(()),
            _ => self.space.take(bytes, "Free some disk space."),
        };
        let outcome = room.and_then(|()| {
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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use wakeline_types::SqlState;
    use wakeline_types::disk::{Disk, Space};
    use wakeline_types::temporary::Purpose;

    use super::*;
    use crate::message::Change;

    const GIGABYTE: u64 = 1 << 30;

    /// A disk of 100 GB that always has this many bytes free.
    struct Free(u64);

    impl Disk for Free {
        fn space(&self, _: &Path) -> Result<Space> {
            Ok(Space { free_bytes: self.0, total_bytes: 100 * GIGABYTE })
        }
    }

    /// Pushes `megabytes` of changes, and returns how many can be replayed.
    fn push_and_replay(megabytes: usize, disk: Free) -> Result<usize> {
        let description = Content { tag: b'R', fields: Fields(b"\0\0\0\x01public\0t\0d\0\0") };
        let Change::Relation(_, relation) = description.parse()? else { panic!("a relation") };
        let (relation, fields) = (Arc::new(relation), vec![0; 1 << 20]);
        let space = TemporarySpace::new(
            Arc::new(disk),
            &std::env::temp_dir(),
            Some(GIGABYTE),
            Purpose::Ordinary,
        );
        let mut backlog = Backlog::new(space);
        for _ in 0..megabytes {
            backlog.push(Lsn(1), &relation, Content { tag: b'I', fields: Fields(&fields) });
        }
        let mut count = 0;
        backlog.replay(Lsn(1), |_, _| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }

    #[test]
    fn only_a_long_backlog_on_a_nearly_full_disk_fails_its_copy() {
        assert_eq!(push_and_replay(20, Free(50 * GIGABYTE)), Ok(20));
        assert_eq!(push_and_replay(2, Free(GIGABYTE)), Ok(2));
        assert_eq!(push_and_replay(20, Free(GIGABYTE)).unwrap_err().code, SqlState::DISK_FULL);
    }
}
