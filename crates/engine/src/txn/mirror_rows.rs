//! Logging the row changes of a relay's source, and keeping the copy of their table up to date.
//!
//! Consumers are told of every change, whatever the copy makes of it. Where the two agree, one change
//! in the log serves both. Only the relay writes to a mirror, so no row is locked.

use wakeline_catalog::{CopyState, Mirror, Placement, Table};
use wakeline_store::{Direction, KeyRange, MAX_KEY_BYTES, Scan, View};
use wakeline_types::checksum::crc32c_append;
use wakeline_types::codec::put_varint;
use wakeline_types::{CommitNo, Error, Result, SqlState};
use wakeline_value::key;
use wakeline_value::row::{self, Positions};
use wakeline_wal::{Change, RowAction};

use super::key_filter::space_of;
use super::rows::{MAX_ROW_BYTES, append_hidden_key};
use super::transaction::Transaction;

/// A change that the source sent, with its rows in their stored form.
#[derive(Default)]
pub struct RelayedRow {
    pub action: RowAction,
    /// Each row is empty if the source did not send it.
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    /// The [`Positions`] of the large values that the source left out of `new`.
    pub unchanged: Vec<u8>,
}

/// Why the copy could not take a change. It is then left as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    MissingRow,
    TakenKey,
    /// The change leaves out a value, and the copy has no row to take it from.
    MissingValue,
    LongKey,
}

/// What a change does to the copy. Each part is empty if it does not apply.
#[derive(Default)]
struct Write {
    old_key: Vec<u8>,
    key: Vec<u8>,
    /// The new row, if values that the change left out had to be filled in.
    filled: Vec<u8>,
}

impl RelayedRow {
    /// Takes the values that were left out from the old row, as far as the source sent them there.
    fn fill_from_old(&mut self, table: &Table) -> Result<()> {
        if !self.unchanged.is_empty() && !self.old.is_empty() {
            (self.new, self.unchanged) = self.filled_from(table, &self.old)?;
        }
        Ok(())
    }

    /// The new row with the values of `other` filled in, and the positions that it still lacks.
    fn filled_from(&self, table: &Table, other: &[u8]) -> Result<(Vec<u8>, Vec<u8>)> {
        let (mut filled, mut lacking) = (Vec::new(), Vec::new());
        put_varint(&mut filled, table.columns.len() as u64);
        for (position, (own, other)) in
            table.fields(&self.new)?.zip(table.fields(other)?).enumerate()
        {
            let is_unchanged = Positions(&self.unchanged).contains(position);
            let (_, field) = if is_unchanged { other? } else { own? };
            if is_unchanged && field.is_none() {
                Positions::insert(&mut lacking, position);
            }
            row::put_field(field, &mut filled);
        }
        Ok((filled, lacking))
    }
}

impl Transaction {
    /// Logs a change for consumers, and applies it to the copy unless that is stale.
    pub fn relay_row(&self, table: &Table, change: &mut RelayedRow) -> Result<Option<Mismatch>> {
        let mirror = self.prepare_to_mirror(table, change)?;
        let write = match mirror.state {
            CopyState::Stale(_) => return self.tell_consumers(table, change).map(|()| None),
            _ => self.plan_write(table, mirror, change)?,
        };
        let write = match write {
            Ok(write) => write,
            Err(mismatch) => return self.tell_consumers(table, change).map(|()| Some(mismatch)),
        };
        if !write.filled.is_empty() && !is_sure_of(table, mirror, Positions(&change.unchanged)) {
            self.tell_consumers(table, change)?;
            return self.write_quietly(table, change, &write).map(|()| None);
        }
        let (space, identity) = (table.space, &change.old[..]);
        let (key, old_key, row) = (&write.key[..], &write.old_key[..], write.row(change));
        self.record(&match change.action {
            RowAction::Insert => Change::Insert { space, key, row },
            RowAction::Delete => Change::Delete { space, key: old_key, identity },
            RowAction::Update => {
                let old_key = if key == old_key { &[] } else { old_key };
                Change::Update { space, key, old_key, identity, row }
            }
        })?;
        Ok(None)
    }

    /// Applies a change to a copy that is being made. Consumers are not told.
    pub fn copy_row(&self, table: &Table, change: &mut RelayedRow) -> Result<Option<Mismatch>> {
        let mirror = self.prepare_to_mirror(table, change)?;
        match self.plan_write(table, mirror, change)? {
            Ok(write) => self.write_quietly(table, change, &write).map(|()| None),
            Err(mismatch) => Ok(Some(mismatch)),
        }
    }

    /// Logs a logical message within the transaction.
    pub fn relay_message(&self, prefix: &str, content: &[u8]) -> Result<()> {
        self.xid()?;
        self.record(&Change::Message { prefix, content })
    }

    fn prepare_to_mirror<'t>(
        &self,
        table: &'t Table,
        change: &mut RelayedRow,
    ) -> Result<&'t Mirror> {
        self.xid()?;
        change.fill_from_old(table)?;
        let bytes = change.old.len().max(change.new.len());
        if bytes > MAX_ROW_BYTES {
            let message = format!("row is too big: size {bytes}, maximum size {MAX_ROW_BYTES}");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).hint(
                "Take the table or the column out of the publication, and pass over this \
                 transaction with ALTER SUBSCRIPTION ... SKIP.",
            ));
        }
        Ok(table.mirror.as_ref().expect("only a mirror takes the source's changes"))
    }

    fn tell_consumers(&self, table: &Table, change: &RelayedRow) -> Result<()> {
        let RelayedRow { action, old, new, unchanged } = change;
        self.record(&Change::Relayed {
            space: table.space,
            action: *action,
            identity: old,
            row: new,
            unchanged,
        })
    }

    fn write_quietly(&self, table: &Table, change: &RelayedRow, write: &Write) -> Result<()> {
        let space = table.space;
        if change.action != RowAction::Insert {
            self.record(&Change::Unindex { space, key: &write.old_key })?;
        }
        if change.action != RowAction::Delete {
            self.record(&Change::Rewrite { space, key: &write.key, row: write.row(change) })?;
        }
        Ok(())
    }

    fn plan_write(
        &self,
        table: &Table,
        mirror: &Mirror,
        change: &RelayedRow,
    ) -> Result<Result<Write, Mismatch>> {
        let mut write = Write::default();
        if change.action != RowAction::Insert {
            let identity = if change.old.is_empty() { &change.new } else { &change.old };
            let Some((key, existing)) = self.find_mirrored(table, mirror, identity)? else {
                return Ok(Err(Mismatch::MissingRow));
            };
            write.old_key = key;
            if !change.unchanged.is_empty() {
                let (filled, lacking) = change.filled_from(table, &existing)?;
                if !lacking.is_empty() || filled.len() > MAX_ROW_BYTES {
                    return Ok(Err(Mismatch::MissingValue));
                }
                write.filled = filled;
            }
        } else if !change.unchanged.is_empty() {
            return Ok(Err(Mismatch::MissingValue));
        }
        if change.action == RowAction::Delete {
            return Ok(Ok(write));
        }
        let Some(key) = key_or_prefix(table, mirror, write.row(change))? else {
            return Ok(Err(Mismatch::MissingValue));
        };
        write.key = key;
        match mirror.placement {
            Placement::ByHash(_)
                if write.old_key.starts_with(&write.key) && change.action == RowAction::Update =>
            {
                write.key.clone_from(&write.old_key);
            }
            Placement::ByHash(_) => {
                let stamp = self.work.borrow().next_stamp;
                append_hidden_key([self.xid()?.0, stamp.0], &mut write.key);
            }
            Placement::ByPrimaryKey if write.key.len() > MAX_KEY_BYTES => {
                return Ok(Err(Mismatch::LongKey));
            }
            Placement::ByPrimaryKey => {
                if write.key != write.old_key && self.mirrored_row(table, &write.key)?.is_some() {
                    return Ok(Err(Mismatch::TakenKey));
                }
            }
        }
        Ok(Ok(write))
    }

    /// The key and the bytes of a row that has the replica identity of `wanted`.
    fn find_mirrored(
        &self,
        table: &Table,
        mirror: &Mirror,
        wanted: &[u8],
    ) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let key = key_or_prefix(table, mirror, wanted)?;
        let Some(key) = key.filter(|key| !mirror.identity.is_empty() && key.len() <= MAX_KEY_BYTES)
        else {
            return Ok(None);
        };
        if mirror.placement == Placement::ByPrimaryKey {
            return Ok(self.mirrored_row(table, &key)?.map(|row| (key, row)));
        }
        let wanted = fields_at(table, wanted, &mirror.identity)?;
        let mut scan = Scan::new(KeyRange::with_prefix(space_of(table), &key), Direction::Forward);
        loop {
            while scan.needs_batch() {
                self.backend.check()?;
                self.with_newest(|view| scan.read_batch(&self.manager.store, view))?;
            }
            let Some(row) = scan.next_row() else { return Ok(None) };
            if fields_at(table, row.value, &mirror.identity)? == wanted {
                return Ok(Some((row.key.to_vec(), row.value.to_vec())));
            }
        }
    }

    fn mirrored_row(&self, table: &Table, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let found =
            self.with_newest(|view| self.manager.store.get(&space_of(table).key(key), view))?;
        Ok(found.filter(|version| version.is_row()).map(|version| version.value))
    }

    /// Clean-up keeps the newest version of a row, so the only writer needs no snapshot.
    fn with_newest<T>(&self, read: impl FnOnce(View<'_>) -> T) -> T {
        let work = self.work.borrow();
        read(View { snapshot: CommitNo::MAX, own: Some((&work.staged.writes, work.next_stamp)) })
    }
}

impl Write {
    fn row<'a>(&'a self, change: &'a RelayedRow) -> &'a [u8] {
        if self.filled.is_empty() { &change.new } else { &self.filled }
    }
}

/// Whether the copy's values at `positions` are certainly the source's, and so may reach the stream.
/// The stream does not tell when a label or a field of a type changes.
fn is_sure_of(table: &Table, mirror: &Mirror, positions: Positions<'_>) -> bool {
    let mut columns = table.live_columns().filter(|(position, _)| positions.contains(*position));
    mirror.state == CopyState::Current
        && !mirror.drifts
        && columns.all(|(_, column)| {
            let mut types = column.foreign.iter().flat_map(|foreign| foreign.all());
            types.all(|ty| ty.labels.is_empty() && ty.fields.is_empty())
        })
}

fn fields_at<'a>(
    table: &'a Table,
    row: &'a [u8],
    positions: &[usize],
) -> Result<Vec<Option<&'a [u8]>>> {
    let width = positions.iter().max().map_or(0, |last| last + 1);
    let all = table.fields(row)?.take(width).map(|field| field.map(|(_, bytes)| bytes));
    let all = all.collect::<Result<Vec<_>>>()?;
    Ok(positions.iter().map(|position| all[*position]).collect())
}

/// The row's key, or if it is placed by a hash, the start of that. `None` if it lacks its primary key.
fn key_or_prefix(table: &Table, mirror: &Mirror, row: &[u8]) -> Result<Option<Vec<u8>>> {
    if let Placement::ByHash(positions) = &mirror.placement {
        // The separator keeps rows apart whose values are the same bytes, differently divided.
        let add = |hash, field: Option<&[u8]>| {
            let hash = crc32c_append(hash, field.unwrap_or_default());
            crc32c_append(hash, &[u8::from(field.is_some())])
        };
        let hash = fields_at(table, row, positions)?.into_iter().fold(0, add);
        return Ok(Some(hash.to_be_bytes().into()));
    }
    let mut encoded = Vec::with_capacity(16);
    for (position, field) in
        table.key_columns().iter().zip(fields_at(table, row, table.key_columns())?)
    {
        let (ty, Some(bytes)) = (table.columns[*position].ty, field) else { return Ok(None) };
        key::encode(ty, &row::decode_field(ty, bytes)?, &mut encoded);
    }
    Ok(Some(encoded))
}
