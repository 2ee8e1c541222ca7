//! Runs `archive_cleanup_command` and `recovery_end_command`, which tell the archive what recovery
//! no longer needs. A failure is only logged as a warning.

use wakeline_engine::Engine;
use wakeline_types::{Backend, Result, SqlState, WaitEvent};

use crate::command::ShellCommand;
use crate::fetch::oldest_needed;

/// Runs `archive_cleanup_command` after each checkpoint of a standby, until `backend` is
/// terminated.
pub fn run_cleanup_commands(engine: &Engine, backend: &Backend) -> Result<()> {
    let positions = engine.positions();
    let checkpoints = &positions.notifiers().checkpoint;
    let mut seen = positions.redo();
    loop {
        seen = backend.wait_for(WaitEvent::new("IPC", "CheckpointDone"), &[checkpoints], || {
            Ok(Some(positions.redo()).filter(|restart| *restart != seen))
        })?;
        if engine.in_recovery() {
            let command = &engine.config().current().archive_cleanup_command;
            run(engine, backend, "archive_cleanup_command", command, "ArchiveCleanupCommand")?;
        }
    }
}

/// Runs `recovery_end_command`. Fails only if `backend` is terminated.
pub fn run_end_command(engine: &Engine, backend: &Backend) -> Result<()> {
    let command = &engine.config().current().recovery_end_command;
    run(engine, backend, "recovery_end_command", command, "RecoveryEndCommand")
}

fn run(
    engine: &Engine,
    backend: &Backend,
    setting: &'static str,
    template: &str,
    event: &'static str,
) -> Result<()> {
    if template.is_empty() {
        return Ok(());
    }
    let command = ShellCommand::new(setting, template, &[('r', &oldest_needed(engine))]);
    match command.succeed(engine.directory(), backend, event) {
        Err(cause) if cause.code == SqlState::ADMIN_SHUTDOWN => return Err(cause),
        Err(cause) => tracing::warn!("{cause}"),
        Ok(()) => {}
    }
    Ok(())
}
