//! Creating, altering and reading a slot.

use wakeline_engine::{Connection, Engine, ExportedSnapshot, NewSlot};
use wakeline_slots::SlotState;
use wakeline_sql::Session;
use wakeline_types::{Error, Lsn, Result, SqlState};
use wakeline_value::Type;

use super::grammar::CreateSlot;
use super::options::{OptionList, Options};
use crate::results::Results;

/// What to do with the snapshot at a new logical slot's consistent point.
enum SnapshotAction {
    Export,
    Use,
    Nothing,
}

/// Returns the snapshot that it exported, which must be kept until the client's next command.
pub(super) fn create(
    session: &Session,
    request: CreateSlot,
    results: &mut Results<'_>,
) -> Result<Option<ExportedSnapshot>> {
    let CreateSlot { name, temporary, plugin, options } = request;
    let connection = session.connection();
    let mut options = Options::new(options)?;
    let (slot, snapshot) = match &plugin {
        Some(plugin) => {
            let by_default = connection.fails_over_by_default(
                session.settings().current().default_slot_failover,
                temporary,
            );
            let failover = options.optional_flag("failover")?.unwrap_or(by_default);
            let two_phase = options.flag("two_phase")?;
            let action = snapshot_action(&mut options)?;
            options.finish("logical slot")?;
            create_logical(
                session,
                NewSlot { name: &name, plugin, temporary, failover, two_phase },
                action,
            )?
        }
        None => {
            let reserve = options.flag("reserve_wal")?;
            options.finish("physical slot")?;
            (connection.create_physical_slot(&name, temporary, reserve)?, None)
        }
    };
    let consistent_point = slot.logical.map_or(Lsn::ZERO, |logical| logical.confirmed_flush);
    results.single_row(&[
        ("slot_name", Type::Text, Some(name)),
        ("consistent_point", Type::Text, Some(consistent_point.to_string())),
        ("snapshot_name", Type::Text, snapshot.as_ref().map(|each| each.name().to_owned())),
        ("output_plugin", Type::Text, plugin),
    ])?;
    Ok(snapshot)
}

fn create_logical(
    session: &Session,
    new: NewSlot<'_>,
    action: SnapshotAction,
) -> Result<(SlotState, Option<ExportedSnapshot>)> {
    session.check_may_create_logical_slot()?;
    let connection = session.connection();
    let create = || wakeline_decode::create_slot(connection, new);
    match action {
        SnapshotAction::Export => {
            session.check_may_export_slot_snapshot()?;
            let (slot, snapshot) = connection.create_slot_with_snapshot(create)?;
            Ok((slot, Some(snapshot)))
        }
        SnapshotAction::Use => {
            connection.engine().table_copies().begin();
            Ok((session.use_slot_snapshot(|| connection.create_slot_with_snapshot(create))?, None))
        }
        SnapshotAction::Nothing => {
            connection.compare_with_source()?;
            Ok((create()?, None))
        }
    }
}

pub(super) fn alter(connection: &Connection, name: &str, options: OptionList) -> Result<()> {
    let mut options = Options::new(options)?;
    let two_phase = options.optional_flag("two_phase")?;
    let failover = options.optional_flag("failover")?;
    options.finish("logical slot")?;
    connection.alter_slot(name, failover, two_phase)
}

fn snapshot_action(options: &mut Options) -> Result<SnapshotAction> {
    match options.text("snapshot")?.as_deref() {
        None | Some("export") => Ok(SnapshotAction::Export),
        Some("use") => Ok(SnapshotAction::Use),
        Some("nothing") => Ok(SnapshotAction::Nothing),
        Some(other) => {
            let message = format!(
                "unrecognized value for CREATE_REPLICATION_SLOT option \"snapshot\": \"{other}\""
            );
            Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                .hint("Use 'export', 'use' or 'nothing'."))
        }
    }
}

/// Answers `READ_REPLICATION_SLOT`. A slot that does not exist gives a row of nulls.
pub(super) fn read(engine: &Engine, name: &str, results: &mut Results<'_>) -> Result<()> {
    let slot = engine.slots().get(name).ok().map(|status| status.state);
    if slot.as_ref().is_some_and(|slot| slot.logical.is_some()) {
        let message = "cannot use READ_REPLICATION_SLOT with a logical replication slot";
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .hint("Query pg_replication_slots instead."));
    }
    let restart = slot.as_ref().and_then(|slot| slot.restart_lsn);
    let history = engine.wal().segments().history();
    results.single_row(&[
        ("slot_type", Type::Text, slot.map(|_| "physical".to_owned())),
        ("restart_lsn", Type::Text, restart.map(|position| position.to_string())),
        (
            "restart_tli",
            Type::Int8,
            restart.map(|position| history.timeline_at(position).to_string()),
        ),
    ])
}
