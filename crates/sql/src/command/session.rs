//! The statements that work on prepared statements and cursors.

use std::rc::Rc;

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};

use super::{Outcome, Tag, done, rows, wait, with_snapshot};
use crate::ast::{self, Discard, FetchDirection, SessionStatement, Statement};
use crate::bind;
use crate::context::Context;
use crate::execute::{Operator, Row};
use crate::output::ResultColumn;
use crate::portal::Portal;
use crate::prepared::{self, Prepared};

pub fn start(context: &mut Context, statement: &SessionStatement) -> Result<Outcome> {
    match statement {
        SessionStatement::Prepare { name, types, statement } => {
            let types = types.iter().map(|ty| Ok(bind::typed_column(context, "", ty)?.ty));
            let types = types.collect::<Result<Vec<_>>>()?;
            let prepared = Prepared::new(context, "", Some(statement.clone()), &types)?;
            done("PREPARE", context.prepared.add(name, prepared))
        }
        SessionStatement::Execute { name, arguments } => execute(context, name, arguments),
        SessionStatement::Deallocate(Some(name)) => {
            done("DEALLOCATE", context.prepared.get(name).map(|_| context.prepared.remove(name)))
        }
        SessionStatement::Deallocate(None) => {
            context.prepared.remove_named();
            done("DEALLOCATE ALL", Ok(()))
        }
        SessionStatement::Declare { name, hold, query } => {
            let query = super::start(context, query)?;
            let cursor = context.portals.add(Portal::cursor(name, *hold, query.columns.clone()))?;
            done("DECLARE CURSOR", cursor.open_query(context, query))
        }
        SessionStatement::Fetch { cursor, direction } => {
            let fetch = Fetch::new(context.portals.get("cursor", cursor)?, *direction)?;
            let columns = fetch.cursor.columns.clone();
            Ok(Outcome { tag: Tag::Counted("FETCH"), columns, rows: Some(Box::new(fetch)) })
        }
        SessionStatement::Move { cursor, direction } => {
            let fetch = Fetch::new(context.portals.get("cursor", cursor)?, *direction)?;
            Ok(Outcome { tag: Tag::Counted("MOVE"), columns: None, rows: Some(Box::new(fetch)) })
        }
        SessionStatement::Close(Some(name)) => {
            context.portals.get("cursor", name)?;
            context.portals.close(name);
            done("CLOSE CURSOR", Ok(()))
        }
        SessionStatement::Close(None) => {
            context.portals.close_all();
            done("CLOSE CURSOR ALL", Ok(()))
        }
        SessionStatement::Discard(what) => done(discard(context, *what)?, Ok(())),
        SessionStatement::WaitForLsn(statement) => {
            let status = wait::wait_for_lsn(context, statement)?;
            rows(context, Tag::Plain("WAIT"), status)
        }
        SessionStatement::Listen(channel) => done("LISTEN", context.listen(channel)),
        SessionStatement::Unlisten(channel) => {
            done("UNLISTEN", context.unlisten(channel.as_deref()))
        }
        SessionStatement::Notify { channel, payload } => {
            done("NOTIFY", context.notify(channel, payload))
        }
        SessionStatement::SetConstraints { names, is_deferred } => {
            done("SET CONSTRAINTS", super::define::set_constraints(context, names, *is_deferred))
        }
    }
}

pub fn describe(
    context: &mut Context,
    statement: &SessionStatement,
) -> Result<Option<Vec<ResultColumn>>> {
    Ok(match statement {
        SessionStatement::Declare { query, .. } => super::describe(context, query).map(|_| None)?,
        SessionStatement::Execute { name, .. } => {
            context.prepared.get(name).ok().and_then(|prepared| prepared.columns.clone())
        }
        SessionStatement::Fetch { cursor, .. } => {
            context.portals.get("cursor", cursor).ok().and_then(|cursor| cursor.columns.clone())
        }
        SessionStatement::WaitForLsn(_) => Some(wait::columns()),
        _ => None,
    })
}

fn execute(context: &mut Context, name: &str, arguments: &[ast::Expr]) -> Result<Outcome> {
    let prepared = context.prepared.get(name)?;
    let (statement, values) = with_arguments(context, name, &prepared, arguments)?;
    prepared::start(context, (&prepared, statement), values, prepared.columns.as_deref())
        .map_err(Error::without_position)
}

/// The statement that `EXECUTE name` runs, and the values of its parameters.
pub(super) fn with_arguments<'a>(
    context: &mut Context,
    name: &str,
    prepared: &'a Prepared,
    arguments: &[ast::Expr],
) -> Result<(&'a Statement, Rc<[Expr]>)> {
    use Statement::{Delete, Insert, Query, Update};
    let Some(statement @ (Query(_) | Insert(_) | Update(_) | Delete(_))) =
        prepared.statement.as_deref()
    else {
        return Err(Error::unsupported("EXECUTE of anything but a query or a change of rows"));
    };
    let types = &prepared.parameter_types;
    if arguments.len() != types.len() && !types.is_empty() {
        let message = format!("wrong number of parameters for prepared statement \"{name}\"");
        return Err(Error::new(SqlState::SYNTAX_ERROR, message).detail(format!(
            "It takes {}, and was given {}.",
            types.len(),
            arguments.len()
        )));
    }
    let mut values = Vec::with_capacity(types.len());
    for (argument, ty) in arguments.iter().zip(types) {
        let bound = with_snapshot(context, |context| bind::argument(context, argument, *ty))?;
        values.push(Expr::constant(bound.eval(&[], context)?, *ty));
    }
    Ok((statement, values.into()))
}

/// Runs `DISCARD` and returns its tag. `PLANS` does nothing, since a cached plan is replaced when it
/// becomes stale.
fn discard(context: &mut Context, what: Discard) -> Result<&'static str> {
    if matches!(what, Discard::All | Discard::Temporary) {
        super::define::discard_temporaries(context)?;
    }
    Ok(match what {
        Discard::All => {
            context.portals.close_all();
            context.prepared.remove_named();
            context.settings.reset_all();
            context.settings.set_identity(context.settings.login().clone(), false);
            context.advisory_locks.unlock_all();
            context.sequence_values.clear();
            context.unlisten(None)?;
            "DISCARD ALL"
        }
        Discard::Sequences => {
            context.sequence_values.clear();
            "DISCARD SEQUENCES"
        }
        Discard::Plans => "DISCARD PLANS",
        Discard::Temporary => "DISCARD TEMP",
    })
}

/// Skips `skip` rows of a cursor, and then returns up to `take` rows.
struct Fetch {
    cursor: Rc<Portal>,
    skip: u64,
    take: u64,
}

impl Fetch {
    fn new(cursor: Rc<Portal>, direction: FetchDirection) -> Result<Fetch> {
        cursor.tag()?;
        let position = cursor.position();
        let (skip, take) = match direction {
            FetchDirection::Count(0)
            | FetchDirection::Relative(0)
            | FetchDirection::Absolute(0)
                if position == 0 =>
            {
                (0, 0)
            }
            FetchDirection::Count(count @ 1..) => (0, count as u64),
            FetchDirection::Relative(count @ 1..) => (count as u64 - 1, 1),
            FetchDirection::Absolute(row @ 1..) if row as u64 > position => {
                (row as u64 - position - 1, 1)
            }
            _ => {
                let message = "cursor can only scan forward";
                return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
            }
        };
        Ok(Fetch { cursor, skip, take })
    }
}

impl Operator for Fetch {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        for _ in 0..std::mem::take(&mut self.skip) {
            if !self.cursor.next(context, row)? {
                return Ok(false);
            }
        }
        let Some(left) = self.take.checked_sub(1) else { return Ok(false) };
        self.take = left;
        self.cursor.next(context, row)
    }
}
