//! What the slot functions and commands do with logical slots, apart from streaming them.

use wakeline_engine::{Connection, NewSlot, SyncWait};
use wakeline_slots::SlotState;
use wakeline_types::{Error, Lsn, Result, SqlState, WaitEvent, Xid};
use wakeline_value::Style;

use crate::decoder::Purpose;
use crate::forks::require_before;
use crate::plugin::find_plugin;
use crate::{Consumer, Context, Decoder, Encoding, Event, PluginOptions, Transaction, open_plugin};

/// The wait event of a consumer whose next log has not been released yet.
pub const AWAITING_STANDBYS: WaitEvent = WaitEvent::new("Client", "WaitForStandbyConfirmation");

fn require_plugin(name: &str) -> Result<()> {
    find_plugin(name).map(drop)
}

pub fn create_slot(connection: &Connection, new: NewSlot<'_>) -> Result<SlotState> {
    require_plugin(new.plugin)?;
    connection.create_logical_slot(new)
}

pub fn copy_logical_slot(
    connection: &Connection,
    source: &str,
    name: &str,
    temporary: Option<bool>,
    plugin: Option<&str>,
) -> Result<SlotState> {
    plugin.map_or(Ok(()), require_plugin)?;
    connection.copy_slot(source, name, true, temporary, plugin)
}

/// The arguments of `pg_logical_slot_get_changes`, and of its `peek` and `binary` variants.
pub struct ChangeRequest<'a> {
    pub slot: &'a str,
    /// Stop before the first transaction that ends after this.
    pub up_to: Option<Lsn>,
    /// Stop after the transaction that brings the rows to this many.
    pub max_rows: Option<u64>,
    pub options: &'a PluginOptions,
    pub style: Style,
    /// Whether the caller takes `bytea`.
    pub binary: bool,
    /// Whether the slot moves past what was read.
    pub consume: bool,
}

/// The end of the released log. On a primary, it first flushes what has committed with
/// `synchronous_commit = off`. As in PostgreSQL, a failover slot on a primary also waits for
/// `synchronized_standby_slots`.
fn readable_end(connection: &Connection, slot: &SlotState) -> Result<Lsn> {
    let engine = connection.engine();
    let failover = slot.is_failover();
    if !engine.in_recovery() {
        let end = engine.wal().tip().end;
        engine.wal().wait_for_flush(end)?;
        let synchronized = || {
            engine.in_recovery()
                || engine.positions().released(SyncWait { quorum: false, slots: failover }) >= end
        };
        connection.backend().wait_for(
            AWAITING_STANDBYS,
            &[&engine.positions().notifiers().release],
            || Ok(synchronized().then_some(())),
        )?;
    }
    Ok(engine.positions().released(SyncWait { quorum: slot.logical.is_some(), slots: failover }))
}

/// Gives `row` each message, and returns the warnings for the caller. If anything fails, `row`
/// included, the slot stays where it was.
pub fn read_changes(
    connection: &Connection,
    request: ChangeRequest<'_>,
    mut row: impl FnMut(Lsn, Xid, &[u8]) -> Result<()>,
) -> Result<Vec<Error>> {
    let purpose = if request.consume { Purpose::Advance } else { Purpose::Peek };
    let mut decoder = Decoder::open_for(purpose, connection, request.slot, Lsn::ZERO)?;
    let mut plugin = open_plugin(decoder.plugin(), request.options, request.style)?;
    plugin.attach(connection, request.slot)?;
    if plugin.is_binary() && !request.binary {
        let message = format!(
            "logical decoding output plugin \"{}\" produces binary output, but this function expects textual data",
            decoder.plugin()
        );
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .hint("Use the function's binary form."));
    }
    let limit =
        readable_end(connection, &decoder.slot().state()?)?.min(request.up_to.unwrap_or(Lsn::MAX));
    let fork_warning = decoder.fork_warning();
    let mut rows = 0;
    while decoder.in_transaction() || request.max_rows.is_none_or(|most| rows < most) {
        connection.backend().check()?;
        let output = |transaction: &Transaction, position, message: &[u8]| {
            rows += 1;
            row(position, transaction.xid, message)
        };
        if decoder.step(limit, &mut Encoding { plugin: &mut *plugin, output })? == 0 {
            break;
        }
    }
    if request.consume {
        decoder.acknowledge(decoder.position())?;
        decoder.slot().save()?;
    } else {
        let timeline = connection.engine().wal().segments().timeline();
        decoder.slot().note_peek(timeline, decoder.position())?;
    }
    Ok(fork_warning.into_iter().chain(plugin.take_warnings()).collect())
}

struct Discard;

impl Consumer for Discard {
    fn consume(&mut self, _: &Context<'_>, _: Event<'_>) -> Result<()> {
        Ok(())
    }
}

/// `pg_replication_slot_advance`, for a slot of either kind. Returns the slot's new position.
pub fn advance_slot(connection: &Connection, name: &str, target: Lsn) -> Result<Lsn> {
    if target == Lsn::ZERO {
        return Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, "invalid target WAL LSN"));
    }
    let slots = connection.engine().slots();
    let found = slots.get(name)?.state;
    // After a restart, the end can lie before the slot's position until the standbys report again.
    let end = readable_end(connection, &found)?;
    let reachable = |minimum: Lsn| {
        let message = format!("cannot advance replication slot to {target}, minimum is {minimum}");
        if target < minimum {
            Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
        } else {
            Ok(target.min(end).max(minimum))
        }
    };
    if found.logical.is_some() {
        let mut decoder = Decoder::open_for(Purpose::Advance, connection, name, target.min(end))?;
        let fork = decoder.lossy_fork_ahead();
        let asked = target;
        let target = reachable(decoder.confirmed())?;
        while decoder.step(target.min(end), &mut Discard)? > 0 {
            connection.backend().check()?;
        }
        // Only a peek can have shown the caller a position beyond a fork that the slot has not
        // passed. Such a position is always the end of a record.
        let history = connection.engine().wal().segments().history();
        let was_peeked =
            decoder.slot().peeked_on(history.timeline())? >= asked && decoder.position() == asked;
        if !was_peeked {
            let positions = connection.engine().positions();
            require_before(fork.as_ref(), asked)
                .map_err(|it| positions.unless_fork_is_provisional(&history, it))?;
        }
        // A reader that advances to the fork itself has nothing from the lost branch.
        if fork.is_some_and(|fork| asked >= fork.position) {
            decoder.skip_past_forks(&history)?;
        }
        decoder.skip_to(target)?;
        return slots.save_exactly().map(|()| target);
    }
    let slot = slots.acquire(name, connection.backend())?;
    let state = slot.state()?;
    let target =
        reachable(state.restart_lsn.filter(|_| state.logical.is_none()).ok_or_else(|| {
            Error::new(
                SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("replication slot \"{name}\" cannot be advanced"),
            )
            .detail("This slot has never previously reserved WAL, or it has been invalidated.")
        })?)?;
    slot.move_restart(target)?;
    slot.save().map(|()| target)
}
