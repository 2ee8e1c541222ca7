//! Placing new slots in the log.

use std::time::Duration;

use wakeline_feedback::{Answer, Holds};
use wakeline_settings::WalLevel;
use wakeline_slots::{AcquiredSlot, Invalidation, LogicalSlot, SlotName, SlotState, SlotStatus};
use wakeline_types::world::Safeguard;
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, WaitEvent, world};

use crate::connection::Connection;
use crate::role::wrong_state;
use crate::slot_proxy::SlotAction;

/// How long a new failover slot waits to be on the synchronous standbys. It is not a commit, and a
/// standby that hangs must not keep a consumer from starting.
const STANDBY_TIME: Duration = Duration::from_secs(1);

/// A logical slot to be made.
#[derive(Clone, Copy, Debug)]
pub struct NewSlot<'a> {
    pub name: &'a str,
    pub plugin: &'a str,
    pub temporary: bool,
    pub failover: bool,
    pub two_phase: bool,
}

impl<'a> NewSlot<'a> {
    /// A lasting slot on this node alone.
    pub fn local(name: &'a str, plugin: &'a str) -> NewSlot<'a> {
        NewSlot { name, plugin, temporary: false, failover: false, two_phase: false }
    }
}

impl Connection {
    /// The connection's database, if logical decoding can be done in it.
    pub fn require_logical_decoding(&self) -> Result<Oid> {
        let engine = self.engine();
        if engine.config().current().wal_level < WalLevel::Logical {
            return Err(wrong_state("logical decoding requires \"wal_level\" >= \"logical\"")
                .hint("Change the setting, and restart."));
        }
        if !engine.log().state().logical {
            return Err(wrong_state(
                "logical decoding on standby requires \"wal_level\" >= \"logical\" on the primary",
            ));
        }
        self.database().ok_or_else(|| {
            wrong_state("logical decoding requires a database connection")
                .hint("Connect with replication=database.")
        })
    }

    /// With `reserve`, the slot keeps the log from the last checkpoint on; without, from its first use.
    pub fn create_physical_slot(
        &self,
        name: &str,
        temporary: bool,
        reserve: bool,
    ) -> Result<SlotState> {
        self.create_physical_slot_at(
            name,
            temporary,
            reserve.then(|| self.engine().positions().redo()),
        )
    }

    pub fn create_physical_slot_at(
        &self,
        name: &str,
        temporary: bool,
        restart_lsn: Option<Lsn>,
    ) -> Result<SlotState> {
        let engine = self.engine();
        let slot = engine.slots().create(
            SlotState { restart_lsn, ..SlotState::physical(SlotName::new(name)?) },
            temporary,
            self.backend(),
        )?;
        slot.finish_creation()?;
        slot.state()
    }

    /// Makes a slot that gets every transaction that commits after this returns. It waits for no
    /// running transaction, and on a standby only for the primary's reply.
    pub fn create_logical_slot(&self, new: NewSlot<'_>) -> Result<SlotState> {
        let NewSlot { plugin, temporary, failover, .. } = new;
        let engine = self.engine();
        let name = SlotName::new(new.name)?;
        let database = self.require_logical_decoding()?;
        if failover && temporary {
            return Err(Error::new(
                SqlState::FEATURE_NOT_SUPPORTED,
                "cannot enable failover for a temporary replication slot",
            ));
        }
        if failover && let Some(state) = self.create_upstream(new)? {
            return Ok(state);
        }
        let timeline = engine.wal().segments().timeline();
        // The slot first holds all the log and the present catalog, so that nothing is removed while
        // its start is being chosen.
        let provisional = engine.positions().visible();
        let state = SlotState {
            logical: Some(LogicalSlot {
                database,
                plugin: plugin.to_owned(),
                confirmed_flush: Lsn::ZERO,
                failover,
                timeline,
                two_phase_at: None,
                created_at: Lsn::ZERO,
                was_opened: false,
                rewinds: 0,
            }),
            restart_lsn: Some(Lsn::ZERO),
            holds: Holds::catalog(provisional),
            ..SlotState::physical(name)
        };
        let slot = engine.slots().create(state, temporary, self.backend())?;
        while engine.in_recovery() && Safeguard::Reservation.stands() {
            if self.reserve_upstream(provisional)? {
                break;
            }
        }
        let (start, restart, last_commit) = {
            let log = engine.log().state();
            (log.end, log.restart(), log.last_commit)
        };
        engine.wal().wait_for_flush(start)?;
        slot.confirm(start, restart, last_commit)?;
        slot.set_two_phase(new.two_phase.then_some(start))?;
        self.finish_logical_slot(&slot)
    }

    /// On a standby, has the primary make a failover slot. Returns `None` if the caller must go on.
    fn create_upstream(&self, new: NewSlot<'_>) -> Result<Option<SlotState>> {
        let engine = self.engine();
        let database = self
            .database()
            .and_then(|id| engine.current_catalog().database(id))
            .map(|database| database.name.clone());
        let made = || engine.slots().get(new.name).ok().map(|slot| slot.state);
        // A local slot would be displaced, and a failover slot mistaken for the new one.
        if made().is_some() {
            return Ok(None);
        }
        let action = SlotAction::Create {
            database: database.unwrap_or_default(),
            plugin: new.plugin.to_owned(),
            two_phase: new.two_phase,
        };
        Ok(self.command_upstream(new.name, action.into())?.then(made).flatten())
    }

    /// Whether a slot that does not say is a failover slot. `setting` is `default_slot_failover`.
    pub fn fails_over_by_default(&self, setting: bool, temporary: bool) -> bool {
        setting && !temporary && !self.engine().in_recovery()
    }

    /// Invalidation passes over slots being created, so a lowered `wal_level` is looked for here.
    fn finish_logical_slot(&self, slot: &AcquiredSlot) -> Result<SlotState> {
        self.require_logical_decoding()?;
        let still_primary = self.stay_primary_for(&slot.state()?)?;
        slot.finish_creation()?;
        drop(still_primary);
        self.engine().post_apply.invalidate_below_logical()?;
        self.await_slot_majority()?;
        if slot.state()?.is_failover() {
            self.engine().sync_rep().wait_briefly(self.backend(), world::now() + STANDBY_TIME);
        }
        slot.state()
    }

    /// In a group, waits until no election can take back the last change to a failover slot, or the
    /// position at which a new slot of any kind begins.
    pub(super) fn await_slot_majority(&self) -> Result<()> {
        if !Safeguard::SlotMajority.stands() {
            return Ok(());
        }
        let positions = self.engine().positions();
        positions.await_majority(positions.applied(), Some(self.backend()))
    }

    /// Waits until the primary keeps the catalog for this node, and its earlier horizons have been
    /// replayed here. Returns false after a promotion, since the answer may be from a lost branch.
    pub(super) fn reserve_upstream(&self, catalog_xmin: CommitNo) -> Result<bool> {
        let (engine, backend) = (self.engine(), self.backend());
        let timeline = engine.wal().segments().timeline();
        let ticket = engine.horizons().ask_reservation();
        let notifiers = [engine.horizons().reservations_changed(), engine.config().changed()];
        let answer =
            backend.wait_for(WaitEvent::new("IPC", "SlotReservation"), &notifiers, || {
                Ok(engine.horizons().reservation_answer(ticket, catalog_xmin))
            })?;
        let Answer::Granted(grant) = answer else {
            return Err(wrong_state(
                "logical slots on a standby require \"hot_standby_feedback\" to be on",
            )
            .detail("Without it the primary may remove what the slot needs at any time.")
            .hint("Turn it on here and on every standby between here and the primary."));
        };
        backend.wait_for(
            WaitEvent::new("IPC", "WaitForWalReplay"),
            &[&engine.positions().notifiers().replay],
            || {
                let void = !engine.in_recovery() || engine.wal().segments().timeline() != timeline;
                let replayed = engine.positions().replayed() >= grant.position
                    && engine.positions().visible() >= grant.catalog_xmin;
                Ok((void || replayed).then_some(!void))
            },
        )
    }

    /// Makes a slot at the position of `source`, which may be in use. `logical` says which kind the
    /// caller expects; the other arguments default to the source's.
    pub fn copy_slot(
        &self,
        source: &str,
        name: &str,
        logical: bool,
        temporary: Option<bool>,
        plugin: Option<&str>,
    ) -> Result<SlotState> {
        let engine = self.engine();
        let name = SlotName::new(name)?;
        let database = logical.then(|| self.require_logical_decoding()).transpose()?;
        let read_source =
            || engine.slots().get(source).and_then(|status| copyable(status, database));
        let before = read_source()?;
        let mut state = SlotState { name, ..before.state };
        let temporary = temporary.unwrap_or(before.temporary);
        if let Some(logical) = &mut state.logical {
            logical.plugin = plugin.unwrap_or(&logical.plugin).to_owned();
            logical.two_phase_at = None;
            // The other nodes have the log that it needs only if they keep it for the source.
            logical.failover &= !temporary && !engine.in_recovery();
        }
        let slot = engine.slots().create(state, temporary, self.backend())?;
        // The source may have moved on, and what it needed may have gone, before the copy held it.
        // Wherever it is now has been held all along.
        let after = read_source()?.state;
        let restart = after.restart_lsn.unwrap_or_default();
        let Some(logical) = after.logical else {
            slot.move_restart(restart)?;
            slot.finish_creation()?;
            return slot.state();
        };
        slot.confirm(
            logical.confirmed_flush,
            restart,
            after.holds.catalog_xmin.unwrap_or_default(),
        )?;
        self.finish_logical_slot(&slot)
    }
}

/// Checks that `source` can be copied. `database` is given if the caller expects a logical slot.
fn copyable(source: SlotStatus, database: Option<Oid>) -> Result<SlotStatus> {
    let SlotState { name, restart_lsn, invalidation, .. } = &source.state;
    let wrong_kind = |is, as_a| {
        Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            format!("cannot copy {is} replication slot \"{name}\" as a {as_a} replication slot"),
        )
    };
    Err(match (source.state.database(), database) {
        (Some(_), None) => wrong_kind("logical", "physical"),
        (None, Some(_)) => wrong_kind("physical", "logical"),
        (theirs, ours) if theirs != ours => {
            wrong_state(format!("replication slot \"{name}\" was not created in this database"))
        }
        _ if invalidation.is_some() => wrong_state(format!(
            "cannot copy invalidated replication slot \"{name}\""
        ))
        .detail(format!(
            "It was invalidated due to \"{}\".",
            invalidation.map_or("", Invalidation::as_str)
        )),
        _ if source.creating => {
            wrong_state(format!("cannot copy unfinished replication slot \"{name}\""))
        }
        _ if restart_lsn.is_none() => {
            wrong_state("cannot copy a replication slot that doesn't reserve WAL")
        }
        _ => return Ok(source),
    })
}
