//! Starting a statement. Queries and changes of rows get a plan. Utility statements run at once.

mod bound;
mod databases;
mod define;
mod delegation;
mod explain;
mod grants;
mod maintenance;
mod ownership;
mod publications;
mod roles;
mod secured;
mod session;
mod settings;
mod subscriptions;
mod wait;

use wakeline_catalog::predefined;
use wakeline_types::{Error, Result, SqlState};

pub use self::bound::Bound;
pub use self::databases::undefined_database;
pub use self::define::{
    adopt, apply_on_commit, drop_abandoned_temporaries, refuse_held_temporaries,
};
pub use self::settings::{
    assign, default_options, may_examine, set_default_modes, set_modes, show,
};
use crate::ast::Statement;
use crate::bind;
use crate::context::Context;
use crate::execute::{self, Rows};
use crate::output::ResultColumn;
use crate::plan::Query;

/// A statement that has started. It finishes when all of its rows, if any, have been fetched.
pub struct Outcome {
    pub tag: Tag,
    /// If this is `None`, the rows are counted for the tag but are not sent to the client.
    pub columns: Option<Vec<ResultColumn>>,
    pub rows: Option<Rows>,
}

#[derive(Clone, Copy)]
pub enum Tag {
    Plain(&'static str),
    /// A tag that is followed by the number of rows, such as `SELECT 3`.
    Counted(&'static str),
}

impl Tag {
    pub fn with_count(&self, rows: u64) -> String {
        match self {
            Tag::Plain(tag) => (*tag).to_owned(),
            Tag::Counted(tag) => [tag, " ", itoa::Buffer::new().format(rows)].concat(),
        }
    }
}

pub fn start(context: &mut Context, statement: &Statement) -> Result<Outcome> {
    if let Some(bound) = Bound::of(context, statement)? {
        return bound.start(context);
    }
    match statement {
        Statement::Explain(inner, options) => {
            let lines = explain::explain(context, inner, *options)?;
            rows(context, Tag::Plain("EXPLAIN"), lines)
        }
        Statement::Define(statement) => define::run(context, statement),
        Statement::Truncate { tables, restart_identity, cascade } => {
            definition(context, "TRUNCATE TABLE", |context| {
                define::truncate(context, tables, *restart_identity, *cascade)
            })
        }
        Statement::Role(role) => {
            definition(context, roles::tag(role), |context| roles::run(context, role))
        }
        Statement::Publication(statement) => {
            definition(context, publications::tag(statement), |context| {
                publications::run(context, statement)
            })
        }
        Statement::Database(it) => {
            definition(context, databases::tag(it), |context| databases::run(context, it))
        }
        Statement::Reindex(name) => done("REINDEX", maintenance::reindex(context, name.as_ref())),
        Statement::Subscription(it) => {
            definition(context, subscriptions::tag(it), |context| subscriptions::run(context, it))
        }
        Statement::Lock { tables, mode, nowait } => {
            done("LOCK TABLE", maintenance::lock(context, tables, *mode, *nowait))
        }
        Statement::Vacuum(tables) => done("VACUUM", maintenance::vacuum(context, tables)),
        Statement::Analyze(tables) => {
            done("ANALYZE", maintenance::check_tables(context, "ANALYZE", tables))
        }
        Statement::Checkpoint => {
            context.require_role(predefined::CHECKPOINT, "to execute CHECKPOINT command")?;
            done("CHECKPOINT", context.engine.checkpointer().checkpoint(&context.backend))
        }
        Statement::Set { name, values, local } => {
            done("SET", settings::set(context, name, values, *local))
        }
        Statement::Reset(name) => done("RESET", settings::reset(context, name.as_deref())),
        Statement::AlterSystem { name, values } => {
            done("ALTER SYSTEM", settings::alter_system(context, name.as_deref(), values))
        }
        Statement::Show(name) => {
            let shown = settings::show_query(context, name.as_deref())?;
            rows(context, Tag::Plain("SHOW"), shown)
        }
        Statement::Session(statement) => session::start(context, statement),
        Statement::Query(_)
        | Statement::Insert(_)
        | Statement::Update(_)
        | Statement::Delete(_)
        | Statement::Transaction(_)
        | Statement::Copy(_) => {
            Err(Error::new(SqlState::INTERNAL_ERROR, "this statement is started elsewhere"))
        }
    }
}

/// The result columns of `statement`. The statement is bound, but not run.
pub fn describe(context: &mut Context, statement: &Statement) -> Result<Option<Vec<ResultColumn>>> {
    Ok(match statement {
        Statement::Show(name) => Some(settings::show_query(context, name.as_deref())?.columns),
        Statement::Explain(inner, _) => {
            Some(explain::explain(context, inner, Default::default())?.columns)
        }
        Statement::Define(crate::ast::Definition::TableAs { query, .. }) => {
            with_snapshot(context, |context| bind::query(context, query)).map(|_| None)?
        }
        Statement::Session(statement) => session::describe(context, statement)?,
        _ => Bound::of(context, statement)?.and_then(|bound| bound.columns().map(<[_]>::to_vec)),
    })
}

fn done(tag: &'static str, result: Result<()>) -> Result<Outcome> {
    result.map(|()| Outcome { tag: Tag::Plain(tag), columns: None, rows: None })
}

fn rows(context: &mut Context, tag: Tag, Query { plan, columns }: Query) -> Result<Outcome> {
    Ok(Outcome { tag, columns: Some(columns), rows: Some(execute::start(context, plan)?) })
}

/// Binds a statement and takes its snapshot. On a primary the snapshot comes second, because
/// binding may wait for a lock and the statement must see what the holder committed. A standby
/// takes no locks, so it takes the snapshot first and binds against that snapshot's catalog.
pub fn with_snapshot<T>(
    context: &mut Context,
    bind: impl FnOnce(&mut Context) -> Result<T>,
) -> Result<T> {
    let transaction = context.transaction()?;
    if context.engine.in_recovery() {
        transaction.begin_statement();
        return bind(context);
    }
    bind(context).inspect(|_| transaction.begin_statement())
}

fn definition(
    context: &mut Context,
    tag: &'static str,
    define: impl FnOnce(&mut Context) -> Result<()>,
) -> Result<Outcome> {
    let transaction = context.transaction()?;
    transaction.require_writable(tag)?;
    transaction.begin_statement();
    done(tag, define(context))
}
