//! Creating, copying, advancing, rewinding and dropping replication slots.

use wakeline_decode::{advance_slot, copy_logical_slot, create_slot};
use wakeline_engine::NewSlot;
use wakeline_slots::SlotState;
use wakeline_types::Result;
use wakeline_value::Value;

use super::{Section, record};
use crate::context::Context;

#[rustfmt::skip]
pub(super) const SLOTS: Section = &[
    ("pg_create_physical_replication_slot(slot_name name, immediately_reserve bool = false,
        temporary bool = false) -> (slot_name name, lsn pg_lsn), volatile", |context, v| {
        let name = v[0].as_text()?;
        let reserve = v[1].as_bool()?;
        let temporary = v[2].as_bool()?;
        let slot = context.connection.create_physical_slot(name, temporary, reserve)?;
        Ok(record([v[0].clone(), slot.restart_lsn.into()]))
    }),
    ("pg_create_logical_replication_slot(slot_name name, plugin name, temporary bool = false,
        twophase bool = false) -> (slot_name name, lsn pg_lsn), volatile;
      pg_create_logical_replication_slot(slot_name name, plugin name, temporary bool = false,
        twophase bool = false, failover bool) -> (slot_name name, lsn pg_lsn), volatile",
     create_logical),
    ("pg_copy_physical_replication_slot(src_slot_name name,
        dst_slot_name name) -> (slot_name name, lsn pg_lsn), volatile;
      pg_copy_physical_replication_slot(src_slot_name name, dst_slot_name name,
        temporary bool) -> (slot_name name, lsn pg_lsn), volatile", |context, v| {
        let source = v[0].as_text()?;
        let name = v[1].as_text()?;
        let temporary = v.get(2).map(Value::as_bool).transpose()?;
        context.connection.copy_slot(source, name, false, temporary, None).map(with_confirmed)
    }),
    ("pg_copy_logical_replication_slot(src_slot_name name,
        dst_slot_name name) -> (slot_name name, lsn pg_lsn), volatile;
      pg_copy_logical_replication_slot(src_slot_name name, dst_slot_name name,
        temporary bool) -> (slot_name name, lsn pg_lsn), volatile;
      pg_copy_logical_replication_slot(src_slot_name name, dst_slot_name name,
        temporary bool, plugin name) -> (slot_name name, lsn pg_lsn), volatile", |context, v| {
        let source = v[0].as_text()?;
        let name = v[1].as_text()?;
        let temporary = v.get(2).map(Value::as_bool).transpose()?;
        let plugin = v.get(3).map(Value::as_text).transpose()?;
        context.check_may_create_logical_slot()?;
        copy_logical_slot(&context.connection, source, name, temporary, plugin).map(with_confirmed)
    }),
    ("pg_replication_slot_advance(slot_name name,
        upto_lsn pg_lsn) -> (slot_name name, end_lsn pg_lsn), volatile", |context, v| {
        let end = advance_slot(&context.connection, v[0].as_text()?, v[1].as_lsn()?)?;
        Ok(record([v[0].clone(), end.into()]))
    }),
    ("wakeline_rewind_slot(slot_name name,
        lsn pg_lsn) -> (slot_name name, lsn pg_lsn), volatile", |context, v| {
        context.connection.rewind_slot(v[0].as_text()?, v[1].as_lsn()?)?;
        Ok(record([v[0].clone(), v[1].clone()]))
    }),
    ("wakeline_lsn_at(timestamptz) -> pg_lsn, volatile", |context, v| {
        let (database, backend) = (context.connection.database(), context.connection.backend());
        let position = context.engine.history().position_at(v[0].as_timestamp()?, database, backend)?;
        Ok(position.into())
    }),
    ("pg_drop_replication_slot(name) -> void, volatile", |context, v| {
        context.connection.drop_slot(v[0].as_text()?, false)?;
        Ok(Value::Void)
    }),
    // Failover slots reach a standby through the WAL, so there is nothing to synchronize.
    ("pg_sync_replication_slots() -> void, volatile",
     |context, _| context.engine.role().require_standby().map(|()| Value::Void)),
];

fn create_logical(context: &mut Context, v: &[Value]) -> Result<Value> {
    context.check_may_create_logical_slot()?;
    let name = v[0].as_text()?;
    let plugin = v[1].as_text()?;
    let temporary = v[2].as_bool()?;
    let by_default = context
        .connection
        .fails_over_by_default(context.settings.current().default_slot_failover, temporary);
    let failover = v.get(4).map_or(Ok(by_default), Value::as_bool)?;
    context.connection.compare_with_source()?;
    create_slot(
        &context.connection,
        NewSlot { name, plugin, temporary, failover, two_phase: v[3].as_bool()? },
    )
    .map(with_confirmed)
}

fn with_confirmed(slot: SlotState) -> Value {
    record([slot.name.as_str().into(), slot.logical.map(|logical| logical.confirmed_flush).into()])
}
