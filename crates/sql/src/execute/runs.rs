//! Working through sorted rows one run of equal keys at a time.

use std::cell::RefCell;
use std::rc::Rc;

use wakeline_types::Result;

use super::{Operator, Row, Rows};
use crate::context::Context;

/// Splits sorted rows into runs that are equal at some positions.
pub struct Runs {
    input: Option<Rows>,
    places: Vec<usize>,
    /// The values at those positions in the current run, once it has a row.
    shared: Option<Row>,
    /// The first row of the next run, once the current one has ended.
    ahead: Option<Row>,
}

impl Runs {
    pub fn new(input: Rows, places: Vec<usize>) -> Runs {
        Runs { input: Some(input), places, shared: None, ahead: None }
    }

    /// Begins the next run, after the current one has ended. Returns false if there is none.
    pub fn advance(&mut self) -> bool {
        self.shared = None;
        self.ahead.is_some()
    }

    /// The next row of the current run.
    pub fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        if let Some(first) = self.ahead.take_if(|_| self.shared.is_none()) {
            *row = first;
        } else if !self.input.as_mut().map_or(Ok(false), |input| input.next(context, row))? {
            self.input = None;
            return Ok(false);
        }
        let values = || self.places.iter().map(|place| &row[*place]);
        let shared = self.shared.get_or_insert_with(|| values().cloned().collect());
        let belongs = values().zip(&*shared).all(|(a, b)| a.compare(b).is_eq());
        if !belongs {
            self.ahead = Some(std::mem::take(row));
        }
        Ok(belongs)
    }
}

/// Gives each run of `input` to an operator of its own, which `open` makes and which must read all of it. With
/// no `places`, the whole input is one run.
pub fn for_each_run<F>(input: Rows, places: Vec<usize>, context: &Context, open: F) -> Rows
where
    F: Fn(&Context, Rows) -> Rows + 'static,
{
    if places.is_empty() {
        return open(context, input);
    }
    let run = CurrentRun(Rc::new(Runs::new(input, places).into()));
    let output = open(context, Box::new(run.clone()));
    Box::new(EachRun { run, open, output })
}

#[derive(Clone)]
struct CurrentRun(Rc<RefCell<Runs>>);

impl Operator for CurrentRun {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        self.0.borrow_mut().next(context, row)
    }
}

struct EachRun<F> {
    run: CurrentRun,
    open: F,
    output: Rows,
}

impl<F: Fn(&Context, Rows) -> Rows> Operator for EachRun<F> {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while !self.output.next(context, row)? {
            if !self.run.0.borrow_mut().advance() {
                return Ok(false);
            }
            self.output = (self.open)(context, Box::new(self.run.clone()));
        }
        Ok(true)
    }
}
