//! A query, `INSERT`, `UPDATE` or `DELETE` that is planned, and has its locks and its snapshot.

use wakeline_types::Result;

use super::{Outcome, Tag, rows, with_snapshot};
use crate::ast::Statement;
use crate::context::Context;
use crate::output::ResultColumn;
use crate::plan::{Action, Change, Query};
use crate::{bind, execute};

#[derive(Clone)]
pub enum Bound {
    Query(Query),
    Change(Box<Change>),
}

impl Bound {
    /// Binds a query, `INSERT`, `UPDATE` or `DELETE`. Returns `None` for any other statement.
    pub fn of(context: &mut Context, statement: &Statement) -> Result<Option<Bound>> {
        let change = match statement {
            Statement::Query(query) => {
                let query = with_snapshot(context, |context| bind::query(context, query))?;
                return Ok(Some(Bound::Query(query)));
            }
            Statement::Insert(it) => with_snapshot(context, |context| bind::insert(context, it)),
            Statement::Update(it) => with_snapshot(context, |context| bind::update(context, it)),
            Statement::Delete(it) => with_snapshot(context, |context| bind::delete(context, it)),
            _ => return Ok(None),
        };
        Ok(Some(Bound::Change(change?.into())))
    }

    pub fn columns(&self) -> Option<&[ResultColumn]> {
        match self {
            Bound::Query(query) => Some(&query.columns),
            Bound::Change(change) => change.returning.as_ref().map(|(columns, _)| &columns[..]),
        }
    }

    pub fn start(self, context: &mut Context) -> Result<Outcome> {
        let Change { table, action, returning, nested } = match self {
            Bound::Query(query) => return rows(context, Tag::Counted("SELECT"), query),
            Bound::Change(change) => *change,
        };
        let (verb, tag) = match action {
            // The zero in the tag is where old versions of PostgreSQL put the inserted row's OID.
            Action::Insert(_) | Action::Upsert(_) => ("INSERT", "INSERT 0"),
            Action::Update { .. } => ("UPDATE", "UPDATE"),
            Action::Delete(_) => ("DELETE", "DELETE"),
        };
        context.transaction()?.require_writable(verb)?;
        let (columns, outputs) = returning.unzip();
        let rows = execute::start_change(context, table, action, outputs.unwrap_or_default())?;
        let rows = execute::completing(context, rows, nested)?;
        Ok(Outcome { tag: Tag::Counted(tag), columns, rows: Some(rows) })
    }
}
