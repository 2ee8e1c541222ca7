//! Prepared statements. The protocol's Parse message and SQL's `PREPARE` share one namespace.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::HashMap;
use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use crate::ast::Statement;
use crate::bind::Parameters;
use crate::command::{self, Outcome};
use crate::context::Context;
use crate::output::ResultColumn;
use crate::syntax;
use crate::template::Template;

const PREPARED_MAX: usize = 100_000;

pub struct Prepared {
    /// The query text. It is empty for SQL's `PREPARE`, so errors from those have no position.
    pub(crate) text: Box<str>,
    /// The text as `pg_stat_activity` shows it.
    pub(crate) shown: Box<str>,
    /// `None` for an empty query.
    pub(crate) statement: Option<Rc<Statement>>,
    pub parameter_types: Vec<Type>,
    pub columns: Option<Vec<ResultColumn>>,
    template: Cell<Template>,
}

impl Prepared {
    pub(crate) fn new(
        context: &mut Context,
        text: &str,
        statement: Option<Rc<Statement>>,
        declared: &[Type],
    ) -> Result<Prepared> {
        let parameters = Parameters::inferring(declared);
        let columns = match &statement {
            Some(statement) => context.with_parameters(parameters.clone(), |context| {
                command::describe(context, statement)
            })?,
            None => None,
        };
        let parameter_types = parameters.inferred()?;
        let shown = syntax::shown(text).into();
        let text = text.into();
        let template = Cell::default();
        Ok(Prepared { text, shown, statement, parameter_types, columns, template })
    }
}

/// Starts the `statement` of `prepared`. Fails if the result types differ from `columns`, which the
/// client was told to expect.
pub fn start(
    context: &mut Context,
    (prepared, statement): (&Prepared, &Statement),
    arguments: Rc<[Expr]>,
    columns: Option<&[ResultColumn]>,
) -> Result<Outcome> {
    let mut template = prepared.template.take();
    let filled = template.fill(context, statement, &arguments);
    prepared.template.set(template);
    let outcome = match filled? {
        Some(bound) => bound.start(context)?,
        None => context.with_parameters(Parameters::Given(arguments), |context| {
            command::start(context, statement)
        })?,
    };
    require_same_types(columns, outcome.columns.as_deref())?;
    Ok(outcome)
}

pub fn require_same_types(
    expected: Option<&[ResultColumn]>,
    found: Option<&[ResultColumn]>,
) -> Result<()> {
    let (expected, found) = (expected.unwrap_or(&[]), found.unwrap_or(&[]));
    if !expected.iter().map(|column| column.ty).eq(found.iter().map(|column| column.ty)) {
        let message = "cached plan must not change result type";
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message)
            .routine("RevalidateCachedQuery")
            .hint("A table has changed. Prepare the statement again."));
    }
    Ok(())
}

#[derive(Default)]
pub struct PreparedStatements(HashMap<String, Rc<Prepared>>);

impl PreparedStatements {
    pub fn add(&mut self, name: &str, prepared: Prepared) -> Result<()> {
        if self.0.contains_key(name) {
            let message = format!("prepared statement \"{name}\" already exists");
            return Err(Error::new(SqlState::DUPLICATE_PREPARED_STATEMENT, message));
        }
        if self.0.len() >= PREPARED_MAX && !name.is_empty() {
            let message = format!("a session can have at most {PREPARED_MAX} prepared statements");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Deallocate those that are no longer needed."));
        }
        self.0.insert(name.to_owned(), Rc::new(prepared));
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<Rc<Prepared>> {
        self.0.get(name).cloned().ok_or_else(|| {
            let message = match name {
                "" => "unnamed prepared statement does not exist".into(),
                _ => format!("prepared statement \"{name}\" does not exist"),
            };
            Error::new(SqlState::INVALID_SQL_STATEMENT_NAME, message)
        })
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn remove_named(&mut self) {
        self.0.retain(|name, _| name.is_empty());
    }
}
