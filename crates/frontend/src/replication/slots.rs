//! Creating, altering and reading a slot.

use wakeline_engine::{Connection, Engine, NewSlot};
use wakeline_sql::Session;
use wakeline_types::{Error, Lsn, Result, SqlState};
use wakeline_value::Type;

use super::grammar::CreateSlot;
use super::options::{OptionList, Options};
use crate::results::Results;

pub(super) fn create(
    session: &Session,
    request: CreateSlot,
    results: &mut Results<'_>,
) -> Result<()> {
    let CreateSlot { name, temporary, plugin, options } = request;
    let (connection, mut options) = (session.connection(), Options::new(options)?);
    let slot = match &plugin {
        Some(plugin) => {
            let by_default = connection.fails_over_by_default(
                session.settings().current().default_slot_failover,
                temporary,
            );
            let failover = options.optional_flag("failover")?.unwrap_or(by_default);
            check_logical_options(options)?;
            session.check_may_create_logical_slot()?;
            wakeline_decode::create_slot(
                connection,
                NewSlot { name: &name, plugin, temporary, failover },
            )?
        }
        None => {
            let reserve = options.flag("reserve_wal")?;
            options.finish("physical slot")?;
            connection.create_physical_slot(&name, temporary, reserve)?
        }
    };
    let consistent_point = slot.logical.map_or(Lsn::ZERO, |logical| logical.confirmed_flush);
    results.single_row(&[
        ("slot_name", Type::Text, Some(name)),
        ("consistent_point", Type::Text, Some(consistent_point.to_string())),
        ("snapshot_name", Type::Text, None),
        ("output_plugin", Type::Text, plugin),
    ])
}

pub(super) fn alter(connection: &Connection, name: &str, options: OptionList) -> Result<()> {
    let mut options = Options::new(options)?;
    refuse_two_phase(&mut options)?;
    let failover = options.optional_flag("failover")?;
    options.finish("logical slot")?;
    connection.alter_slot(name, failover)
}

fn refuse_two_phase(options: &mut Options) -> Result<()> {
    if options.flag("two_phase")? {
        Err(Error::unsupported("the slot option TWO_PHASE").hint("Leave it out."))
    } else {
        Ok(())
    }
}

fn check_logical_options(mut options: Options) -> Result<()> {
    refuse_two_phase(&mut options)?;
    match options.text("snapshot")?.as_deref() {
        None | Some("nothing") => options.finish("logical slot"),
        Some(action @ ("export" | "use")) => {
            Err(Error::unsupported(format!("the slot option SNAPSHOT '{action}'"))
                .hint("Use SNAPSHOT 'nothing'."))
        }
        Some(other) => {
            let message = format!(
                "unrecognized value for CREATE_REPLICATION_SLOT option \"snapshot\": \"{other}\""
            );
            Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint("Use 'nothing'."))
        }
    }
}

/// A slot that does not exist is a row of nulls.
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
