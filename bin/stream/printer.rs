//! Decides which events are printed and which position has been earned, across reconnections.

use std::collections::HashMap;
use std::io::Write;

use wakeline_proto::event::Event as Kind;
use wakeline_proto::{Begin, Event, Row, RowChange, Table};
use wakeline_types::{Error, Lsn, SqlState};

use super::json;
use crate::failure::{Failure, Outcome};

pub struct Printer<W> {
    output: W,
    end: Option<Lsn>,
    /// Every transaction that ends at or before this has been printed.
    complete: Lsn,
    open: Option<OpenTransaction>,
    tables: HashMap<u32, Table>,
}

/// One whose `begin` line has been printed, and whose `commit` line has not.
struct OpenTransaction {
    begin: Begin,
    changes_printed: u64,
    /// Behind `changes_printed` after a reconnection, when the server starts it again.
    changes_received: u64,
}

#[derive(Debug, PartialEq)]
pub struct Progress {
    /// May be acknowledged: all before it has been flushed.
    pub written: Lsn,
    pub reply_requested: bool,
    /// The end position has been reached.
    pub finished: bool,
}

impl<W: Write> Printer<W> {
    pub fn new(output: W, end: Option<Lsn>) -> Self {
        Printer { output, end, complete: Lsn::ZERO, open: None, tables: HashMap::new() }
    }

    /// Prepares for a new connection, and returns where its stream must start.
    pub fn resume(&mut self) -> Lsn {
        self.tables.clear();
        if let Some(open) = &mut self.open {
            open.changes_received = 0;
        }
        self.complete
    }

    /// Prints and flushes one response.
    pub fn print(&mut self, events: Vec<Event>) -> Outcome<Progress> {
        let (mut reply_requested, mut finished) = (false, false);
        for Event { position, event } in events {
            let position = Lsn(position);
            match event {
                Some(Kind::Begin(begin)) if self.is_past_end(&begin) => finished = true,
                Some(Kind::Begin(begin)) => self.begin(begin)?,
                Some(Kind::Commit(_)) => {
                    let open = self.open.take().ok_or_else(|| violation("a stray commit"))?;
                    json::boundary(&mut self.output, "commit", &open.begin)
                        .map_err(Failure::output)?;
                    finished = self.advance(position);
                }
                Some(Kind::Warning(warning)) => {
                    crate::failure::note(format_args!("WARNING: {warning}"))
                }
                Some(Kind::Heartbeat(heartbeat)) => {
                    reply_requested |= heartbeat.reply_requested;
                    self.check_not_skipped(position)?;
                    finished = self.advance(position);
                }
                Some(Kind::Table(table)) => drop(self.tables.insert(table.id, table)),
                Some(Kind::Insert(change)) => self.change("insert", &change)?,
                Some(Kind::Update(change)) => self.change("update", &change)?,
                Some(Kind::Delete(change)) => self.change("delete", &change)?,
                Some(Kind::Truncate(truncate)) if self.count_change()? => {
                    let tables = truncate.table_ids.iter().map(|id| find(&self.tables, *id));
                    let tables = tables.collect::<Outcome<Vec<_>>>()?;
                    json::truncate(&mut self.output, &tables, truncate.restart_identity)
                        .map_err(Failure::output)?;
                }
                Some(Kind::Truncate(_)) => {}
                // Passing over it, and acknowledging, would lose a change without a word.
                None => return Err(violation("an event of an unknown kind")),
            }
            if finished {
                break;
            }
        }
        self.output.flush().map_err(Failure::output)?;
        Ok(Progress { written: self.complete, reply_requested, finished })
    }

    fn is_past_end(&self, begin: &Begin) -> bool {
        self.end.is_some_and(|end| Lsn(begin.commit_position) > end)
    }

    /// Returns whether that reaches the end position.
    fn advance(&mut self, position: Lsn) -> bool {
        self.complete = self.complete.max(position);
        self.end.is_some_and(|end| self.complete >= end)
    }

    fn begin(&mut self, begin: Begin) -> Outcome {
        if self.open.as_ref().is_some_and(|open| open.begin == begin) {
            return Ok(());
        }
        self.check_not_skipped(Lsn::MAX)?;
        json::boundary(&mut self.output, "begin", &begin).map_err(Failure::output)?;
        self.open = Some(OpenTransaction { begin, changes_printed: 0, changes_received: 0 });
        Ok(())
    }

    /// Fails if the stream has reached `position` without the rest of the open transaction.
    fn check_not_skipped(&self, position: Lsn) -> Outcome {
        match self.open.as_ref().map(|open| Lsn(open.begin.commit_position)) {
            Some(commit) if commit <= position => {
                let message = format!("the rest of the transaction at {commit} was not sent again");
                Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                    .hint("Check that nothing else reads or advances this slot.")
                    .into())
            }
            _ => Ok(()),
        }
    }

    /// Returns false for a change that an earlier connection delivered.
    fn count_change(&mut self) -> Outcome<bool> {
        let open = self.open.as_mut().ok_or_else(|| violation("a stray change"))?;
        open.changes_received += 1;
        let is_new = open.changes_received > open.changes_printed;
        open.changes_printed += u64::from(is_new);
        Ok(is_new)
    }

    fn change(&mut self, op: &str, change: &RowChange) -> Outcome {
        if !self.count_change()? {
            return Ok(());
        }
        let table = find(&self.tables, change.table_id)?;
        let fits = |row: &Row| row.values.len() == table.columns.len();
        if !change.old.iter().chain(&change.new).all(fits) {
            return Err(violation("a row that does not fit its table"));
        }
        json::change(&mut self.output, op, table, change).map_err(Failure::output)
    }
}

fn find(tables: &HashMap<u32, Table>, id: u32) -> Outcome<&Table> {
    tables.get(&id).ok_or_else(|| violation("a change to a table that it had not described"))
}

fn violation(what: &str) -> Failure {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("the server sent {what}"))
        .hint("Use the same release of Wakeline as the server.")
        .into()
}

#[cfg(test)]
mod tests {
    use wakeline_proto::{Commit, Heartbeat};

    use super::*;

    fn at(position: u64, kind: Kind) -> Event {
        Event { position, event: Some(kind) }
    }

    /// A begin, a table, two inserts and a commit.
    fn transaction(commit_position: u64) -> Vec<Event> {
        let insert = || at(0, Kind::Insert(RowChange::default()));
        vec![
            at(0, Kind::Begin(Begin { commit_position, ..Begin::default() })),
            at(0, Kind::Table(Table::default())),
            insert(),
            insert(),
            at(commit_position, Kind::Commit(Commit::default())),
        ]
    }

    fn heartbeat(position: u64) -> Vec<Event> {
        vec![at(position, Kind::Heartbeat(Heartbeat::default()))]
    }

    #[test]
    fn a_break_at_any_event_changes_nothing_in_the_output() {
        let mut unbroken = Printer::new(Vec::new(), None);
        unbroken.print(transaction(20)).unwrap();
        for received in 0..5 {
            let mut printer = Printer::new(Vec::new(), None);
            printer.print(heartbeat(10)).unwrap();
            let progress = printer.print(transaction(20)[..received].to_vec()).unwrap();
            assert_eq!([progress.written, printer.resume()], [Lsn(10); 2]);
            assert_eq!(printer.print(transaction(20)).unwrap().written, Lsn(20));
            assert_eq!(printer.output, unbroken.output);
        }
    }

    #[test]
    fn a_transaction_that_is_not_sent_again_is_an_error() {
        for instead in [transaction(30), heartbeat(20)] {
            let mut printer = Printer::new(Vec::new(), None);
            printer.print(transaction(20)[..3].to_vec()).unwrap();
            printer.resume();
            assert!(printer.print(instead).is_err());
        }
    }

    #[test]
    fn nothing_past_the_end_is_printed_or_acknowledged() {
        let mut printer = Printer::new(Vec::new(), Some(Lsn(25)));
        let progress = printer.print([transaction(20), transaction(30), heartbeat(40)].concat());
        let expected = Progress { written: Lsn(20), reply_requested: false, finished: true };
        assert_eq!(progress.unwrap(), expected);
        assert_eq!(printer.output.iter().filter(|byte| **byte == b'\n').count(), 4);
    }
}
