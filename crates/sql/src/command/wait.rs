//! `WAIT FOR LSN`: lets a client read on a standby what it has written on the primary.

use std::time::{Duration, Instant};

use wakeline_expr::Expr;
use wakeline_settings::parse_timeout;
use wakeline_types::{Error, Lsn, Result, SqlState, WaitEvent};
use wakeline_value::{Type, Value};

use crate::ast::{Locate, WaitForLsn};
use crate::context::Context;
use crate::output::ResultColumn;
use crate::plan::{Plan, Query};

#[derive(Default)]
struct Options {
    timeout: Option<Duration>,
    no_throw: bool,
}

enum Ending {
    Reached,
    TimedOut,
    NotStandby,
}

pub fn columns() -> Vec<ResultColumn> {
    vec![ResultColumn::computed("status", Type::Text)]
}

pub fn wait_for_lsn(context: &mut Context, statement: &WaitForLsn) -> Result<Query> {
    let target = Value::parse(Type::PgLsn, &statement.target.text, &context.style);
    let target = target.at(statement.target.at)?.as_lsn()?;
    let options = options(context, statement)?;
    if context.transaction()?.holds_snapshot() {
        let message = "WAIT FOR must be called without an active or registered snapshot";
        return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail("This transaction would not see what it waits for, and could hold replay up.")
            .hint("Wait before the transaction's first query."));
    }
    let status = match (wait(context, target, options.timeout)?, options.no_throw) {
        (Ending::Reached, _) => "success",
        (Ending::TimedOut, true) => "timeout",
        (Ending::NotStandby, true) => "not in recovery",
        (Ending::TimedOut, false) => {
            let message = format!("timed out while waiting for target LSN {target} to be replayed");
            return Err(Error::new(SqlState::QUERY_CANCELED, message)
                .detail(format!("Replay has reached {}.", context.engine.positions().replayed())));
        }
        (Ending::NotStandby, false) => {
            let message = "recovery is not in progress";
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Only a standby can wait for the replay of a position."));
        }
    };
    let plan = Plan::one_row(vec![Expr::constant(status.to_owned(), Type::Text)]);
    Ok(Query { plan, columns: columns() })
}

fn wait(context: &Context, target: Lsn, timeout: Option<Duration>) -> Result<Ending> {
    let Context { engine, backend, .. } = context;
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let _subscription = engine.positions().notifiers().replay.subscribe(backend.latch());
    if !engine.in_recovery() {
        return Ok(Ending::NotStandby);
    }
    loop {
        let is_standby = engine.in_recovery();
        if engine.positions().replayed() >= target {
            return Ok(Ending::Reached);
        }
        if !is_standby {
            return Ok(Ending::NotStandby);
        }
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Ok(Ending::TimedOut);
        }
        backend.sleep(WaitEvent::new("Client", "WaitForWalReplay"), deadline)?;
    }
}

fn options(context: &Context, statement: &WaitForLsn) -> Result<Options> {
    let mut options = Options::default();
    for (place, (name, value)) in statement.options.iter().enumerate() {
        let fault =
            |code, why| name.at.mark(Error::new(code, format!("option \"{}\" {why}", name.text)));
        let invalid = || fault(SqlState::INVALID_PARAMETER_VALUE, "has an invalid value");
        if statement.options[..place].iter().any(|(earlier, _)| earlier.text == name.text) {
            return Err(fault(SqlState::SYNTAX_ERROR, "is given twice"));
        }
        match (name.text.as_str(), value.as_deref()) {
            ("timeout", value) => {
                options.timeout = parse_timeout(value.ok_or_else(invalid)?).at(name.at)?;
            }
            ("no_throw", value) => {
                let value = Value::parse(Type::Bool, value.unwrap_or("on"), &context.style);
                options.no_throw = value.map_err(|_| invalid())?.as_bool()?;
            }
            ("mode", Some(mode)) if mode.eq_ignore_ascii_case("standby_replay") => {}
            ("mode", _) => {
                return Err(name.at.mark(Error::unsupported("a MODE other than standby_replay")));
            }
            _ => return Err(fault(SqlState::SYNTAX_ERROR, "not recognized")),
        }
    }
    Ok(options)
}
