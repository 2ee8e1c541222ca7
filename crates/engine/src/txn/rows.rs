//! Writing rows: constraints, row locks, and what a writer does when another got there first.
//!
//! A row is given as one value for each of the table's columns, already of that column's type. The
//! value of a dropped column is null.

use wakeline_catalog::{Index, IndexKey, ReplicaIdentity, Table};
use wakeline_store::{Key, MAX_KEY_BYTES, Op, Version, View};
use wakeline_types::sync::RankedGuard;
use wakeline_types::{CommitNo, Error, Oid, Result, SqlState};
use wakeline_value::{Style, Value, quote_identifier, row};
use wakeline_wal::Change;

use super::changes::CHUNK_BYTES;
use super::cursor::RowId;
use super::key_filter::{encode_key, space_of};
use super::transaction::{Transaction, Turn, Work, changes_between_vacancy_searches};
use crate::lock::{Rivals, RowQueue, RowStrength};
use crate::staged::writes_of;

pub const MAX_ROW_BYTES: usize = 128 << 20;

/// What stood in the way of a write.
pub(super) enum Obstacle {
    /// The row has a newer committed version than the one that was read.
    Changed,
    /// This statement has already written the row.
    Written,
    KeyTaken,
}

impl Transaction {
    pub fn insert(&self, table: &Table, values: &[Value]) -> Result<()> {
        self.add_row(table, values, false)?;
        self.tally.borrow_mut().of(table.id).inserted += 1;
        Ok(())
    }

    /// `rewriting` marks a copy of a row that consumers already have.
    pub(super) fn add_row(&self, table: &Table, values: &[Value], rewriting: bool) -> Result<()> {
        self.require_writable("INSERT")?;
        if table.mirror.is_some() {
            return Err(table.read_only_error());
        }
        let xid = self.xid()?;
        let space = table.space;
        let [key, row] = &mut *self.encoded.borrow_mut();
        encode_row(table, values, row)?;
        self.append_origin(row);
        match table.primary_key {
            Some(_) => encode_primary_key(table, values, key)?,
            None => {
                key.clear();
                append_hidden_key([xid.0, self.work.borrow().next_stamp.0], key);
            }
        }
        let change = if rewriting {
            Change::Rewrite { space, key, row }
        } else {
            Change::Insert { space, key, row }
        };
        if table.primary_key.is_none() {
            self.record(&change)?;
        } else if self.write_locked(space, &change, None)?.is_some() {
            return Err(duplicate_primary_key(table, values, rewriting));
        }
        table
            .indexes
            .iter()
            .try_for_each(|index| self.add_entry(table, index, key, values, rewriting))
    }

    /// Replaces the row that a cursor read as `values` with what `change` makes of it.
    ///
    /// If another transaction changed the row first, then under READ COMMITTED `change` is called
    /// again with the newer values and `true`; it must test the `WHERE` clause again, and return
    /// `None` if that fails. Returns the new values, or `None` if no row was updated.
    pub fn update(
        &self,
        table: &Table,
        id: RowId,
        values: Vec<Value>,
        mut change: impl FnMut(&[Value], bool) -> Result<Option<Vec<Value>>>,
    ) -> Result<Option<Vec<Value>>> {
        self.require_writable("UPDATE")?;
        self.modify(table, id, values, false, |id, old, again| {
            let Some(new) = change(old, again)? else { return Ok(None) };
            let [key, row] = &mut *self.encoded.borrow_mut();
            let old_key = id.key.row_key();
            encode_row(table, &new, row)?;
            self.append_origin(row);
            let key = match table.primary_key {
                Some(_) => encode_primary_key(table, &new, key).map(|()| &key[..])?,
                None => old_key,
            };
            let moved = key != old_key;
            if !moved
                && changes_a_key(table, old, &new)
                && let Some(obstacle) = self.take_row_lock(table, id, RowStrength::Update)?
            {
                return Ok(Some(Err(obstacle)));
            }
            // A consumer may know a row by the spelling of its key, so `1.00` for `1.0` is a new key.
            let is_changed =
                |place: usize| table.identifies(place) && !old[place].is_identical(&new[place]);
            let logs_old =
                table.replica_identity == ReplicaIdentity::Full || (0..old.len()).any(is_changed);
            let identity = &if logs_old { identity(table, old) } else { Vec::new() };
            let change = Change::Update {
                space: table.space,
                key,
                old_key: if moved { old_key } else { &[] },
                identity,
                row,
            };
            match self.write_locked(table.space, &change, Some(id))? {
                Some(Obstacle::KeyTaken) => Err(duplicate_primary_key(table, &new, false)),
                Some(obstacle) => Ok(Some(Err(obstacle))),
                None => {
                    self.move_entries(table, (old_key, old), Some((key, &new)))?;
                    self.tally.borrow_mut().of(table.id).updated += 1;
                    Ok(Some(Ok(new)))
                }
            }
        })
    }

    /// Deletes the row that a cursor read as `values`. If another transaction changed it first,
    /// `still_matches` is asked about the newer values. Returns the values that were deleted.
    pub fn delete(
        &self,
        table: &Table,
        id: RowId,
        values: Vec<Value>,
        mut still_matches: impl FnMut(&[Value]) -> Result<bool>,
    ) -> Result<Option<Vec<Value>>> {
        self.require_writable("DELETE")?;
        self.modify(table, id, values, false, |id, old, again| {
            if again && !still_matches(old)? {
                return Ok(None);
            }
            let change = Change::Delete {
                space: table.space,
                key: id.key.row_key(),
                identity: &identity(table, old),
            };
            match self.write_locked(table.space, &change, Some(id))? {
                Some(obstacle) => Ok(Some(Err(obstacle))),
                None => {
                    self.move_entries(table, (id.key.row_key(), old), None)?;
                    self.tally.borrow_mut().of(table.id).deleted += 1;
                    Ok(Some(Ok(old.to_vec())))
                }
            }
        })
    }

    /// Repeats `attempt` on newer versions of the row until it is written, gone or passed over. After a
    /// snapshot that must be kept, a newer version is an error unless this `always_follows`.
    pub(super) fn modify(
        &self,
        table: &Table,
        id: RowId,
        values: Vec<Value>,
        always_follows: bool,
        attempt: impl FnMut(&RowId, &[Value], bool) -> Result<Option<Result<Vec<Value>, Obstacle>>>,
    ) -> Result<Option<Vec<Value>>> {
        let enclosing = self.turn.replace(Turn::Unqueued);
        let outcome = self.follow_until_done(table, id, values, always_follows, attempt);
        if self.turn.replace(enclosing) == Turn::Queued && !matches!(outcome, Ok(Some(_))) {
            self.manager.locks.table.pass_turn(self.work.borrow().locks.owner);
        }
        outcome
    }

    fn follow_until_done(
        &self,
        table: &Table,
        mut id: RowId,
        mut values: Vec<Value>,
        always_follows: bool,
        mut attempt: impl FnMut(&RowId, &[Value], bool) -> Result<Option<Result<Vec<Value>, Obstacle>>>,
    ) -> Result<Option<Vec<Value>>> {
        self.xid()?;
        let mut again = false;
        loop {
            match attempt(&id, &values, again)? {
                Some(Ok(written)) => return Ok(Some(written)),
                Some(Err(Obstacle::Changed)) if self.keeps_snapshot() && !always_follows => {
                    return Err(concurrent_update());
                }
                Some(Err(Obstacle::Changed)) => {
                    let seen = id.commit;
                    let Some((key, newest)) = self.follow(table, id)? else { return Ok(None) };
                    if newest.commit == seen {
                        // A deposed primary has released the locks of a commit that stays hidden.
                        return Err(concurrent_update());
                    }
                    table.decode_row(&newest.value, |_| true, &mut values)?;
                    id = RowId { key, commit: newest.commit };
                    again = true;
                }
                _ => return Ok(None),
            }
        }
    }

    /// Finds what became of a row, through updates and moves. The statement's snapshot keeps
    /// every version on the way.
    fn follow(
        &self,
        table: &Table,
        RowId { mut key, commit: mut seen }: RowId,
    ) -> Result<Option<(Key, Version)>> {
        let store = &self.manager.store;
        let now = self.manager.positions.visible();
        loop {
            let newest = store.get(&key, View::committed(now))?;
            // Walk back to the version that was read, to find the first write after it that was not
            // a plain update.
            let mut version = newest.clone();
            let mut first_break = None;
            while let Some(later) = version.filter(|version| version.commit > seen) {
                version = store.get(&key, View::committed(later.commit.previous()))?;
                first_break = Some(later).filter(|later| later.op != Op::Update).or(first_break);
            }
            match first_break {
                None => return Ok(newest.map(|newest| (key, newest))),
                Some(Version { op: Op::Delete, value, commit }) if !value.is_empty() => {
                    self.backend.check()?;
                    key = space_of(table).key(&value);
                    seen = commit;
                    // A commit keeps only its net effect on each key. If it also took a row away
                    // from this one, nothing tells whether that was ours.
                    let arrived = store.get(&key, View::committed(commit))?;
                    if !arrived.is_some_and(|arrived| matches!(arrived.op, Op::Insert | Op::Update))
                    {
                        return Err(concurrent_update());
                    }
                }
                Some(Version { op: Op::Displace, .. }) => return Err(concurrent_update()),
                Some(_) => return Ok(None),
            }
        }
    }

    /// Takes the locks that `change` needs, stages it and logs it. `read` is the version that it
    /// replaces. Only `KeyTaken` can come after something was staged, and that is an error.
    pub(super) fn write_locked(
        &self,
        space: Oid,
        change: &Change<'_>,
        read: Option<&RowId>,
    ) -> Result<Option<Obstacle>> {
        let work = &mut *self.work.borrow_mut();
        work.locks.write_in(&self.manager.locks, space, &work.staged);
        for write in writes_of(self.database, change).iter().flatten() {
            let replaces = read.filter(|_| write.op != Op::Insert).map(|id| id.commit);
            let rivals = match write.op {
                Op::Insert => Rivals::Writers,
                Op::Update => Rivals::Of(RowStrength::NoKeyUpdate),
                _ => Rivals::Of(RowStrength::Update),
            };
            if replaces.is_none() && work.next_stamp.0 >= work.next_vacancy_search.0 {
                work.vacancy = self.manager.store.vacancy_from(&write.key)?;
                work.next_vacancy_search.0 = work.next_stamp.0 + changes_between_vacancy_searches();
            }
            let _stripe = self.await_key(work, space, &write.key, rivals)?;
            if let Some(obstacle) = self.obstacle_to(work, &write.key, replaces)? {
                return Ok(Some(obstacle));
            }
            work.staged.writes.write().put(&write.key, work.next_stamp, write.op, write.value);
        }
        self.log_staged(work, change).map(|()| None)
    }

    /// Waits until no other transaction has `key`, and keeps them from it while the guard lives.
    pub(super) fn await_key(
        &self,
        work: &Work,
        space: Oid,
        key: &Key,
        rivals: Rivals,
    ) -> Result<RankedGuard<'_, ()>> {
        let locks = &self.manager.locks;
        let owner = work.locks.owner;
        let wait = self.wait_policy();
        loop {
            let rival = match locks.rows.claim(space, key, owner, rivals)? {
                Ok(stripe) => return Ok(stripe),
                Err(rival) => rival,
            };
            let has_let_go = || rival.has_let_go();
            let is_exclusive = matches!(rivals, Rivals::Of(it) if it >= RowStrength::NoKeyUpdate);
            let queue = (is_exclusive && self.turn.get() != Turn::None).then(|| {
                self.turn.set(Turn::Queued);
                RowQueue(key[..].into())
            });
            let awaited = (rival.owner(), queue);
            locks.table.wait_for_writer(owner, &self.backend, awaited, has_let_go, wait)?;
        }
    }

    /// Whether a kept snapshot has a row under `key`, which another's `deletion` has since removed.
    fn still_sees(&self, key: &Key, deletion: CommitNo) -> Result<bool> {
        if !self.keeps_snapshot() || deletion == CommitNo::MAX {
            return Ok(false);
        }
        let then = self.manager.store.get(key, View::committed(self.read_snapshot().commit()))?;
        Ok(then.is_some_and(|then| then.is_row()))
    }

    /// What keeps this transaction from replacing the version `replaces` of `key`, or with `None`
    /// from inserting under it. Call it after the search for rivals, because a rival that has let go
    /// of the row has already published its write.
    pub(super) fn obstacle_to(
        &self,
        work: &Work,
        key: &Key,
        replaces: Option<CommitNo>,
    ) -> Result<Option<Obstacle>> {
        let writes = &work.staged.writes;
        let is_vacant = |vacancy| self.manager.store.is_vacant(vacancy, key);
        if replaces.is_none()
            && work.vacancy.as_ref().is_some_and(is_vacant)
            && !writes.read().holds(key)?
        {
            return Ok(None);
        }
        let own = (writes, work.next_stamp);
        Ok(match (replaces, self.manager.store.last_write(key, own)?) {
            // Its snapshot would have two rows under one key, and index entries for both.
            (None, Some((deletion, Op::Delete))) if self.still_sees(key, deletion)? => {
                return Err(concurrent_update());
            }
            (None, last) => last.filter(|(_, op)| *op != Op::Delete).map(|_| Obstacle::KeyTaken),
            (Some(seen), Some((CommitNo::MAX, _))) => {
                let ours_since = seen != CommitNo::MAX
                    || writes.read().written_since(key, self.statement_start.get())?;
                ours_since.then_some(Obstacle::Written)
            }
            (Some(seen), last) => {
                last.is_none_or(|(commit, _)| commit != seen).then_some(Obstacle::Changed)
            }
        })
    }
}

/// Whether two versions of a row differ in a column that a foreign key could refer to.
pub(super) fn changes_a_key(table: &Table, old: &[Value], new: &[Value]) -> bool {
    let unique = table.indexes.iter().filter(|index| index.unique && index.is_plain());
    let mut keys = unique.flat_map(|it| it.positions()).chain(table.key_columns().iter().copied());
    keys.any(|position| !old[position].is_identical(&new[position]))
}

pub(super) fn concurrent_update() -> Error {
    Error::new(
        SqlState::SERIALIZATION_FAILURE,
        "could not serialize access due to concurrent update",
    )
    .hint("Run the transaction again.")
}

pub(super) fn encode_row(table: &Table, values: &[Value], bytes: &mut Vec<u8>) -> Result<()> {
    assert_eq!(values.len(), table.columns.len(), "a row has a value for each column");
    if let Some((_, column)) = table
        .live_columns()
        .find(|(position, column)| column.not_null && values[*position].is_null())
    {
        let message = format!(
            "null value in column \"{}\" of relation \"{}\" violates not-null constraint",
            column.name, table.name
        );
        return Err(Error::new(SqlState::NOT_NULL_VIOLATION, message)
            .detail(describe_row(table, values))
            .column(&table.schema, &table.name, &column.name));
    }
    bytes.clear();
    bytes.shrink_to(CHUNK_BYTES);
    bytes.reserve(256);
    row::encode(values.iter(), bytes);
    if bytes.len() > MAX_ROW_BYTES {
        let message = format!("row is too big: size {}, maximum size {MAX_ROW_BYTES}", bytes.len());
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    Ok(())
}

pub(super) fn primary_key(table: &Table, values: &[Value]) -> Result<Vec<u8>> {
    let mut key = Vec::new();
    encode_primary_key(table, values, &mut key).map(|()| key)
}

fn encode_primary_key(table: &Table, values: &[Value], key: &mut Vec<u8>) -> Result<()> {
    key.clear();
    encode_key(table, table.key_columns().iter().map(|position| &values[*position]), key);
    if key.len() > MAX_KEY_BYTES {
        let message = format!(
            "primary key size {} exceeds maximum {MAX_KEY_BYTES} for table \"{}\"",
            key.len(),
            table.name
        );
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
            .hint("Use a hash of the value as the key."));
    }
    Ok(())
}

/// The key of a row in a table that has no primary key. The transaction's id and the write's stamp
/// are unique with no counter to keep. Each is written as its length and its significant bytes, so
/// that keys sort in order of insertion.
pub(super) fn append_hidden_key(numbers: [u64; 2], key: &mut Vec<u8>) {
    key.reserve(18);
    for number in numbers {
        let zeros = number.leading_zeros() as usize / 8;
        key.push(8 - zeros as u8);
        key.extend_from_slice(&number.to_be_bytes()[zeros..]);
    }
}

/// The old row with all but its replica identity null, or nothing if it has none.
fn identity(table: &Table, old: &[Value]) -> Vec<u8> {
    let mut bytes = Vec::new();
    if table.replica_identity == ReplicaIdentity::Full
        || (0..old.len()).any(|position| table.identifies(position))
    {
        let kept = old
            .iter()
            .enumerate()
            .map(|(position, value)| if table.identifies(position) { value } else { &Value::Null });
        row::encode(kept, &mut bytes);
    }
    bytes
}

/// The detail of an error about a whole row.
pub fn describe_row(table: &Table, values: &[Value]) -> String {
    format!(
        "Failing row contains ({}).",
        describe_values(table.live_columns().map(|(position, _)| &values[position]))
    )
}

fn duplicate_primary_key(table: &Table, values: &[Value], rewriting: bool) -> Error {
    let key = table.all_indexes().next().expect("only a primary key can be taken");
    duplicate_key(table, &key, key.positions().map(|position| &values[position]), rewriting)
}

/// The error for a second row with the values `indexed`.
pub(super) fn duplicate_key<'a>(
    table: &Table,
    index: &Index,
    indexed: impl Iterator<Item = &'a Value>,
    rewriting: bool,
) -> Error {
    let name = &index.name;
    let columns = index.columns.iter().map(|column| match &column.key {
        IndexKey::Position(at) => quote_identifier(&table.columns[*at].name).to_string(),
        IndexKey::Expression(computed) => computed.formula.text.clone(),
    });
    let key =
        format!("Key ({})=({})", columns.collect::<Vec<_>>().join(", "), describe_values(indexed));
    let (message, detail) = match rewriting {
        true => {
            (format!("could not create unique index \"{name}\""), format!("{key} is duplicated."))
        }
        false => (
            format!("duplicate key value violates unique constraint \"{name}\""),
            format!("{key} already exists."),
        ),
    };
    Error::new(SqlState::UNIQUE_VIOLATION, message).detail(detail).constraint(
        &table.schema,
        &table.name,
        name,
    )
}

/// Values for an error's detail, each cut short.
pub fn describe_values<'a>(values: impl Iterator<Item = &'a Value>) -> String {
    const SHOWN_BYTES: usize = 64;
    let shown = values.map(|value| {
        if value.is_null() {
            return "null".to_owned();
        }
        let mut text = Vec::new();
        value.write_text(&Style::default(), &mut text);
        let text = String::from_utf8_lossy(&text);
        let cut = text.floor_char_boundary(SHOWN_BYTES);
        format!("{}{}", &text[..cut], if cut < text.len() { "..." } else { "" })
    });
    shown.collect::<Vec<_>>().join(", ")
}
