//! The steps of the extended query protocol: prepare, bind, execute, and sync.
//!
//! Outside a transaction block, everything between two syncs is one transaction. After an error
//! from any step, the caller must call [`Session::fail_transaction`].

use std::rc::Rc;

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::{Session, drain, send_notices, timed, timed_commit_wait};
use crate::ast::{Location, Statement};
use crate::command::{self, Outcome};
use crate::context::Context;
use crate::execute::{self, Row};
use crate::output::Format;
use crate::portal::Portal;
use crate::prepared::{self, Prepared};
use crate::{Output, copy, syntax};

/// A parameter as the client sent it. A null has no bytes.
pub type Argument<'a> = (Format, Option<&'a [u8]>);

/// How far [`Session::execute`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Complete,
    /// The portal reached the row limit, and can be executed again to continue.
    Suspended,
}

impl Session {
    /// Handles Parse. Parameter types that `declared` omits, or gives as `unknown`, are inferred.
    pub fn prepare(&mut self, name: &str, text: &str, declared: &[Type]) -> Result<()> {
        self.become_active(&syntax::shown(text));
        if name.is_empty() {
            self.context.prepared.remove(name);
        }
        let prepared = self.analyze(text, declared);
        let prepared = prepared.map_err(|error| Location::count_characters(error, text))?;
        self.context.prepared.add(name, prepared)
    }

    pub fn prepared(&self, name: &str) -> Result<Rc<Prepared>> {
        self.context.prepared.get(name)
    }

    pub fn portal(&self, name: &str) -> Result<Rc<Portal>> {
        self.context.portals.get("portal", name)
    }

    pub fn close_prepared(&mut self, name: &str) {
        self.context.prepared.remove(name);
    }

    pub fn close_portal(&mut self, name: &str) {
        self.context.portals.close(name);
    }

    /// Handles Bind, which creates the portal `name`. `formats` are the result formats, which
    /// [`Format::spread`] expands.
    pub fn bind(
        &mut self,
        name: &str,
        statement_name: &str,
        arguments: &[Argument],
        formats: &[Format],
    ) -> Result<()> {
        let source = self.prepared(statement_name)?;
        self.become_active(&source.shown);
        let given = arguments.len();
        let wanted = source.parameter_types.len();
        if given != wanted {
            let message = format!(
                "bind message supplies {given} parameters, \
                 but prepared statement \"{statement_name}\" requires {wanted}"
            );
            return Err(Error::new(SqlState::PROTOCOL_VIOLATION, message));
        }
        let Session { context, block } = self;
        block.admit(context, source.statement.as_deref())?;
        context.follow_settings();
        if name.is_empty() {
            context.portals.close(name);
        }
        timed(context, |context| make_portal(context, name, &source, arguments, formats))
            .map_err(|error| locate(error, &source))
    }

    /// Handles Execute. Sends the portal's rows without a description, and its tag if it completes.
    pub fn execute(
        &mut self,
        portal: &Portal,
        limit: Option<u64>,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        if let Some(source) = &portal.source {
            self.become_active(&source.shown);
            if source.statement.is_none() {
                return output.empty_query().map(|()| Progress::Complete);
            }
        }
        let tag = self.advance(portal, limit, output);
        if portal.source.is_some() {
            self.log_if_slow();
        }
        send_notices(&mut self.context, output)?;
        match (tag, &portal.source) {
            (Ok(Some(tag)), _) => output.complete(&tag).map(|()| Progress::Complete),
            (Ok(None), _) => Ok(Progress::Suspended),
            (Err(error), Some(source)) => Err(locate(error, source)),
            (Err(error), None) => Err(error),
        }
    }

    /// Handles Sync, which commits unless an explicit transaction block is open.
    pub fn sync(&mut self, output: &mut dyn Output) -> Result<()> {
        let wait = output.commit_wait();
        self.block.deferring(wait, output, |block| block.end_query(&mut self.context))?;
        self.become_idle();
        send_notices(&mut self.context, output)
    }

    fn analyze(&mut self, text: &str, declared: &[Type]) -> Result<Prepared> {
        let mut statements = syntax::parse(text)?;
        if statements.len() > 1 {
            let message = "cannot insert multiple commands into a prepared statement";
            return Err(Error::new(SqlState::SYNTAX_ERROR, message));
        }
        let Session { context, block } = self;
        let statement = statements.pop();
        block.admit(context, statement.as_ref())?;
        context.follow_settings();
        timed(context, |context| Prepared::new(context, text, statement.map(Rc::new), declared))
    }

    /// Runs the portal for up to `limit` rows. Returns the tag, or `None` if it is suspended.
    fn advance(
        &mut self,
        portal: &Portal,
        limit: Option<u64>,
        output: &mut dyn Output,
    ) -> Result<Option<String>> {
        let Session { context, block } = self;
        let statement = portal.source.as_ref().and_then(|source| source.statement.as_deref());
        context.backend.check()?;
        let tag = match portal.source.as_ref().zip(statement).zip(portal.take_arguments()) {
            None => {
                block.admit_work(context)?;
                timed(context, |context| send_rows(context, portal, limit, output))?
            }
            Some(((source, statement), arguments)) => {
                block.begin_statement(context, statement, false)?;
                context.follow_settings();
                if let Statement::Transaction(control) = statement {
                    let wait = timed_commit_wait(context, output);
                    let tag =
                        block.deferring(wait, output, |block| block.control(context, control))?;
                    return Ok(Some(tag.to_owned()));
                }
                timed(context, |context| {
                    if let Statement::Copy(statement) = statement {
                        return copy::run(context, statement, output.copy_link()?).map(Some);
                    }
                    let columns = portal.columns.as_deref();
                    let outcome =
                        prepared::start(context, (source, statement), arguments, columns)?;
                    finish(context, portal, outcome, limit, output)
                })?
            }
        };
        block.end_execute(context, statement)?;
        Ok(tag)
    }
}

fn locate(error: Error, source: &Prepared) -> Error {
    match &*source.text {
        "" => error.without_position(),
        text => Location::count_characters(error, text),
    }
}

/// Creates a portal. A read-only query starts here, so it takes its snapshot at Bind. Any other
/// statement starts at Execute.
fn make_portal(
    context: &mut Context,
    name: &str,
    source: &Rc<Prepared>,
    arguments: &[Argument],
    formats: &[Format],
) -> Result<()> {
    let mut values = Vec::with_capacity(arguments.len());
    for (place, (&(format, bytes), &ty)) in
        arguments.iter().zip(&source.parameter_types).enumerate()
    {
        let value = context.read_value(ty, format, context.style.encoding, bytes);
        let value = value.map_err(|error| error.context(format!("parameter ${}", place + 1)))?;
        values.push(Expr::constant(value, ty));
    }
    let columns = match source.statement.as_deref() {
        // Describe `FETCH` and `EXECUTE` again, since the name may now refer to another cursor or
        // prepared statement.
        Some(statement @ Statement::Session(_)) if arguments.is_empty() => {
            command::describe(context, statement)?
        }
        _ => source.columns.clone(),
    };
    let formats = match &columns {
        Some(columns) => Format::spread(formats, columns.len(), "result")?,
        None => Vec::new(),
    };
    let portal = Portal::bound(name, source.clone(), values.into(), columns, formats);
    let portal = context.portals.add(portal)?;
    if let Some(query) = source.statement.as_deref().filter(|statement| statement.only_reads())
        && let Some(arguments) = portal.take_arguments()
    {
        let outcome =
            prepared::start(context, (source, query), arguments, portal.columns.as_deref())?;
        portal.open_query(context, outcome)?;
    }
    Ok(())
}

/// Runs a statement that is not a read-only query. All of its work is done at once, however few
/// rows the client asks for.
fn finish(
    context: &mut Context,
    portal: &Portal,
    outcome: Outcome,
    limit: Option<u64>,
    output: &mut dyn Output,
) -> Result<Option<String>> {
    match outcome {
        Outcome { tag, columns: Some(_), rows: Some(rows) } => {
            let rows = match limit {
                Some(_) => execute::materialize(context, rows)?,
                None => rows,
            };
            portal.open(tag, rows);
            send_rows(context, portal, limit, output)
        }
        outcome => drain(context, outcome, output).map(Some),
    }
}

fn send_rows(
    context: &mut Context,
    portal: &Portal,
    limit: Option<u64>,
    output: &mut dyn Output,
) -> Result<Option<String>> {
    let mut row = Row::new();
    let mut count = 0;
    while limit != Some(count) {
        if !portal.next(context, &mut row)? {
            return Ok(Some(portal.tag()?.with_count(count)));
        }
        count += 1;
        send_notices(context, output)?;
        output.row(&row, &context.style)?;
    }
    Ok(None)
}
