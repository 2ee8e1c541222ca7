//! The demo's application, which goes on writing through the failover, and the audit of its work.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::children::POLL_INTERVAL;
use crate::connect::connect;

pub const SCHEMA: &str = "CREATE TABLE ticks (id bigint PRIMARY KEY)";

/// Commits rising ids, one at a time, on whichever server is the primary.
pub struct Load {
    stopping: Arc<AtomicBool>,
    writer: JoinHandle<Result<Vec<u64>>>,
}

impl Load {
    pub fn start(hosts: ConnInfo) -> Load {
        let stopping = Arc::<AtomicBool>::default();
        let flag = stopping.clone();
        Load { stopping, writer: thread::spawn(move || write(&hosts, &flag)) }
    }

    /// Returns the ids whose commits were acknowledged.
    pub fn stop(self) -> Result<Vec<u64>> {
        self.stopping.store(true, Ordering::SeqCst);
        self.writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn write(hosts: &ConnInfo, stopping: &AtomicBool) -> Result<Vec<u64>> {
    let mut acknowledged = Vec::new();
    let mut id = 0;
    while !stopping.load(Ordering::SeqCst) {
        let session = connect(hosts).and_then(|mut client| {
            while !stopping.load(Ordering::SeqCst) {
                // An unanswered commit may have happened, so its id is not used again.
                id += 1;
                client.query(&format!("INSERT INTO ticks VALUES ({id})"))?;
                acknowledged.push(id);
            }
            Ok(())
        });
        match session {
            Err(error) if error.code.is_connection_error() => thread::sleep(POLL_INTERVAL),
            outcome => outcome?,
        }
    }
    Ok(acknowledged)
}

/// Returns the id that a line of the stream inserts, or `None` for any other line.
pub fn streamed_id(line: &str) -> Option<u64> {
    line.parse::<serde_json::Value>().ok()?["new"]["id"].as_u64()
}

/// Compares the stream with the writer's record and the table's sorted ids.
pub fn audit(acknowledged: &[u64], streamed: &[u64], stored: &[u64]) -> Result<String> {
    let distinct = BTreeSet::from_iter(streamed);
    let lost = acknowledged.iter().filter(|id| !distinct.contains(id)).count();
    let findings = format!(
        "{} commits acknowledged, {} in the table, {} in the stream: {lost} lost, {} repeated.",
        acknowledged.len(),
        stored.len(),
        streamed.len(),
        streamed.len() - distinct.len()
    );
    if lost > 0 || streamed != stored {
        let message = "the stream differs from what was committed";
        return Err(Error::new(SqlState::INTERNAL_ERROR, message).detail(findings));
    }
    Ok(findings)
}
