//! Check constraints. The catalog keeps their text, which a session binds when it first needs it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use wakeline_catalog::{Check, Table};
use wakeline_engine::describe_row;
use wakeline_expr::{Expr, ExprKind};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Style, Value};

use super::expr::{Binder, Clause};
use super::scope::Scope;
use crate::context::Context;
use crate::{ast, syntax};

fn bind(table: &Table, condition: &ast::Expr, style: &Style) -> Result<Expr> {
    Binder::new(&Scope::of_table(table), style)
        .condition(Clause::plain("check constraints"), condition)
}

/// The positions and names of the columns that a new check mentions.
pub fn check_columns(
    table: &Table,
    condition: &ast::Expr,
    style: &Style,
) -> Result<Vec<(usize, String)>> {
    let bound = bind(table, condition, style)?;
    let mentioned = table
        .live_columns()
        .filter(|(place, _)| bound.any(&mut |kind| *kind == ExprKind::Column(*place)));
    Ok(mentioned.map(|(place, column)| (place, column.name.clone())).collect())
}

pub fn check_condition(table: &Table, check: &Check) -> Result<Expr> {
    // Bind against the names from when the check was created. Columns may have been renamed since,
    // and other columns may now have the old names.
    let mut as_it_was = Table {
        columns: table.columns.clone(),
        ..Table::new(table.id, table.database, &table.schema, &check.table, table.space)
    };
    as_it_was.columns.iter_mut().for_each(|column| column.dropped = true);
    for (place, name) in &check.columns {
        as_it_was.columns[*place].name = name.clone();
        as_it_was.columns[*place].dropped = false;
    }
    bind(&as_it_was, &syntax::parse_expression(&check.text)?, &Style::new(&check.time_zone)?)
}

/// Binds the text of a default or a check, only to print it.
pub fn stored_expression(table: Option<&Table>, text: &str, style: &Style) -> Result<Expr> {
    let scope = table.map(Scope::of_table).unwrap_or_default();
    let expr = syntax::parse_expression(text)?;
    Binder::new(&scope, style).bind(Clause::plain("stored expressions"), &expr)
}

/// A table's check constraints, bound and ready to evaluate.
#[derive(Clone)]
pub struct Checks {
    table: Arc<Table>,
    conditions: Rc<[Expr]>,
}

/// A cache of the bound check constraints of the tables that a session has written to.
#[derive(Default)]
pub struct KnownChecks(BTreeMap<Oid, Checks>);

impl KnownChecks {
    const TABLES_MAX: usize = 256;

    pub fn of(&mut self, table: &Arc<Table>) -> Result<Checks> {
        if let Some(known) = self.0.get(&table.id).filter(|it| Arc::ptr_eq(&it.table, table)) {
            return Ok(known.clone());
        }
        if self.0.len() == KnownChecks::TABLES_MAX {
            self.0.clear();
        }
        Checks::of(table).inspect(|checks| _ = self.0.insert(table.id, checks.clone()))
    }
}

impl Checks {
    pub fn of(table: &Arc<Table>) -> Result<Checks> {
        let conditions = table.checks.iter().map(|check| check_condition(table, check));
        Ok(Checks { table: table.clone(), conditions: conditions.collect::<Result<_>>()? })
    }

    /// Fails if `row` violates a check constraint. A condition that evaluates to null passes.
    pub fn verify(&self, context: &mut Context, row: &[Value]) -> Result<()> {
        for (check, condition) in self.table.checks.iter().zip(&*self.conditions) {
            if condition.eval(row, context)? == Value::Bool(false) {
                let Table { schema, name, .. } = &*self.table;
                let message = format!(
                    "new row for relation \"{name}\" violates check constraint \"{}\"",
                    check.name
                );
                return Err(Error::new(SqlState::CHECK_VIOLATION, message)
                    .detail(describe_row(&self.table, row))
                    .constraint(schema, name, &check.name));
            }
        }
        Ok(())
    }
}
