//! The functions for the session's identity, settings, clock and transaction.

use std::time::{Duration, Instant};

use wakeline_types::{Result, SERVER_VERSION, SqlState, Timestamp, WaitEvent};
use wakeline_value::Value;
use wakeline_value::calendar::{DAY_MICROS, from_days, to_days, to_local};

use super::{Section, SetSection, ok};
use crate::ast::RoleName;
use crate::command::{assign, show};
use crate::context::Context;
use crate::dictionary::Dictionary;

#[rustfmt::skip]
pub(super) const SESSION: Section = &[
    ("version() -> text", |_, _| {
        let processor = std::env::consts::ARCH;
        let system = std::env::consts::OS;
        ok(format!("PostgreSQL {SERVER_VERSION} on {processor}-{system}"))
    }),
    ("current_database() -> name; current_catalog() -> name",
     |context, _| ok(context.connection.database().and_then(|id| context.database_name(id)))),
    ("current_schema() -> name",
     |context, _| ok(Dictionary::of(context)?.search_path(false).into_iter().next())),
    ("current_user() -> name; current_role() -> name; user() -> name",
     |context, _| ok(context.role(&RoleName::CurrentUser)?.name.as_str())),
    ("session_user() -> name", |context, _| ok(context.role(&RoleName::SessionUser)?.name.as_str())),

    ("current_setting(text, missing_ok bool = false) -> text",
     |context, v| match show(context, v[0].as_text()?) {
        Err(error) if error.code == SqlState::UNDEFINED_OBJECT && v[1].as_bool()? => Ok(Value::Null),
        shown => ok(shown?.1),
    }),
    ("set_config(text, text, bool) -> text, volatile, takes nulls", set_config),
    ("pg_reload_conf() -> bool, volatile", |context, _| {
        context.host.reload_configuration();
        ok(true)
    }),

    ("pg_notify(text, text) -> void, volatile, takes nulls", |context, v| {
        let [channel, payload] = [&v[0], &v[1]].map(|text| text.as_text().unwrap_or_default());
        context.notify(channel, payload).map(|()| Value::Void)
    }),
    ("pg_my_temp_schema() -> oid", |context, _| {
        ok(context.temporary_schema().and(context.temporary.schema).map_or(0, |id| i64::from(id.0)))
    }),
    ("pg_is_other_temp_schema(oid) -> bool", |context, v| {
        let id = super::catalog::id(&v[0])?;
        let is_temporary = context.catalog(|it| it.temporary_schemas()).iter().any(|it| it.id() == id);
        ok(is_temporary && context.temporary.schema != Some(id))
    }),

    ("now() -> timestamptz; current_timestamp() -> timestamptz;
      transaction_timestamp() -> timestamptz", |context, _| ok(context.transaction_start)),
    ("current_date() -> date", |context, _| Ok(Value::Date(from_days(to_days(local_now(context)?))?))),
    ("localtime() -> time", |context, _| Ok(Value::Time(local_now(context)?.0.rem_euclid(DAY_MICROS)))),
    ("localtimestamp() -> timestamp", |context, _| local_now(context).map(Value::Timestamp)),
    ("statement_timestamp() -> timestamptz", |context, _| ok(context.query_start)),
    ("clock_timestamp() -> timestamptz, volatile", |_, _| ok(Timestamp::now())),
    ("pg_sleep(float8) -> void, volatile", |context, v| sleep(context, v[0].as_float()?)),
    ("random() -> float8, volatile", |_, _| ok(fastrand::f64())),

    ("pg_current_xact_id() -> xid8; txid_current() -> int8",
     |context, _| ok(context.transaction()?.xid()?.0 as i64)),
    ("pg_current_xact_id_if_assigned() -> xid8; txid_current_if_assigned() -> int8",
     |context, _| ok(context.transaction()?.assigned_xid().map(|xid| xid.0 as i64))),
    ("pg_export_snapshot() -> text, volatile", |context, _| ok(context.export_snapshot()?)),
    ("age(xid) -> int4", |context, v| {
        let now = context.transaction()?.assigned_xid().unwrap_or(context.engine.log().counters().next_xid());
        // An `xid` is the low half of the counter, so the difference wraps.
        ok(i64::from((now.0 as u32).wrapping_sub(v[0].as_int()? as u32) as i32))
    }),
];

pub(super) const CHANNELS: SetSection =
    &[("pg_listening_channels() -> setof text", |context, _| {
        let names: Vec<Value> =
            context.listening.channels.iter().map(|name| name.as_str().into()).collect();
        Ok(Box::new(names.into_iter()))
    })];

fn local_now(context: &Context) -> Result<Timestamp> {
    to_local(context.transaction_start, &context.style)
}

fn set_config(context: &mut Context, v: &[Value]) -> Result<Value> {
    let name = super::required(&v[0], "the parameter's name")?.as_text()?;
    let value = (!v[1].is_null()).then(|| v[1].as_text()).transpose()?;
    assign(context, name, value, v[2] == Value::Bool(true))?;
    ok(show(context, name)?.1)
}

fn sleep(context: &Context, seconds: f64) -> Result<Value> {
    let length = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
    // If the deadline overflows, the sleep lasts until it is interrupted.
    let deadline = length.and_then(|length| Instant::now().checked_add(length));
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        context.backend.sleep(WaitEvent::new("Timeout", "PgSleep"), deadline)?;
    }
    Ok(Value::Void)
}
