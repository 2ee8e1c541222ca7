//! Signalling other connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_types::{Backend, Error, Pid, Result, SqlState, WaitEvent};
use wakeline_value::Value;

use super::{Section, ok};
use crate::context::Context;

#[rustfmt::skip]
pub(super) const BACKENDS: Section = &[
    ("pg_backend_pid() -> int4", |context, _| ok(i64::from(context.backend.pid.0))),
    ("pg_cancel_backend(int4) -> bool, volatile", |context, v| {
        let found = find(context, &v[0], "to cancel query")?.map(|backend| backend.cancel());
        context.backend.check()?;
        ok(found.is_some())
    }),
    ("pg_terminate_backend(pid int4, timeout int8 = 0) -> bool, volatile", terminate),
];

fn find(context: &mut Context, pid: &Value, action: &str) -> Result<Option<Arc<Backend>>> {
    let pid = Pid(pid.as_int()? as i32);
    let backend = context.engine.backends().connection(pid);
    if backend.is_none() {
        context.warn(SqlState::WARNING, format!("PID {pid} is not a backend process"));
    }
    backend.iter().try_for_each(|backend| context.require_may_signal(backend, action))?;
    Ok(backend)
}

/// `pg_terminate_backend`. With a timeout, waits that many milliseconds for the backend to exit.
fn terminate(context: &mut Context, v: &[Value]) -> Result<Value> {
    let milliseconds = u64::try_from(v[1].as_int()?).map_err(|_| {
        Error::new(SqlState::NUMERIC_VALUE_OUT_OF_RANGE, "\"timeout\" must not be negative")
    })?;
    let Some(target) = find(context, &v[0], "to terminate process")? else { return ok(false) };
    target.terminate(Backend::administrator_command());
    context.backend.check()?;

    let backends = context.engine.backends().clone();
    let _subscription = backends.left().subscribe(context.backend.latch());
    let deadline = Instant::now().checked_add(Duration::from_millis(milliseconds));
    while milliseconds > 0 && backends.connection(target.pid).is_some() {
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            let pid = target.pid;
            let message =
                format!("backend with PID {pid} did not terminate within {milliseconds} ms");
            context.warn(SqlState::WARNING, message);
            return ok(false);
        }
        context.backend.sleep(WaitEvent::new("IPC", "BackendTermination"), deadline)?;
    }
    ok(true)
}
