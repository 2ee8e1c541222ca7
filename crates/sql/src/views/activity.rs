//! The views of backend activity and of recovery conflicts.

use wakeline_types::{Backend, BackendKind, BackendState, Result};
use wakeline_value::Value::Null;

use super::{Entry, nonempty, oid, pid, row, xid};
use crate::context::Context;
use crate::execute::Row;

pub const ACTIVITY: Entry = (
    "pg_stat_activity",
    "datid oid, datname name, pid int4, leader_pid int4, usesysid oid, usename name,
     application_name text, client_addr inet, client_hostname text, client_port int4,
     backend_start timestamptz, xact_start timestamptz, query_start timestamptz,
     state_change timestamptz, wait_event_type text, wait_event text, state text, backend_xid xid,
     backend_xmin xid, query_id int8, query text, backend_type text",
    |context| {
        Ok(context.engine.backends().list().iter().map(|each| activity(context, each)).collect())
    },
);

/// The columns from `usesysid` to `backend_start`, which `pg_stat_replication` also has.
pub fn client_columns(backend: &Backend) -> Row {
    let activity = backend.activity();
    row![
        activity.role.map(oid),
        nonempty(&activity.user),
        activity.application_name.as_str(),
        activity.client.map(|client| wakeline_value::Network::from(client.ip())),
        Null,
        activity.client.map(|client| i64::from(client.port())),
        backend.started,
    ]
}

fn activity(context: &Context, backend: &Backend) -> Row {
    let activity = backend.activity().clone();
    let state = match activity.state {
        BackendState::Active => "active",
        BackendState::Idle => "idle",
        BackendState::IdleInTransaction => "idle in transaction",
        BackendState::IdleInFailedTransaction => "idle in transaction (aborted)",
    };
    let (kind, state) = match backend.kind {
        BackendKind::Client => ("client backend", Some(state)),
        BackendKind::Walsender => ("walsender", Some(state)),
        BackendKind::Worker(name) => (name, None),
    };
    let database_name = activity.database.and_then(|id| context.database_name(id));
    let mut row = row![activity.database.map(oid), database_name, pid(backend.pid), Null];
    row.extend(client_columns(backend));
    row.extend(row![
        activity.transaction_start,
        activity.query_start,
        activity.state_change,
        activity.waiting.map(|event| event.class),
        activity.waiting.map(|event| event.name),
        state,
        xid(activity.xid.map(|xid| xid.0)),
        xid(context.engine.readers().oldest_of(backend.pid).map(|commit| commit.0)),
        Null,
        activity.query,
        kind,
    ]);
    if !context.may_see_activity(backend) {
        const CLIENT_AND_STATE: std::ops::Range<usize> = 7..17;
        row[CLIENT_AND_STATE].fill(Null);
        row.splice(row.len() - 2.., row!["<insufficient privilege>", Null]);
    }
    row
}

pub const CONFLICTS: Entry = (
    "pg_stat_database_conflicts",
    "datid oid, datname name, confl_tablespace int8, confl_lock int8, confl_snapshot int8,
     confl_bufferpin int8, confl_deadlock int8, confl_active_logicalslot int8",
    conflicts,
);

/// Replay takes no locks and pins no buffers, so only two kinds of conflict can happen.
fn conflicts(context: &Context) -> Result<Vec<Row>> {
    let rows = context.engine.current_catalog().databases().into_iter().map(|database| {
        let counts = context.engine.readers().conflicts(database.id);
        let snapshots = counts.snapshot as i64;
        let slots = counts.active_logical_slot as i64;
        row![oid(database.id), database.name.as_str(), 0, 0, snapshots, 0, 0, slots]
    });
    Ok(rows.collect())
}
