//! The views of replication slots, walsenders and the WAL receiver.

use wakeline_catalog::predefined::READ_ALL_STATS;
use wakeline_engine::SlotView;
use wakeline_feedback::{SenderStatus, SyncState};
use wakeline_value::Value::Null;

use super::activity::client_columns;
use super::{Entry, oid, pid, row, xid};
use crate::ReceiverStatus;
use crate::context::Context;
use crate::execute::Row;

pub const SLOTS: Entry = (
    "pg_replication_slots",
    "slot_name name, plugin name, slot_type text, datoid oid, database name, temporary bool,
     active bool, active_pid int4, xmin xid, catalog_xmin xid, restart_lsn pg_lsn,
     confirmed_flush_lsn pg_lsn, wal_status text, safe_wal_size int8, two_phase bool,
     two_phase_at pg_lsn, inactive_since timestamptz, conflicting bool, invalidation_reason text,
     failover bool, synced bool",
    |context| {
        Ok(context.engine.retention().slot_views().iter().map(|view| slot(context, view)).collect())
    },
);

fn slot(context: &Context, view: &SlotView) -> Row {
    let status = &view.status;
    let state = &view.status.state;
    let logical = state.logical.as_ref();
    let is_placed = !status.creating;
    row![
        state.name.as_str(),
        logical.map(|logical| logical.plugin.as_str()),
        if logical.is_some() { "logical" } else { "physical" },
        state.database().map(oid),
        state.database().and_then(|id| context.database_name(id)),
        status.temporary,
        status.active_pid.is_some(),
        status.active_pid.map(pid),
        xid(state.holds.xmin.map(|commit| commit.0)),
        xid(state.holds.catalog_xmin.map(|commit| commit.0)),
        state.restart_lsn.filter(|_| is_placed),
        logical.map(|logical| logical.confirmed_flush).filter(|_| is_placed),
        view.wal_status.map(|status| status.as_str()).filter(|_| is_placed),
        view.safe_wal_size.filter(|_| is_placed),
        logical.is_some_and(|logical| logical.two_phase_at.is_some()),
        logical.and_then(|logical| logical.two_phase_at),
        status.inactive_since,
        logical.map(|_| state.invalidation.is_some_and(|reason| reason.is_conflict())),
        state.invalidation.map(|reason| reason.as_str()),
        state.is_failover(),
        state.is_failover() && context.engine.in_recovery(),
    ]
}

pub const SENDERS: Entry = (
    "pg_stat_replication",
    "pid int4, usesysid oid, usename name, application_name text, client_addr inet,
     client_hostname text, client_port int4, backend_start timestamptz, backend_xmin xid,
     state text, sent_lsn pg_lsn, write_lsn pg_lsn, flush_lsn pg_lsn, replay_lsn pg_lsn,
     write_lag interval, flush_lag interval, replay_lag interval, sync_priority int4,
     sync_state text, reply_time timestamptz",
    |context| {
        const NAMES: usize = 4;
        let may_read = context.authority().acts_as(READ_ALL_STATS);
        let rows = context.engine.sync_rep().sender_views();
        Ok(rows.iter().map(|each| cut_unless(may_read, NAMES, sender(each))).collect())
    },
);

/// Sets all but the first `kept` columns to null, unless the user `may_read` all statistics.
fn cut_unless(may_read: bool, kept: usize, mut row: Row) -> Row {
    if !may_read {
        row[kept..].fill(Null);
    }
    row
}

fn sender((status, (priority, sync_state)): &(SenderStatus, (usize, SyncState))) -> Row {
    let [write_lag, flush_lag, replay_lag] = status.lag.map(|lag| lag.map_or(Null, interval));
    // `backend_xmin` is the older of the standby's two feedback horizons. Feedback that a slot
    // holds appears in `pg_replication_slots` instead.
    let held = status.holds.xmin.into_iter().chain(status.holds.catalog_xmin).min();
    let mut row = row![pid(status.backend.pid)];
    row.extend(client_columns(&status.backend));
    row.extend(row![
        xid(held.map(|commit| commit.0)),
        status.state.as_str(),
        status.sent,
        status.positions.written,
        status.positions.flushed,
        status.positions.replayed,
        write_lag,
        flush_lag,
        replay_lag,
        *priority as i64,
        sync_state.as_str(),
        status.reply_time,
    ]);
    row
}

fn interval(duration: std::time::Duration) -> wakeline_value::Value {
    wakeline_value::Value::Interval(wakeline_value::Interval {
        months: 0,
        days: 0,
        micros: duration.as_micros() as i64,
    })
}

pub const RECEIVER: Entry = (
    "pg_stat_wal_receiver",
    "pid int4, status text, receive_start_lsn pg_lsn, receive_start_tli int4, written_lsn pg_lsn,
     flushed_lsn pg_lsn, received_tli int4, last_msg_send_time timestamptz,
     last_msg_receipt_time timestamptz, latest_end_lsn pg_lsn, latest_end_time timestamptz,
     slot_name text, sender_host text, sender_port int4, conninfo text",
    |context| {
        let may_read = context.authority().acts_as(READ_ALL_STATS);
        let status = context.host.receiver_status().into_iter();
        Ok(status.map(|status| cut_unless(may_read, 1, receiver(status))).collect())
    },
);

fn receiver(status: ReceiverStatus) -> Row {
    let (start, start_timeline) = status.receive_start.unzip();
    let (latest_end, latest_end_time) = status.latest_end.unzip();
    row![
        pid(status.pid),
        status.status,
        start,
        start_timeline.map(|timeline| i64::from(timeline.0)),
        status.written,
        status.flushed,
        status.received_timeline.map(|timeline| i64::from(timeline.0)),
        status.last_message_sent,
        status.last_message_received,
        latest_end,
        latest_end_time,
        status.slot_name,
        status.sender_host,
        i64::from(status.sender_port),
        status.conninfo,
    ]
}
