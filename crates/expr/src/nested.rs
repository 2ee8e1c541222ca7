//! The links between an expression and its enclosing queries and subqueries.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wakeline_value::Value;

/// The values that a subquery takes from the current row of an enclosing query. They must be set
/// before the subquery runs. Clones share the same values.
#[derive(Clone, Debug, Default)]
pub struct Bindings(Rc<SharedValues>);

#[derive(Debug, Default)]
struct SharedValues {
    values: RefCell<Vec<Value>>,
    version: Cell<u64>,
}

impl Bindings {
    pub fn set(&self, values: Vec<Value>) {
        self.0.values.replace(values);
        self.0.version.update(|version| version + 1);
    }

    pub fn get(&self, place: usize) -> Option<Value> {
        self.0.values.borrow().get(place).cloned()
    }

    /// A counter that increases each time the values are set, so that a cached result can be
    /// recognised as stale.
    pub fn version(&self) -> u64 {
        self.0.version.get()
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
