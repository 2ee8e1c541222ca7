//! Binding subqueries, and the column references that may refer to an outer query.

use std::rc::Rc;

use wakeline_catalog::{Address, Part};
use wakeline_expr::{Comparison, Expr, ExprKind, Nested, resolve_operator};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::collation::Collation;
use super::expr::{Binder, Clause};
use super::notes::ColumnReference;
use super::query::locked_query;
use super::scope::{Scope, ScopeColumn};
use crate::ast;
use crate::output::ResultColumn;
use crate::plan::{Planner, Query, Subquery, SubqueryKind};

/// The name and the value of one of the columns that `*` stands for, and how to refer to it.
pub(super) type Expanded = (String, Expr, Option<ColumnReference>);

/// Fails if a column's table is qualified by a schema that is not its own.
fn check_qualifier(scope: &Scope, schema: Option<&str>, table: Option<&str>) -> Result<()> {
    match schema.zip(table) {
        Some((schema, table)) if !scope.is_in_schema(table, schema) => {
            let message = format!("invalid reference to FROM-clause entry for table \"{table}\"");
            Err(Error::new(SqlState::UNDEFINED_TABLE, message))
        }
        _ => Ok(()),
    }
}

impl<'a> Binder<'a> {
    /// The nearest scope that passes `test`, or else this query's own. The function makes a value of
    /// that scope usable in this query.
    fn scope_where<T: Fn(&Scope) -> bool>(
        &self,
        test: T,
    ) -> (&'a Scope, impl Fn(Expr) -> Expr + use<'a, T>) {
        let nesting = self.nesting.filter(|_| !test(self.scope));
        let outer = nesting.and_then(|nesting| Some((nesting, nesting.frame_where(test)?)));
        let import = move |value| match outer {
            Some((nesting, frame)) => nesting.capture(frame, value),
            None => value,
        };
        (outer.map_or(self.scope, |(_, frame)| frame.scope), import)
    }

    /// Binds the column reference `written`. A name that no column has may be that of a table.
    pub(super) fn column(
        &self,
        written: &ast::Expr,
        [schema, table]: [Option<&str>; 2],
        name: &str,
    ) -> Result<Expr> {
        let (scope, import) = self.scope_where(|scope| scope.claims(table, name));
        if !scope.claims(table, name) {
            self.refuse_row_version(table.unwrap_or(name))?;
        }
        check_qualifier(scope, schema, table)?;
        let value = match scope.column(table, name) {
            Err(missing) if table.is_none() && missing.code == SqlState::UNDEFINED_COLUMN => {
                let has_table = |scope: &Scope| scope.table(name).is_some();
                return match has_table(self.scope_where(has_table).0) {
                    true => self.whole_row(name),
                    false => Err(missing),
                };
            }
            found => found?,
        };
        self.note_collation(Collation::implicit(scope.is_collated_c(&value)));
        if let Some(mut reference) = self.noted(scope, name, &value) {
            reference.table = table.map(str::to_owned).or(reference.table);
            self.take_note(|notes| notes.columns.set(written, reference));
        }
        Ok(import(value))
    }

    pub(super) fn whole_row(&self, table: &str) -> Result<Expr> {
        self.refuse_row_version(table)?;
        let (scope, import) = self.scope_where(|scope| scope.table(table).is_some());
        scope.whole_row(table).map(import)
    }

    /// Fails if `table` is `old` or `new` of a `RETURNING` list.
    fn refuse_row_version(&self, table: &str) -> Result<()> {
        if self.clause.name == Clause::RETURNING.name
            && matches!(table, "old" | "new")
            && self.scope.table(table).is_none()
        {
            return Err(Error::unsupported("OLD or NEW in RETURNING")
                .hint("Without a qualifier, a column has the value that the row was left with."));
        }
        Ok(())
    }

    /// If notes are being taken, notes that a column is used, and returns how to name it.
    fn noted(&self, scope: &Scope, name: &str, value: &Expr) -> Option<ColumnReference> {
        let used =
            scope.origin_of(value).map(|(object, at)| Address { object, part: Part::Column(at) });
        self.notes?.borrow_mut().uses.extend(used);
        Some(scope.reference_to(name, value))
    }

    /// The names and values of `*` or `table.*`, and if notes are being taken, how to name each.
    pub(super) fn star(&self, schema: Option<&str>, table: Option<&str>) -> Result<Vec<Expanded>> {
        if table.is_none() && self.scope.is_empty() {
            let message = "SELECT * with no tables specified is not valid";
            return Err(Error::new(SqlState::SYNTAX_ERROR, message));
        }
        table.map_or(Ok(()), |table| self.refuse_row_version(table))?;
        let (scope, import) =
            self.scope_where(|it| table.is_none_or(|name| it.table(name).is_some()));
        check_qualifier(scope, schema, table)?;
        let expand = |ScopeColumn { name, value }: &ScopeColumn| {
            (name.clone(), import(value.clone()), self.noted(scope, name, value))
        };
        Ok(scope.all(table)?.iter().map(expand).collect())
    }

    /// The names and values of the fields of `record`, as far as they are known.
    pub(super) fn fields(&self, record: &Expr) -> Vec<(String, Expr)> {
        if let Some(fields) = record.named_fields() {
            return fields
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value.clone()))
                .collect();
        }
        let field = |(place, &(name, ty)): (usize, &(&str, Type))| {
            (name.to_owned(), Expr { kind: ExprKind::Field(record.clone().into(), place), ty })
        };
        self.fields_of(record).iter().enumerate().map(field).collect()
    }

    /// The names and values of `(record).*`.
    pub(super) fn spread(&mut self, clause: Clause, record: &ast::Expr) -> Result<Vec<Expanded>> {
        let record = self.bind(clause, record)?;
        let fields = self.fields(&record);
        if fields.is_empty() {
            let message = format!("a value of type {} has no named fields", record.ty);
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
        }
        Ok(fields.into_iter().map(|(name, value)| (name, value, None)).collect())
    }

    pub(super) fn subquery(&mut self, form: &ast::Subquery, query: &ast::Query) -> Result<Expr> {
        let Some(nesting) = self.nesting else { return Err(Error::unsupported("a subquery here")) };
        let bind =
            || nesting.with_outer_scope(self.scope, |inner| locked_query(inner, query, &[], None));
        let ((bound, dependencies), is_volatile) =
            nesting.with_volatility(|| nesting.with_dependencies(bind))?;
        let (Query { plan, columns }, correlation) = bound;
        self.note_collation(Collation::implicit(columns.iter().any(|it| it.source.is_collated_c)));
        let (kind, mut operands, ty) = match form {
            ast::Subquery::Exists => (SubqueryKind::Exists, Vec::new(), Type::Bool),
            ast::Subquery::Scalar => (SubqueryKind::Scalar, Vec::new(), only_column(&columns)?),
            ast::Subquery::Array => {
                let item = only_column(&columns)?;
                match (item.element(), item.array()) {
                    (Some(_), _) => (SubqueryKind::NestedArray, Vec::new(), item),
                    (None, Some(array)) => (SubqueryKind::Array, Vec::new(), array),
                    _ => return Err(Error::unsupported(format_args!("an array of {item}"))),
                }
            }
            ast::Subquery::Compared { operand, symbol, all } => {
                let operands = match &operand.kind {
                    ast::ExprKind::Composite(ast::Composite::Row, fields) => &fields[..],
                    _ => std::slice::from_ref(&**operand),
                };
                let operands =
                    operands.iter().map(|each| self.expr(each)).collect::<Result<_>>()?;
                let (test, operands) = self.row_test(operands, symbol, &columns)?;
                (SubqueryKind::Any(test.negated_if(*all)), operands, Type::Bool)
            }
        };
        let planner = Planner::new(self.context);
        let subquery = planner.subquery(
            (plan, columns.len()),
            kind,
            operands.len(),
            &correlation,
            (dependencies, is_volatile),
        )?;
        operands.extend(correlation.values);
        let bound = Expr { kind: ExprKind::Subquery(Nested(Rc::new(subquery)), operands), ty };
        // `ALL` is evaluated as `NOT ANY` of the negated test.
        Ok(bound.negated_if(matches!(form, ast::Subquery::Compared { all: true, .. })))
    }

    /// Builds the comparison for `ANY` or `ALL`. Its input row holds a row of the subquery followed
    /// by the operands, which are returned with it.
    fn row_test(
        &self,
        operands: Vec<Expr>,
        symbol: &str,
        columns: &[ResultColumn],
    ) -> Result<(Expr, Vec<Expr>)> {
        if operands.len() != columns.len() {
            let amount = if operands.len() < columns.len() { "many" } else { "few" };
            let message = format!("subquery has too {amount} columns");
            return Err(Error::new(SqlState::SYNTAX_ERROR, message));
        }
        let mut tests = Vec::new();
        let mut passed = Vec::new();
        for (place, (operand, column)) in operands.into_iter().zip(columns).enumerate() {
            // An untyped literal stays inside the comparison, so that it takes its type from there.
            let left = match operand.ty {
                Type::Unknown => operand,
                ty => Expr::column(columns.len() + super::expr::intern(&mut passed, operand), ty),
            };
            let right = Expr::column(place, column.ty);
            let test = match Comparison::from_symbol(symbol) {
                Some(comparison) => left.compare(comparison, right, self.style)?,
                None => resolve_operator(symbol, vec![left, right], self.style)?,
            };
            tests.push(test.argument_of("ANY or ALL", Type::Bool, self.style)?);
        }
        let test = match symbol {
            _ if tests.len() == 1 => tests.remove(0),
            "=" => Expr::boolean(ExprKind::And(tests)),
            "<>" => Expr::boolean(ExprKind::Or(tests)),
            _ => return Err(Error::unsupported("ordering a row against a subquery")),
        };
        Ok((test, passed))
    }
}

/// Whether `expr` depends on the row of an enclosing query, directly or through a subquery.
pub(super) fn reads_enclosing_row(expr: &Expr) -> bool {
    expr.any(&mut |kind| match kind {
        ExprKind::Outer(..) => true,
        ExprKind::Subquery(Nested(query), _) => {
            query.downcast_ref::<Subquery>().is_some_and(|query| !query.dependencies.0.is_empty())
        }
        _ => false,
    })
}

fn only_column(columns: &[ResultColumn]) -> Result<Type> {
    match columns {
        [column] => Ok(column.ty),
        _ => Err(Error::new(SqlState::SYNTAX_ERROR, "subquery must return only one column")),
    }
}
