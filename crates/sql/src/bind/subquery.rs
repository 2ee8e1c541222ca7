//! Binding subqueries, and the column references that may refer to an outer query.

use std::rc::Rc;

use wakeline_expr::{Comparison, Expr, ExprKind, Nested, resolve_operator};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::expr::{Binder, Clause};
use super::query::query_for;
use crate::ast;
use crate::output::ResultColumn;
use crate::plan::{Correlation, Query, Subquery, SubqueryKind};

impl Binder<'_> {
    pub(super) fn column(&self, table: Option<&str>, name: &str) -> Result<Expr> {
        let nesting = self.nesting.filter(|_| !self.scope.claims(table, name));
        let outer = nesting.and_then(|nesting| nesting.outer_column(table, name));
        outer.unwrap_or_else(|| self.scope.column(table, name))
    }

    /// The names and values of `*` or `table.*`.
    pub(super) fn star(&self, table: Option<&str>) -> Result<Vec<(String, Expr)>> {
        if table.is_none() && self.scope.is_empty() {
            let message = "SELECT * with no tables specified is not valid";
            return Err(Error::new(SqlState::SYNTAX_ERROR, message));
        }
        match self.scope.all(table) {
            Ok(all) => Ok(all.iter().map(|each| (each.name.clone(), each.value.clone())).collect()),
            Err(error) => {
                self.nesting.zip(table).and_then(|(at, table)| at.outer_table(table)).ok_or(error)
            }
        }
    }

    /// The names and values of `(record).*`.
    pub(super) fn spread(
        &mut self,
        clause: Clause,
        record: &ast::Expr,
    ) -> Result<Vec<(&'static str, Expr)>> {
        let record = self.bind(clause, record)?;
        let field = |(place, &(name, ty))| {
            (name, Expr { kind: ExprKind::Field(record.clone().into(), place), ty })
        };
        match self.fields_of(&record) {
            [] => {
                let message = format!("a value of type {} has no named fields", record.ty);
                Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message))
            }
            fields => Ok(fields.iter().enumerate().map(field).collect()),
        }
    }

    pub(super) fn subquery(&mut self, form: &ast::Subquery, query: &ast::Query) -> Result<Expr> {
        let Some(nesting) = self.nesting else { return Err(Error::unsupported("a subquery here")) };
        let ((Query { plan, columns }, correlation), dependencies) =
            nesting.with_dependencies(|| {
                nesting.with_outer_scope(self.scope, |inner| query_for(inner, query, &[]))
            })?;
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
        let Correlation { bindings, values } = correlation;
        let compared = operands.len();
        operands.extend(values);
        let cached = Default::default();
        let subquery = Subquery { plan, kind, compared, bindings, dependencies, cached };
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
