//! How a new slot or snapshot on a relay waits until the copies have been compared with the source.

use std::time::{Duration, Instant};

use wakeline_catalog::{CopyState, Object};
use wakeline_types::{Error, Oid, Result, SqlState, world};

use crate::connection::Connection;
use crate::txn::AWAITING_COPY;

/// How long a new slot waits for a comparison, and a snapshot on a standby for the copies.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long a snapshot waits for a comparison, without which it could give rows that are out of date.
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(60);

/// How often a snapshot goes on to wait for the copies that went stale while it waited for others.
const ROUNDS_MAX: u32 = 4;

/// The wait of a new snapshot for a relay's copies.
#[derive(Default)]
pub struct AwaitedCopies {
    /// The relay's subscription, until the wait is over.
    relay: Option<Oid>,
    /// The copies that have not been current since this round began.
    tables: Vec<Oid>,
    rounds: u32,
    /// A standby does not know whether a copy is failing, so its wait has an end.
    deadline: Option<Instant>,
}

impl Connection {
    /// On a relay's primary, waits until the mirrors reflect what the source's catalog says now. While
    /// the source is down, the last comparison stands.
    pub fn compare_with_source(&self) -> Result<()> {
        self.await_comparison(PATIENCE).map(drop)
    }

    /// Returns `false` if `patience` ran out.
    fn await_comparison(&self, patience: Duration) -> Result<bool> {
        let (engine, backend) = (self.engine(), self.backend());
        let relay = self.database().and_then(|id| engine.current_catalog().relay_in(id));
        if !relay.is_some_and(|relay| relay.enabled) || engine.in_recovery() {
            return Ok(true);
        }
        let comparisons = engine.comparisons();
        let _subscription = comparisons.changed.subscribe(backend.latch());
        let ticket = comparisons.ask();
        let deadline = world::now() + patience;
        let is_over = || comparisons.last_answered() >= ticket || comparisons.is_source_down();
        while !is_over() && world::now() < deadline {
            backend.sleep(AWAITING_COPY, Some(deadline))?;
        }
        Ok(is_over())
    }

    /// Compares a relay with its source, and returns the copies that a snapshot should wait for.
    pub fn prepare_copies(&self) -> Result<AwaitedCopies> {
        if !self.await_comparison(SNAPSHOT_PATIENCE)? {
            let message = "the relay's copies have not been compared with the source";
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .detail("The relay is far behind, or cannot read the source's catalog.")
                .hint("See \"wakeline status\", and try again."));
        }
        let (engine, catalog) = (self.engine(), self.engine().current_catalog());
        let relay = self.database().and_then(|id| catalog.relay_in(id)).filter(|it| it.enabled);
        let deadline = engine.in_recovery().then(|| world::now() + PATIENCE);
        Ok(AwaitedCopies { relay: relay.map(|it| it.id), deadline, ..AwaitedCopies::default() })
    }

    /// Whether every copy is current, or more waiting would not help.
    pub fn are_copies_ready(&self, awaited: &mut AwaitedCopies) -> bool {
        let Some(relay) = awaited.relay else { return true };
        let (engine, catalog) = (self.engine(), self.engine().current_catalog());
        let comparisons = engine.comparisons();
        let is_coming = |id: &Oid| {
            let table = catalog.object(*id).and_then(Object::into_table);
            let is_behind = table.is_some_and(|it| {
                it.mirror.as_ref().is_some_and(|it| it.state != CopyState::Current)
            });
            is_behind && !comparisons.is_failing(*id)
        };
        awaited.tables.retain(is_coming);
        if awaited.tables.is_empty() && awaited.rounds < ROUNDS_MAX {
            awaited.rounds += 1;
            awaited.tables =
                catalog.mirrors(relay).iter().map(|it| it.id).filter(is_coming).collect();
        }
        let is_in_vain = awaited
            .deadline
            .map_or(comparisons.is_source_down(), |deadline| world::now() >= deadline);
        awaited.relay.take_if(|_| awaited.tables.is_empty() || is_in_vain).is_some()
    }

    pub(crate) fn await_copies(&self) -> Result<()> {
        let (engine, backend) = (self.engine(), self.backend());
        let mut awaited = self.prepare_copies()?;
        let notifiers = [&engine.comparisons().changed, &engine.positions().notifiers().visible];
        let _subscriptions = notifiers.map(|each| each.subscribe(backend.latch()));
        while !self.are_copies_ready(&mut awaited) {
            backend.sleep(AWAITING_COPY, awaited.deadline)?;
        }
        Ok(())
    }
}
