//! The functions that tell monitors and connectors about the node and its transactions.

use wakeline_types::{Pid, Result};
use wakeline_value::Value;

use super::{Section, ok, record};
use crate::context::Context;

/// The versions of PostgreSQL 18's control file and catalog, which tools compare.
const CONTROL_VERSION: i64 = 1800;
const CATALOG_VERSION: i64 = 202506291;

#[rustfmt::skip]
pub(super) const MONITORING: Section = &[
    ("pg_postmaster_start_time() -> timestamptz", |context, _| ok(context.engine.transactions().statistics.since)),
    ("pg_control_system() -> (pg_control_version int4, catalog_version_no int4, system_identifier int8,
      pg_control_last_modified timestamptz)", |context, _| {
        let identifier = context.engine.wal().segments().system().0 as i64;
        Ok(record([CONTROL_VERSION.into(), CATALOG_VERSION.into(), identifier.into(), Value::Null]))
    }),
    ("pg_blocking_pids(int4) -> _int4, volatile", |context, v| {
        let blockers = context.engine.transactions().blockers_of(Pid(v[0].as_int()? as i32));
        // As in PostgreSQL, a prepared transaction shows as 0.
        Value::array(blockers.into_iter().map(|pid| ok(pid.map_or(0, |pid| i64::from(pid.0)))))
    }),
    ("pg_current_snapshot() -> pg_snapshot, volatile; txid_current_snapshot() -> pg_snapshot, volatile",
     |context, _| ok(current_snapshot(context)?)),
    ("pg_snapshot_xmin(pg_snapshot) -> xid8; txid_snapshot_xmin(pg_snapshot) -> int8", |_, v| snapshot_bound(&v[0], 0)),
    ("pg_snapshot_xmax(pg_snapshot) -> xid8; txid_snapshot_xmax(pg_snapshot) -> int8", |_, v| snapshot_bound(&v[0], 1)),
];

/// The transactions that are in progress now, as `xmin:xmax:list`.
fn current_snapshot(context: &Context) -> Result<String> {
    let (engine, own) = (&context.engine, context.transaction()?.assigned_xid());
    let next = engine.log().counters().next_xid();
    let of_sessions =
        engine.backends().list().into_iter().filter_map(|backend| backend.activity().xid);
    let prepared = engine.log().prepared_transactions().into_iter().map(|it| it.xid);
    let running: std::collections::BTreeSet<_> =
        of_sessions.chain(prepared).filter(|xid| *xid < next).collect();
    let others: Vec<_> =
        running.iter().filter(|xid| Some(**xid) != own).map(|xid| xid.0.to_string()).collect();
    Ok(format!("{}:{}:{}", running.first().unwrap_or(&next).0, next.0, others.join(",")))
}

fn snapshot_bound(snapshot: &Value, place: usize) -> Result<Value> {
    let text = snapshot.as_text()?.split(':').nth(place).unwrap_or_default();
    Value::parse(wakeline_value::Type::Int8, text, &Default::default())
}
