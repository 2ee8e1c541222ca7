//! Moving a logical slot back into history.

use std::time::Duration;

use wakeline_feedback::SyncWait;
use wakeline_slots::Rewind;
use wakeline_types::{Error, Lsn, Result, SqlState, WaitEvent, world};

use crate::connection::Connection;
use crate::role::wrong_state;
use crate::slot_proxy::SlotAction;

/// How long a reader on a standby waits for a rewind that it has heard of from the primary.
const REPLAY_TIME: Duration = Duration::from_secs(5);

impl Connection {
    /// `wakeline_rewind_slot`: makes an idle slot send every transaction that commits after `position`.
    /// When this returns, no crash undoes that, and for a failover slot no failover does that would keep
    /// a commit.
    pub fn rewind_slot(&self, name: &str, position: Lsn) -> Result<()> {
        let engine = self.engine();
        let history = engine.history();
        let found = self.find_slot(name)?;
        if found.is_failover() && engine.in_recovery() {
            // A primary of the first release, which keeps no history, would take the command for a drop.
            history.entry_for(position, found.database())?;
            if self.command_upstream(name, SlotAction::Rewind { position }.into())? {
                return Ok(());
            }
        }
        let mut slot = engine.slots().acquire(name, self.backend())?;
        let state = slot.state()?;
        let Some(confirmed) = state.logical.as_ref().map(|logical| logical.confirmed_flush) else {
            let message = format!("cannot rewind physical replication slot \"{name}\"");
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
                .hint("A physical slot goes wherever its standby asks for log."));
        };
        if position > confirmed {
            let message = format!(
                "cannot rewind replication slot \"{name}\" to {position}, as it is only at {confirmed}"
            );
            return Err(wrong_state(message).hint(
                "It has yet to send what lies there. pg_replication_slot_advance() skips forward.",
            ));
        }

        let entry = history.entry_for(position, state.database())?;
        let pin = history.pin(entry.last_commit);
        while engine.in_recovery() && !self.reserve_upstream(entry.last_commit)? {}
        // The entry may have been let go before the pin took effect.
        history.entry_for(entry.position, state.database())?;
        let still_primary = self.stay_primary_for(&state)?;
        slot.rewind(Rewind {
            position,
            restart_lsn: entry.restart,
            catalog_xmin: entry.last_commit,
            reached: engine.wal().segments().history().timeline_at(confirmed.back(1)),
        })?;
        drop(still_primary);
        drop(pin);
        // The slot stays in use until then, or its reader could skip ahead again after a failover.
        if state.is_failover() { self.await_standbys() } else { Ok(()) }
    }

    /// Waits as a commit does, until the majority and the synchronous standbys have the log so far.
    fn await_standbys(&self) -> Result<()> {
        self.await_slot_majority()?;
        let engine = self.engine();
        let positions = engine.positions();
        let end = positions.applied();
        let released = [&positions.notifiers().release];
        self.backend().wait_for(WaitEvent::new("IPC", "SyncRep"), &released, || {
            let is_released = positions.released(SyncWait::QUORUM) >= end;
            if engine.in_recovery() {
                let message = "this server stopped being the primary while the slot was rewound";
                return Err(Error::new(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, message)
                    .hint("Rewind it again."));
            }
            Ok(is_released.then_some(()))
        })
    }

    /// On a standby, waits until its copy of a failover slot has been rewound as often as the primary's.
    pub(super) fn await_replay_of_rewind(&self, name: &str, rewinds: u32) -> Result<()> {
        let slots = self.engine().slots();
        let deadline = world::now() + REPLAY_TIME;
        let _subscription = slots.changed().subscribe(self.backend().latch());
        while slots.get(name)?.state.rewinds() != rewinds {
            if world::now() >= deadline {
                let message =
                    format!("this standby has yet to replay the rewind of slot \"{name}\"");
                return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
                    .hint("Try again, or try another server."));
            }
            self.backend().sleep(WaitEvent::new("IPC", "WaitForWalReplay"), Some(deadline))?;
        }
        Ok(())
    }
}
