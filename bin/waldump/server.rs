//! Reads a server's log as `pg_receivewal` would, with no slot. It reports no position, so no commit
//! ever waits for it.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use wakeline_client::peer::Peer;
use wakeline_pgclient::{Connection, StreamMessage};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Lsn, Oid, Result, SqlState, SystemId};
use wakeline_wal::Scanner;

use super::Dump;
use super::log_stream::LogStream;
use super::names::Names;
use crate::connect::{connect, connect_patiently};
use crate::failure::{Failure, Outcome, note};
use crate::runtime::new_runtime;
use crate::signals;
use crate::target::in_any_database;

/// How long `--follow` looks for a server, once it has lost its own.
const FOLLOW_RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);
/// How long it looks without `--follow`.
const RECONNECT_TIMEOUT: Duration = Duration::from_millis(100);
/// How long after a signal the process ends regardless, as it must if nobody reads its output.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// Lists the relations that have storage. A primary key's index has none of its own.
const RELATIONS: &str = "\
    SELECT c.oid, pg_relation_filenode(c.oid), n.nspname, c.relname,
        CASE WHEN c.relkind = 'r' THEN c.relname ELSE t.relname END
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
        LEFT JOIN pg_index i ON i.indexrelid = c.oid LEFT JOIN pg_class t ON t.oid = i.indrelid
    WHERE c.relkind <> 'v' AND i.indisprimary IS NOT TRUE";

pub fn read(mut physical: ConnInfo, follow: bool, dump: &mut Dump) -> Outcome {
    physical.set("replication", "true")?;
    let mut client = connect(&physical)?;
    let mut server = client.server().clone();
    server.set("replication", "")?;
    let identity = new_runtime()?.block_on(Peer::connect(server.clone()))?.identity;
    let oldest = Lsn(identity.oldest);
    let flushed = Lsn(identity.flushed);
    let start = dump.start_within(oldest, flushed, if follow { flushed } else { oldest })?;
    // The names are loaded after the end is fixed. A table made later is then defined in the log.
    if let Err(error) = load_names(server, &mut dump.names) {
        note(format_args!("Some names will be missing: {}.", error.message));
    }
    if follow {
        note(format_args!("Following the log from {start}."));
        if let Some(table) = dump.unknown_table() {
            note(format_args!("There is no table {table} yet."));
        }
    }

    let stopping = Arc::new(AtomicBool::new(false));
    let flag = stopping.clone();
    signals::on_stop(&[], move || {
        flag.store(true, Ordering::SeqCst);
        std::thread::sleep(STOP_TIMEOUT);
        std::process::exit(Failure::Interrupted.status().into());
    })?;
    let system = SystemId(identity.lineage.unwrap_or_default().system_id);
    let end = if follow { Lsn::MAX } else { flushed };
    let mut reading = Reading { scanner: Scanner::new(system, start), start, end, stopping };
    loop {
        let before = reading.scanner.position();
        match reading.stream(&mut client, dump) {
            Ok(ControlFlow::Break(())) => return Ok(()),
            // A promotion ends the stream, and the next one goes on with the new timeline.
            Ok(ControlFlow::Continue(())) => {}
            // The server also hangs up when a pager blocks this command for too long.
            Err(Failure::Error(error))
                if error.code.is_connection_error()
                    && (follow || reading.scanner.position() > before) => {}
            Err(failure) => return Err(failure),
        }
        let limit = if follow { FOLLOW_RECONNECT_TIMEOUT } else { RECONNECT_TIMEOUT };
        client = connect_patiently(&physical, limit)?;
        require_cluster(&mut client, system)?;
    }
}

struct Reading {
    scanner: Scanner,
    start: Lsn,
    /// The end of the log when the command began, or `Lsn::MAX` with `--follow`.
    end: Lsn,
    stopping: Arc<AtomicBool>,
}

impl Reading {
    /// Breaks when the work is done, and continues when the server has ended the stream.
    fn stream(&mut self, client: &mut Connection, dump: &mut Dump) -> Outcome<ControlFlow<()>> {
        self.scanner.rewind();
        let mut stream = LogStream::start(client, self.scanner.position())?;
        while self.scanner.received() < self.end && self.scanner.position() < dump.end {
            if self.stopping.load(Ordering::SeqCst) {
                let follows = self.end == Lsn::MAX;
                return if follows {
                    Ok(ControlFlow::Break(()))
                } else {
                    Err(Failure::Interrupted)
                };
            }
            match stream.next()? {
                StreamMessage::Data { bytes, .. } => self.scanner.push(bytes),
                StreamMessage::Keepalive { .. } | StreamMessage::Other => continue,
                StreamMessage::End => return Ok(ControlFlow::Continue(())),
            }
            while let Some((header, record, body)) = self.scanner.next_record()? {
                if header.start >= self.end || dump.take(&header, &record, body)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            dump.flush()?;
            let done_bytes = self.scanner.position().bytes_since(self.start);
            dump.progress.show("log", done_bytes, self.end.min(dump.end).bytes_since(self.start));
        }
        Ok(ControlFlow::Break(()))
    }
}

fn require_cluster(client: &mut Connection, system: SystemId) -> Result<()> {
    if client.value("IDENTIFY_SYSTEM")? == system.to_string() {
        return Ok(());
    }
    let message =
        format!("{} is of another cluster", wakeline_auth::hosts::address(client.server()));
    Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
}

/// Reads the catalog of every database, since the log covers them all. If a database refuses this
/// user, only the names in that database are missing.
fn load_names(server: ConnInfo, names: &mut Names) -> Result<()> {
    let id = |text: &str| text.parse().map(Oid).unwrap_or_default();
    let mut server = in_any_database(server)?;
    let mut outcome = Ok(());
    for database in connect(&server)?.query("SELECT oid, datname FROM pg_database")? {
        let [Some(oid), Some(name)] = &database.0[..] else { continue };
        names.add(id(oid), name);
        server.set("dbname", name)?;
        let relations = connect(&server).and_then(|mut client| client.query(RELATIONS));
        for relation in relations.iter().flatten() {
            if let [Some(oid), Some(space), Some(schema), Some(name), table] = &relation.0[..] {
                names.add_relation([id(oid), id(space)], schema, name, table.as_deref());
            }
        }
        outcome = outcome.and(relations.map(drop));
    }
    outcome
}
