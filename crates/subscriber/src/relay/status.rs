//! What a relay reports of its source and its tables.

use std::time::{Duration, Instant};

use wakeline_types::{Error, Lsn, Oid};

use super::shape::mirror;
use crate::Subscriber;
use crate::shared_state::Task;

/// How far the relay was behind at its last survey.
#[derive(Clone, Copy, Debug)]
pub struct SourceLag {
    pub bytes: u64,
    pub time: Duration,
    /// The log that the relay's slot keeps on the source.
    pub held_bytes: Option<u64>,
    /// A position of the source and when it was seen, by which `time` grows between surveys.
    pub(super) oldest_unreached: Option<(Lsn, Instant)>,
}

/// What the watcher has found.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// `None` while the relay is not streaming.
    pub lag: Option<SourceLag>,
    /// What keeps one slot from serving the publications exactly.
    pub conflicts: Vec<String>,
}

pub struct MirrorStatus {
    pub schema: String,
    pub name: String,
    /// `current`, `unconfirmed`, `stale`, `copying` or `failing`.
    pub state: &'static str,
    /// Why it cannot be read.
    pub reason: Option<String>,
    pub failure: Option<Error>,
}

impl Subscriber {
    pub fn relay_status(&self, subscription: Oid) -> (Findings, Vec<MirrorStatus>) {
        let mirrors = self.engine.current_catalog().mirrors(subscription);
        let shared = self.shared_state(subscription);
        let copying: Vec<_> = shared.workers().iter().filter_map(|worker| worker.table).collect();
        let applied = shared.applied();
        let state = shared.lock();
        let mut findings = state.relay.clone();
        if let Some(lag) = &mut findings.lag
            && let Some((_, seen)) =
                lag.oldest_unreached.filter(|(position, _)| *position > applied)
        {
            lag.time = lag.time.max(seen.elapsed());
        }
        let tables = mirrors.iter().map(|table| {
            let copy = &mirror(table).state;
            let failure = state.failures.get(&Task::Sync(table.id)).map(|it| it.error.clone());
            MirrorStatus {
                schema: table.schema.clone(),
                name: table.name.clone(),
                state: match &failure {
                    Some(_) => "failing",
                    None if copy.is_stale() && copying.contains(&table.id) => "copying",
                    None => copy.name(),
                },
                reason: copy.reason().map(str::to_owned),
                failure,
            }
        });
        (findings, tables.collect())
    }
}
