//! A relay's part of the report, and its concerns.

use wakeline_subscriber::{Findings, MirrorStatus, Subscriber};
use wakeline_types::Oid;

use crate::concerns::{LAGGING_SECONDS, concern};
use crate::report::{Concern, Lag, Level, Relay, RelayedTable};
use crate::words::size;

pub(crate) fn report(subscriber: &Subscriber, subscription: Oid) -> Relay {
    let (Findings { lag, conflicts }, tables) = subscriber.relay_status(subscription);
    let table = |MirrorStatus { schema, name, state, reason, failure }| RelayedTable {
        schema,
        name,
        state: str::to_owned(state),
        reason: failure.map(|error: wakeline_types::Error| error.message.clone()).or(reason),
    };
    Relay {
        lag: lag.map(|lag| Lag { bytes: lag.bytes, seconds: Some(lag.time.as_secs_f64()) }),
        held_bytes: lag.and_then(|lag| lag.held_bytes),
        tables: tables.into_iter().map(table).collect(),
        conflicts,
    }
}

pub(crate) fn concerns(relay: &Relay) -> Vec<Concern> {
    let advice = "Change the publications on the source, or relay them separately.";
    let conflicts =
        relay.conflicts.iter().map(|it| concern(Level::Warning, &[], it.clone(), advice));
    let lagging = relay.lag.filter(|lag| lag.exceeds(LAGGING_SECONDS)).map(|lag| {
        let held = size(relay.held_bytes.unwrap_or(lag.bytes));
        let problem =
            format!("The relay is behind its source by {lag}, and keeps {held} of its log.");
        concern(
            Level::Warning,
            &[],
            problem,
            "Look for a large transaction there, or a slow disk here.",
        )
    });
    conflicts.chain(lagging).collect()
}
