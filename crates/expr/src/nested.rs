//! What ties an expression to the queries around it and within it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wakeline_value::Value;

/// The values that a query takes from the current row of an enclosing one. Whoever runs the inner
/// query sets them first. Copies share them.
#[derive(Clone, Debug, Default)]
pub struct Bindings(Rc<(RefCell<Vec<Value>>, Cell<u64>)>);

impl Bindings {
    pub fn set(&self, values: Vec<Value>) {
        self.0.0.replace(values);
        self.0.1.update(|version| version + 1);
    }

    pub fn get(&self, place: usize) -> Option<Value> {
        self.0.0.borrow().get(place).cloned()
    }

    /// Grows each time the values are set, which tells a kept result that it is stale.
    pub fn version(&self) -> u64 {
        self.0.1.get()
    }
}

impl PartialEq for Bindings {
    fn eq(&self, other: &Bindings) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

/// A query that only the [`Environment`](crate::Environment) can read and run.
#[derive(Clone, Debug)]
pub struct Nested(pub Rc<dyn Any>);

impl PartialEq for Nested {
    fn eq(&self, other: &Nested) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}
