//! Decides which events are new to the program, and where a new connection must start. It does no I/O.
//!
//! The position that may be acknowledged is always that of a token which the program has been given.
//! If the slot passed the program's last token, the server would take a resume from it for a gap.

use std::collections::HashMap;

use wakeline_changes::{Change, Message, RowChange};
use wakeline_proto::event::Event as Kind;
use wakeline_proto::{self as proto, Begin, Heartbeat, ResumeToken};
use wakeline_types::{Error, Lsn, Result, SqlState};

use crate::convert::{self, DescribedTable, violation};
use crate::{Batch, Event, Options, Token};

/// How much log without changes the slot may hold, before a heartbeat is delivered to free it.
const HEARTBEAT_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Tracker {
    end: Option<Lsn>,
    has_ended: bool,
    /// Where a new connection starts. Every transaction up to it has been delivered.
    token: Option<Token>,
    /// A snapshot has been asked for or begun, and has not ended.
    in_snapshot: bool,
    /// The program wants a token at once, and has not had one.
    owes_token: bool,
    /// The position of the last token that was delivered outside a snapshot.
    position: Lsn,
    open: Option<OpenTransaction>,
    tables: HashMap<u32, DescribedTable>,
}

/// A transaction whose begin has been delivered, and whose commit has not.
struct OpenTransaction {
    begin: Begin,
    changes_delivered: u64,
    /// This falls behind `changes_delivered` when a new connection sends the transaction again.
    changes_received: u64,
}

impl Tracker {
    pub fn new(options: &Options) -> Tracker {
        Tracker {
            end: options.end,
            token: options.resume.clone(),
            in_snapshot: options.resume.as_ref().map_or(options.snapshot, Token::is_in_snapshot),
            owes_token: options.first_heartbeat,
            ..Tracker::default()
        }
    }

    /// Whether this connection has reached the end position.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Prepares for a new connection, and returns where its stream must start.
    pub fn restart(&mut self) -> Option<Token> {
        self.has_ended = false;
        self.tables.clear();
        if let Some(open) = &mut self.open {
            open.changes_received = 0;
        }
        self.token.clone()
    }

    /// Adds what is new in one response to `batch`. After an error, it has all that came before.
    pub fn read(&mut self, events: Vec<proto::Event>, batch: &mut Batch) -> Result<()> {
        batch.events.reserve(events.len());
        for proto::Event { position, event } in events {
            // Passing over it, and acknowledging, would lose a change without a word.
            let event = event.ok_or_else(|| violation("an event of an unknown kind"))?;
            let new = self.accept(Lsn(position), event, &mut batch.warnings)?;
            batch.events.extend(new);
            if self.has_ended {
                break;
            }
        }
        batch.position = self.position;
        Ok(())
    }

    /// Returns `None` for what the program already has, or does not need.
    fn accept(
        &mut self,
        at: Lsn,
        event: Kind,
        warnings: &mut Vec<String>,
    ) -> Result<Option<Event>> {
        let change = match event {
            Kind::Begin(begin) => return self.begin(begin),
            Kind::Commit(commit) => {
                let open = self.open.take().ok_or_else(|| violation("a stray commit"))?;
                let transaction = convert::transaction(&open.begin);
                return self.advance(commit.resume, |_| Change::Commit(transaction));
            }
            Kind::Heartbeat(heartbeat) => return self.heartbeat(at, heartbeat),
            Kind::SnapshotBegin(sent) => {
                return self.advance(sent.resume, |lsn| Change::SnapshotBegin { lsn });
            }
            Kind::SnapshotProgress(sent) => {
                return self.advance(sent.resume, |lsn| Change::SnapshotProgress { lsn });
            }
            Kind::SnapshotEnd(sent) => {
                return self.advance(sent.resume, |lsn| Change::SnapshotEnd { lsn });
            }
            Kind::Message(proto::LogicalMessage { prefix, content, resume }) => {
                return self.standalone(Change::Message(Message { prefix, content }), resume);
            }
            Kind::Sequence(proto::SequenceAdvance { schema, name, value, resume }) => {
                return self.standalone(Change::Sequence { schema, sequence: name, value }, resume);
            }
            Kind::Warning(warning) => {
                warnings.push(warning);
                return Ok(None);
            }
            Kind::Table(table) => {
                self.tables.insert(table.id, DescribedTable::new(table));
                return Ok(None);
            }
            Kind::Insert(sent) => Change::Insert(self.row_change(sent)?),
            Kind::Update(sent) => Change::Update(self.row_change(sent)?),
            Kind::Delete(sent) => Change::Delete(self.row_change(sent)?),
            Kind::Read(sent) => Change::Read(self.row_change(sent)?),
            Kind::Truncate(sent) => {
                let name = |id: &u32| Ok(self.table(*id)?.table.name.clone());
                let tables = sent.table_ids.iter().map(name).collect::<Result<_>>()?;
                Change::Truncate { tables, restart_identity: sent.restart_identity }
            }
            Kind::SchemaChange(sent) => convert::schema_change(sent)?,
        };
        self.unless_repeated(change)
    }

    fn begin(&mut self, begin: Begin) -> Result<Option<Event>> {
        if self.is_past_end(Lsn(begin.commit_position)) {
            self.has_ended = true;
            return Ok(None);
        }
        if self.open.as_ref().is_some_and(|open| open.begin == begin) {
            return Ok(None);
        }
        self.check_not_skipped(Lsn::MAX)?;
        let change = convert::begin(begin.clone());
        self.open = Some(OpenTransaction { begin, changes_delivered: 0, changes_received: 0 });
        Ok(Some(Event { change, resume: None }))
    }

    /// Delivers a change within a transaction or a snapshot, unless an earlier connection did.
    fn unless_repeated(&mut self, change: Change) -> Result<Option<Event>> {
        // In a snapshot every response ends with a token, so nothing comes twice.
        if !self.in_snapshot {
            let open = self.open.as_mut().ok_or_else(|| violation("a stray change"))?;
            open.changes_received += 1;
            if open.changes_received <= open.changes_delivered {
                return Ok(None);
            }
            open.changes_delivered += 1;
        }
        Ok(Some(Event { change, resume: None }))
    }

    /// Delivers an event that has a token. `change` is given the token's position.
    fn advance(
        &mut self,
        resume: Option<ResumeToken>,
        change: impl FnOnce(Lsn) -> Change,
    ) -> Result<Option<Event>> {
        let token = token_of(resume)?;
        self.in_snapshot = token.is_in_snapshot();
        self.owes_token = false;
        if !self.in_snapshot {
            self.position = token.position();
            self.has_ended = self.reaches_end(self.position);
        }
        self.token = Some(token.clone());
        Ok(Some(Event { change: change(token.position()), resume: Some(token) }))
    }

    /// Delivers a message or a sequence, which has a token if it is outside any transaction.
    fn standalone(&mut self, change: Change, resume: Option<ResumeToken>) -> Result<Option<Event>> {
        let Some(token) = &resume else { return self.unless_repeated(change) };
        if self.is_past_end(Lsn(token.position)) {
            self.has_ended = true;
            return Ok(None);
        }
        self.check_not_skipped(Lsn::MAX)?;
        self.advance(resume, |_| change)
    }

    /// Most heartbeats are dropped. One that asks for a reply is delivered, because the server may
    /// be waiting for its position before it shuts down.
    fn heartbeat(&mut self, position: Lsn, heartbeat: Heartbeat) -> Result<Option<Event>> {
        match (self.in_snapshot, &heartbeat.resume) {
            (true, None) => return Ok(None),
            (true, Some(_)) => return Err(violation("changes in place of a snapshot")),
            (false, _) => self.check_not_skipped(position)?,
        }
        let token = token_of(heartbeat.resume)?;
        let last = self.token.get_or_insert_with(|| token.clone()).position();
        let is_due = if heartbeat.reply_requested || self.owes_token {
            position > self.position && position >= last
        } else {
            position >= last + HEARTBEAT_BYTES
        };
        let mut event = None;
        if is_due && self.open.is_none() {
            event = self.advance(Some(token.0), |lsn| Change::Heartbeat { lsn })?;
        }
        self.has_ended = self.reaches_end(position);
        Ok(event)
    }

    /// Fails if the stream has reached `position` without the rest of the open transaction.
    fn check_not_skipped(&self, position: Lsn) -> Result<()> {
        match self.open.as_ref().map(|open| Lsn(open.begin.commit_position)) {
            Some(commit) if commit <= position => {
                let message = format!("the rest of the transaction at {commit} was not sent again");
                Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .detail("A failover has taken it back, or something else has read this slot.")
                    .hint(
                        "Discard the lines from its \"begin\" on, and start again with --resume.",
                    ))
            }
            _ => Ok(()),
        }
    }

    fn is_past_end(&self, position: Lsn) -> bool {
        self.end.is_some_and(|end| position > end)
    }

    fn reaches_end(&self, position: Lsn) -> bool {
        self.end.is_some_and(|end| position >= end)
    }

    fn row_change(&self, sent: proto::RowChange) -> Result<RowChange> {
        self.table(sent.table_id)?.row_change(sent)
    }

    fn table(&self, id: u32) -> Result<&DescribedTable> {
        let found = self.tables.get(&id);
        found.ok_or_else(|| violation("a change to a table that it had not described"))
    }
}

fn token_of(resume: Option<ResumeToken>) -> Result<Token> {
    resume.map(Token).ok_or_else(|| violation("a position without a resume token"))
}

#[cfg(test)]
mod tests;
