//! The operators that handle one row at a time.

use std::vec;

use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Value;

use super::condition::Condition;
use super::{Operator, Row, Rows};
use crate::context::Context;
use crate::functions::{Guard, Set};
use crate::plan::SetCall;
use crate::stack::check_stack;

pub struct Values(pub vec::IntoIter<Vec<Expr>>);

impl Operator for Values {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        let Some(exprs) = self.0.next() else { return Ok(false) };
        Expr::eval_all(&exprs, &[], context, row).map(|()| true)
    }
}

/// Does the work that all its rows depend on when the first is asked for.
pub struct Blocking<F> {
    prepare: Option<F>,
    rows: Option<Rows>,
}

impl<F: FnOnce(&mut Context) -> Result<Rows> + 'static> Blocking<F> {
    pub fn rows(prepare: F) -> Rows {
        Box::new(Blocking { prepare: Some(prepare), rows: None })
    }
}

impl<F: FnOnce(&mut Context) -> Result<Rows>> Operator for Blocking<F> {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if let Some(prepare) = self.prepare.take() {
            check_stack()?;
            self.rows = Some(prepare(context)?);
        }
        self.rows.as_mut().map_or(Ok(false), |rows| rows.next(context, row))
    }
}

pub struct Filter {
    pub input: Rows,
    pub condition: Condition,
}

impl Operator for Filter {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while self.input.next(context, row)? {
            if self.condition.holds(row, context)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

pub struct Project {
    pub input: Rows,
    pub outputs: Vec<Expr>,
    pub source: Row,
}

impl Operator for Project {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if !self.input.next(context, &mut self.source)? {
            return Ok(false);
        }
        Expr::eval_all(&self.outputs, &self.source, context, row).map(|()| true)
    }
}

pub struct Limit {
    pub input: Rows,
    pub skip: u64,
    pub left: u64,
}

impl Operator for Limit {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while self.left > 0 && self.input.next(context, row)? {
            if self.skip == 0 {
                self.left -= 1;
                return Ok(true);
            }
            self.skip -= 1;
        }
        Ok(false)
    }
}

pub struct ProjectSet {
    input: Rows,
    calls: Vec<SetCall>,
    source: Row,
    /// The open sets for the row `source`. An exhausted set yields nulls until all are exhausted.
    sets: Vec<Option<Box<dyn Set>>>,
}

impl ProjectSet {
    pub fn new(input: Rows, calls: Vec<SetCall>) -> ProjectSet {
        ProjectSet { input, calls, source: Row::new(), sets: Vec::new() }
    }

    fn open_sets(&mut self, context: &mut Context) -> Result<()> {
        self.sets.clear();
        let mut arguments = Row::new();
        for SetCall { function, arguments: exprs } in &self.calls {
            Expr::eval_all(exprs, &self.source, context, &mut arguments)?;
            let name = function.signature.name;
            Guard::of(name).map_or(Ok(()), |guard| guard.check(context, name))?;
            let is_called = function.signature.accepts(&arguments);
            self.sets.push(is_called.then(|| (function.body)(context, &arguments)).transpose()?);
        }
        Ok(())
    }
}

impl Operator for ProjectSet {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        loop {
            context.backend.check()?;
            row.clear();
            for slot in &mut self.sets {
                let element = slot.as_mut().map_or(Ok(None), |set| set.next(context))?;
                if element.is_none() {
                    *slot = None;
                }
                row.push(element.unwrap_or(Value::Null));
            }
            if self.sets.iter().any(Option::is_some) {
                row.extend_from_slice(&self.source);
                return Ok(true);
            }
            if !self.input.next(context, &mut self.source)? {
                return Ok(false);
            }
            self.open_sets(context)?;
        }
    }
}

pub struct Ordinality {
    pub input: Rows,
    pub count: i64,
}

impl Operator for Ordinality {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let found = self.input.next(context, row)?;
        self.count += 1;
        row.push(self.count.into());
        Ok(found)
    }
}

pub struct Unique {
    pub input: Rows,
    pub places: Vec<usize>,
    pub previous: Option<Row>,
}

impl Operator for Unique {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while self.input.next(context, row)? {
            let differs =
                |old: &Row| self.places.iter().any(|at| old[*at].compare(&row[*at]).is_ne());
            if self.previous.as_ref().is_none_or(differs) {
                self.previous = Some(row.clone());
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Rows that other operators may be reading too.
pub struct Shared {
    pub rows: std::rc::Rc<[Row]>,
    pub next: usize,
}

impl Operator for Shared {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        context.backend.check()?;
        self.next += 1;
        Ok(self.rows.get(self.next - 1).map(|next| row.clone_from(next)).is_some())
    }
}
