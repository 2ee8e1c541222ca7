//! Saves to a file the transactions that a rejoin discards. It reads the log one record at a time.

use std::collections::BTreeSet;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use wakeline_catalog::Object;
use wakeline_changes::json::write_line;
use wakeline_changes::{self as changes, Transaction, Value};
use wakeline_engine::Offline;
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::{IoContext, Lsn, Oid, Result};
use wakeline_wal::{Change, Changes, Commit, Header, Kind, Reader, Record, RowAction};

use super::lines::{self, Line};
use super::shapes::Shapes;

/// What a node committed after its log had diverged from its upstream's.
#[derive(Debug, Default)]
pub struct Lost {
    /// `None` if there was nothing to save.
    pub file: Option<PathBuf>,
    pub transactions: u64,
    /// Whether some of the log had already been removed.
    pub incomplete: bool,
    databases: BTreeSet<Oid>,
}

impl Lost {
    pub(super) fn may_touch(&self, database: Oid) -> bool {
        self.incomplete || self.databases.contains(&database)
    }
}

/// Writes the transactions that committed after `position` to `path`, durably and atomically.
pub(super) fn save(offline: &Offline, position: Lsn, path: &Path) -> Result<Lost> {
    let staged = OsDisk.create(&path.with_added_extension("tmp"))?;
    let mut out = BufWriter::new(&staged.file);
    let saver = Saver {
        out: &mut |line| write_line(&mut out, &line).on("write to file", &staged.path),
        shapes: Shapes::new(offline.catalog()?),
        oldest: offline.segments.oldest(),
        saving: false,
        lost: Lost::default(),
    };
    let lost = saver.run(offline, position).inspect_err(|_| drop(OsDisk.remove(&staged.path)))?;
    out.flush().on("write to file", &staged.path)?;
    if lost.transactions == 0 && !lost.incomplete {
        return OsDisk.remove(&staged.path).map(|()| lost);
    }
    OsDisk.sync(&staged)?;
    OsDisk.rename(&staged.path, path)?;
    path.parent().map_or(Ok(()), |parent| OsDisk.sync_directory(parent))?;
    Ok(Lost { file: Some(path.to_owned()), ..lost })
}

struct Saver<'a> {
    out: &'a mut dyn FnMut(Line) -> Result<()>,
    shapes: Shapes,
    oldest: Lsn,
    /// Whether the current transaction is lost, and so is saved. Earlier transactions are read only
    /// for their catalog changes.
    saving: bool,
    lost: Lost,
}

impl Saver<'_> {
    fn run(mut self, offline: &Offline, position: Lsn) -> Result<Lost> {
        let segments = &offline.segments;
        let end = offline.tip.end;
        let mut records = Reader::new(segments.clone());
        let mut chunks = Reader::new(segments.clone());
        (self.out)(Line::Parted { timeline: segments.timeline().0, lsn: position, end })?;
        let mut next = position.min(offline.checkpoint_end());
        if next < self.oldest {
            next = records.first_record(self.oldest, offline.checkpoint_end());
            self.report_gap(&format!(
                "The log from {position} to {next} had been removed. What committed there is only in the data that was set aside."
            ))?;
        }
        while next < end {
            let header = records.header(next)?;
            self.saving = header.end() > position;
            if matches!(Kind::of(&header)?, Kind::Commit | Kind::Prepare | Kind::Message) {
                match records.record(&header)? {
                    (Record::Commit(commit), body) => {
                        self.transaction(&header, &commit, body, &mut chunks)?
                    }
                    (Record::Prepare(prepare), _) if self.saving => {
                        self.count(prepare.database);
                        let gid = prepare.gid.to_string();
                        (self.out)(Line::Prepare { xid: prepare.xid.0, lsn: header.end(), gid })?;
                    }
                    (Record::Message { database, .. }, body) if self.saving => {
                        self.count(database);
                        self.changes(header.payload_start(), body)?;
                    }
                    _ => {}
                }
            }
            next = header.end();
        }
        Ok(self.lost)
    }

    fn count(&mut self, database: Oid) {
        self.lost.transactions += 1;
        self.lost.databases.insert(database);
    }

    fn report_gap(&mut self, message: &str) -> Result<()> {
        self.lost.incomplete = true;
        (self.out)(Line::Gap { note: message.to_owned() })
    }

    fn transaction(
        &mut self,
        header: &Header,
        commit: &Commit,
        body: &[u8],
        chunks: &mut Reader,
    ) -> Result<()> {
        self.shapes.begin(commit.number);
        let database = self.shapes.name(commit.database);
        let transaction = Transaction {
            xid: commit.xid.0,
            lsn: header.end(),
            commit_time_unix_micros: commit.time.unix_micros(),
        };
        let boundary = |change| Line::Boundary { change, database: database.clone() };
        let removed = commit.chunks.partition_point(|chunk| chunk.start < self.oldest);
        if self.saving {
            self.count(commit.database);
            (self.out)(boundary(changes::Change::Begin { transaction, origin: None }))?;
            if removed > 0 {
                self.report_gap("The log of this transaction's first changes had been removed.")?;
            }
        }
        for chunk in &commit.chunks[removed..] {
            let (start, live) = chunks.live_changes(*chunk)?;
            self.changes(start, live)?;
        }
        self.changes(header.payload_start(), body)?;
        if removed > 0 {
            self.shapes.forget_edits();
        }
        if self.saving {
            (self.out)(boundary(changes::Change::Commit(transaction)))
        } else {
            Ok(())
        }
    }

    fn changes(&mut self, start: Lsn, bytes: &[u8]) -> Result<()> {
        for change in Changes::new(start, bytes) {
            if let Some(line) = self.describe(change?.1)?.filter(|_| self.saving) {
                (self.out)(line)?;
            }
        }
        Ok(())
    }

    fn describe(&mut self, change: Change<'_>) -> Result<Option<Line>> {
        let shapes = &mut self.shapes;
        let (operation, space, key, old, new): (fn(_) -> _, _, _, _, _) = match change {
            Change::Define { object: id, replaces, definition, .. } => {
                let object = Object::decode(definition)?;
                let line = lines::definition(replaces, shapes.object(id).as_ref(), &object);
                shapes.edit(id, Some(object));
                return Ok(line);
            }
            Change::Remove { object: id, .. } => {
                let line = lines::removal(id, shapes.object(id).as_ref());
                shapes.edit(id, None);
                return Ok(Some(line));
            }
            Change::Rewrite { .. }
            | Change::Unindex { .. }
            | Change::Retire { .. }
            | Change::Savepoint { .. }
            | Change::Advance { .. } => {
                return Ok(None);
            }
            _ if !self.saving => return Ok(None),
            Change::Message { prefix, content } => {
                let content = Value::Bytes(content.to_vec());
                return Ok(Some(Line::Message { prefix: prefix.to_owned(), content }));
            }
            Change::Truncate { tables, restart_identity, .. } => {
                let tables =
                    tables.iter().map(|id| lines::table_name(shapes.table(*id).as_deref()));
                let change =
                    changes::Change::Truncate { tables: tables.collect(), restart_identity };
                return Ok(Some(Line::Plain(change)));
            }
            Change::Insert { space, key, row } => {
                (changes::Change::Insert, space, key, &[][..], Some(row))
            }
            Change::Update { space, key, identity, row, .. } => {
                (changes::Change::Update, space, key, identity, Some(row))
            }
            Change::Delete { space, key, identity } => {
                (changes::Change::Delete, space, key, identity, None)
            }
            Change::Relayed { space, action, identity, row, .. } => match action {
                RowAction::Insert => (changes::Change::Insert, space, &[][..], identity, Some(row)),
                RowAction::Update => (changes::Change::Update, space, &[][..], identity, Some(row)),
                RowAction::Delete => (changes::Change::Delete, space, &[][..], identity, None),
            },
        };
        let old = Some(old).filter(|old| !old.is_empty());
        lines::row_change(operation, space, &shapes.in_space(space), key, old, new).map(Some)
    }
}
