//! The expressions and queries that the catalog keeps as text.
//!
//! Stored text names every object with its schema, and has its literals in forms that no setting
//! affects. So it means the same in every session that binds it again.

use std::cell::RefCell;

use wakeline_catalog::{Address, Column, ColumnDefault, Computed, Formula, Table};
use wakeline_expr::{Coercion, Expr, ExprKind, StoredExpr};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use super::change::assigned;
use super::expr::{Binder, Clause};
use super::nesting::{Nesting, Reader};
use super::notes::Notes;
use super::purity::is_immutable;
use super::query::query_for;
use super::scope::Scope;
use super::types::fold_labels;
use crate::context::Context;
use crate::output::ResultColumn;
use crate::plan::columns_of;
use crate::print::{Layout, Printer, Spelling};
use crate::{ast, syntax};

/// The expression of a formula, the table that it reads and what is done with its value.
#[derive(Clone, Copy)]
pub struct RowExpression<'a> {
    pub table: &'a Table,
    pub clause: &'static str,
    /// The type that a literal takes if it is the whole expression.
    pub wanted: Type,
}

impl<'a> RowExpression<'a> {
    pub fn check(table: &'a Table) -> Self {
        RowExpression { table, clause: "check constraints", wanted: Type::Bool }
    }

    pub fn index_key(table: &'a Table) -> Self {
        RowExpression { table, clause: "index expressions", wanted: Type::Text }
    }

    pub fn index_predicate(table: &'a Table) -> Self {
        RowExpression { table, clause: "index predicates", wanted: Type::Bool }
    }

    pub fn value_of(table: &'a Table, column: &Column) -> Self {
        RowExpression { table, clause: "column generation expressions", wanted: column.ty }
    }

    fn bind(
        self,
        context: &Context,
        (scope, style): (&Scope, &Style),
        expr: &ast::Expr,
        notes: Option<&RefCell<Notes>>,
    ) -> Result<Expr> {
        let mut binder = Binder::new(context, scope);
        (binder.style, binder.notes) = (style, notes);
        let mut bound = match (binder.bind(Clause::plain(self.clause), expr)?, self.wanted) {
            (bound, Type::Bool) => bound.argument_of(self.clause, Type::Bool, style)?,
            (bound, wanted) if bound.ty == Type::Unknown => {
                bound.cast(wanted, Coercion::Assignment, style)?
            }
            (bound, _) => bound,
        };
        fold_labels(context, &mut bound).map(|()| bound)
    }

    /// Binds an expression of the statement that is running.
    pub fn bind_written(self, context: &Context, expr: &ast::Expr) -> Result<Expr> {
        self.bind(context, (&Scope::of_table(self.table), &context.style), expr, None)
    }

    /// The formula for an expression that a statement has given.
    pub fn formula(self, context: &Context, expr: &ast::Expr) -> Result<Formula> {
        let inputs = (&Scope::of_table(self.table), &context.style);
        let formula = self.write(context, inputs, expr, Spelling::STORED)?;
        self.load(context, &formula).map(|_| formula)
    }

    fn write(
        self,
        context: &Context,
        inputs: (&Scope, &Style),
        expr: &ast::Expr,
        spelling: Spelling,
    ) -> Result<Formula> {
        let notes = RefCell::default();
        let bound = self.bind(context, inputs, expr, Some(&notes))?;
        let printer = Printer::new(context, notes.into_inner(), spelling, inputs.1)?;
        let printer = printer.over(self.table);
        let text = printer.whole(expr, self.wanted)?;
        let mut positions = columns_of([&bound]);
        positions.sort_unstable();
        positions.dedup();
        let named = |position: usize| (position, self.table.columns[position].name.clone());
        Ok(Formula {
            text,
            columns: positions.into_iter().map(named).collect(),
            table: self.table.name.clone(),
            time_zone: "UTC".to_owned(),
            uses: printer.into_uses().filter(|used| used.object != self.table.id).collect(),
        })
    }

    /// The names and the time zone from when `formula` was stored. Columns may have been renamed
    /// since, and other columns may now have the old names.
    fn inputs_of(self, context: &Context, formula: &Formula) -> Result<(Scope, Style)> {
        let Table { id, database, schema, space, columns, .. } = self.table;
        let mut as_it_was = Table::new(*id, *database, schema, &formula.table, *space);
        let hidden = |column: &Column| Column {
            dropped: true,
            collation: column.collation.clone(),
            ..Column::new("", column.ty)
        };
        as_it_was.columns = columns.iter().map(hidden).collect();
        for (place, name) in &formula.columns {
            as_it_was.columns[*place].name = name.clone();
            as_it_was.columns[*place].dropped = false;
        }
        let style = Style { casing: context.style.casing, ..Style::new(&formula.time_zone)? };
        Ok((Scope::of_table(&as_it_was), style))
    }

    pub fn load(self, context: &Context, formula: &Formula) -> Result<Expr> {
        let (scope, style) = self.inputs_of(context, formula)?;
        let bound = syntax::parse_expression(&formula.text)
            .and_then(|expr| self.bind(context, (&scope, &style), &expr, None));
        bound.map_err(Error::without_position)
    }

    /// `formula` with another spelling, and with the names that the table's columns have now.
    pub fn respelt(
        self,
        context: &Context,
        formula: &Formula,
        spelling: Spelling,
    ) -> Result<Formula> {
        let (scope, style) = self.inputs_of(context, formula)?;
        let expr = syntax::parse_expression(&formula.text)?;
        self.write(context, (&scope, &style), &expr, spelling).map_err(Error::without_position)
    }

    /// Prints an expression of this session's for it to read.
    pub fn show(self, context: &Context, expr: &ast::Expr, layout: Layout) -> Result<String> {
        let inputs = (&Scope::of_table(self.table), &context.style);
        Ok(self.write(context, inputs, expr, Spelling::shown(layout))?.text)
    }

    /// Compiles a formula of an index, which the engine evaluates.
    pub fn compile(self, context: &Context, formula: Formula) -> Result<Computed> {
        let bound = self.load(context, &formula)?;
        if !is_immutable(&bound) {
            let place = self.clause.trim_end_matches('s');
            let message = format!("functions in {place} must be marked IMMUTABLE");
            return Err(Error::new(SqlState::INVALID_OBJECT_DEFINITION, message).hint(
                "Its value may depend only on the row, and not on the time or on a setting.",
            ));
        }
        Ok(Computed { compiled: StoredExpr::new(&bound)?, formula })
    }
}

/// A table whose one column is the value of a domain, for its checks to read.
pub fn domain_table(value: &Column) -> Table {
    Table { columns: vec![value.clone()], ..Table::new(Oid(0), Oid(0), "", "", Oid(0)) }
}

fn bind_default(
    context: &Context,
    default: &ast::Expr,
    notes: Option<&RefCell<Notes>>,
) -> Result<Expr> {
    let nothing = Scope::default();
    let mut binder = Binder::new(context, &nothing);
    binder.notes = notes;
    binder.bind(Clause::plain("DEFAULT expressions"), default).map_err(|error| match error.code {
        SqlState::UNDEFINED_COLUMN => {
            let message = "cannot use column reference in DEFAULT expression";
            default.at.mark(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message))
        }
        _ => error,
    })
}

/// Binds the stored text of the default of `column`.
pub(super) fn load_default(context: &Context, column: &Column, text: &str) -> Result<Expr> {
    assigned(bind_default(context, &syntax::parse_expression(text)?, None)?, column, &context.style)
}

/// The text of `default` as the default of `column`, and the objects that it names.
pub fn spell_default(
    context: &Context,
    column: &Column,
    default: &ast::Expr,
    spelling: Spelling,
) -> Result<(String, Vec<Address>)> {
    let notes = RefCell::default();
    let bound = bind_default(context, default, Some(&notes))?;
    fold_labels(context, &mut assigned(bound, column, &context.style)?)?;
    let printer = Printer::new(context, notes.into_inner(), spelling, &context.style)?;
    Ok((printer.whole(default, column.ty)?, printer.into_uses().collect()))
}

/// Gives `column` the default that a statement has written, or none.
pub fn set_default(
    context: &Context,
    column: &mut Column,
    default: Option<&ast::Expr>,
) -> Result<()> {
    (column.default, column.default_uses) = (None, Vec::new());
    let Some(default) = default else { return Ok(()) };
    let (text, uses) = spell_default(context, column, default, Spelling::STORED)?;
    let bound = bind_default(context, &syntax::parse_expression(&text)?, None)?;
    match (&bound.kind, &uses[..]) {
        // PostgreSQL keeps a null default only if the column has a domain or a type modifier.
        (ExprKind::Constant(Value::Null), _)
            if column.domain.is_none() && column.typmod == wakeline_value::Typmod::NONE => {}
        (ExprKind::External(_, signature, arguments), [sequence])
            if signature.name == "nextval" && is_named_by_literal(&arguments[0]) =>
        {
            crate::functions::find_sequence(context, &Value::Int(sequence.object.0.into()))?;
            column.default = Some(ColumnDefault::Sequence(sequence.object));
        }
        _ => (column.default, column.default_uses) = (Some(ColumnDefault::Expression(text)), uses),
    }
    Ok(())
}

fn is_named_by_literal(relation: &Expr) -> bool {
    !relation.any(&mut |kind| !matches!(kind, ExprKind::Cast(..) | ExprKind::Constant(_)))
}

/// The query of a view.
pub struct SpeltQuery {
    pub text: String,
    pub uses: Vec<Address>,
    pub columns: Vec<ResultColumn>,
}

/// Binds `query` without asking for any privilege, and prints it with `names` for its first columns.
pub fn spell_query(
    context: &Context,
    query: &ast::Query,
    names: &[String],
    spelling: Spelling,
) -> Result<SpeltQuery> {
    let notes = RefCell::default();
    let (bound, changes) = Nesting::top(context, |top| {
        query_for(Nesting { notes: Some(&notes), reader: Reader::Nobody, ..top }, query, &[])
    })?;
    if !changes.is_empty() {
        let message = "views must not contain data-modifying statements in WITH";
        return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
    }
    let printer = Printer::new(context, notes.into_inner(), spelling, &context.style)?;
    let text = printer.view(query, names)?;
    Ok(SpeltQuery { text, uses: printer.into_uses().collect(), columns: bound.columns })
}
