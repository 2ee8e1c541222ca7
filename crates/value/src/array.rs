//! Arrays: their elements, their shape, and the operations that change the shape.
//!
//! The elements are kept in one list, in which the last subscript varies fastest.

mod parts;
mod shape;
pub(crate) mod text;

use std::cmp::Ordering;
use std::ops::Deref;
use std::sync::Arc;

use wakeline_types::{Error, Result, SqlState};

pub use self::parts::Bounds;
pub use self::shape::{DIMENSIONS_MAX, Dimension, Shape, check_dimension_count};
pub use crate::value::compare_lists;
use crate::{Value, check_value_size};

/// An array of any shape. It is cheap to clone, and it dereferences to the list of its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Array(Arc<Contents>);

#[derive(Debug, PartialEq)]
struct Contents {
    shape: Shape,
    elements: Box<[Value]>,
}

impl Array {
    /// Creates a one-dimensional array whose lower bound is 1.
    pub fn list(elements: impl IntoIterator<Item = Result<Value>>) -> Result<Array> {
        collect_within_limit(elements).map(Array::from)
    }

    /// Creates an array of `shape`. The number of `elements` must match the shape exactly.
    pub fn new(shape: Shape, elements: impl IntoIterator<Item = Result<Value>>) -> Result<Array> {
        Array::from_parts(shape, collect_within_limit(elements)?)
    }

    fn from_parts(shape: Shape, elements: Vec<Value>) -> Result<Array> {
        if elements.len() != shape.element_count() {
            let message = "an array's elements do not fill its dimensions";
            return Err(Error::new(SqlState::INTERNAL_ERROR, message));
        }
        Ok(Array(Arc::new(Contents { shape, elements: elements.into() })))
    }

    pub fn empty() -> Array {
        Array::from(Vec::new())
    }

    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// An array of the same shape, with each element converted.
    pub fn map(&self, convert: impl FnMut(&Value) -> Result<Value>) -> Result<Array> {
        Array::new(*self.shape(), self.iter().map(convert))
    }

    /// The elements under each subscript of the first dimension.
    pub fn rows(&self) -> std::slice::Chunks<'_, Value> {
        let row_length = self.shape().row_dimensions().iter().map(|each| each.length()).product();
        self.chunks(row_length)
    }

    /// An array that has one dimension more than `rows`, which must all have the same shape.
    pub fn stack(rows: &[&Array]) -> Result<Array> {
        let Some(first) = rows.first() else { return Ok(Array::empty()) };
        if rows.iter().any(|row| row.shape() != first.shape()) {
            return Err(subscript_error(
                "multidimensional arrays must have array expressions with matching dimensions",
            ));
        }
        if first.is_empty() {
            return Ok(Array::empty());
        }
        let shape = Shape::of_rows(Dimension::new(1, rows.len())?, first.shape().dimensions())?;
        Array::new(shape, rows.iter().flat_map(|row| row.iter()).cloned().map(Ok))
    }

    /// Stacks the arrays that an aggregate or a subquery has collected. Fails if any of them is
    /// null or empty.
    pub fn accumulate(arrays: &[Value]) -> Result<Array> {
        let mut rows: Vec<&Array> = Vec::with_capacity(arrays.len());
        for array in arrays {
            if array.is_null() {
                let message = "cannot accumulate null arrays";
                return Err(Error::new(SqlState::NULL_VALUE_NOT_ALLOWED, message));
            }
            let row = array.as_array()?;
            if rows.first().is_some_and(|first| first.shape() != row.shape()) {
                return Err(subscript_error(
                    "cannot accumulate arrays of different dimensionality",
                ));
            }
            if row.is_empty() {
                return Err(subscript_error("cannot accumulate empty arrays"));
            }
            rows.push(row);
        }
        Array::stack(&rows)
    }

    /// Joins two arrays along the first dimension. One of them may be a single row of the other.
    pub fn concatenate(&self, other: &Array) -> Result<Array> {
        if self.is_empty() || other.is_empty() {
            return Ok(if self.is_empty() { other.clone() } else { self.clone() });
        }
        let left = self.shape().dimensions();
        let right = other.shape().dimensions();
        let (whole, added_rows) =
            if left[1..] == right[1..] {
                (left, right[0].length())
            } else if left[1..] == *right {
                (left, 1)
            } else if right[1..] == *left {
                (right, 1)
            } else {
                return Err(subscript_error("cannot concatenate incompatible arrays").detail(
                    format!("Their dimensions are {} and {}.", self.shape(), other.shape()),
                ));
            };
        let first = Dimension::new(whole[0].lower(), whole[0].length() + added_rows)?;
        let elements = self.iter().chain(other.iter()).cloned().map(Ok);
        Array::new(Shape::of_rows(first, &whole[1..])?, elements)
    }

    /// Compares arrays in SQL's order: first by their elements, and by their shapes only if the
    /// elements are equal.
    pub(crate) fn compare(&self, other: &Array) -> Ordering {
        compare_lists(self, other).then_with(|| self.shape().compare(other.shape()))
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of::<Contents>() + self.iter().map(Value::memory_bytes).sum::<usize>()
    }
}

impl Deref for Array {
    type Target = [Value];

    fn deref(&self) -> &[Value] {
        &self.0.elements
    }
}

impl From<Vec<Value>> for Array {
    fn from(elements: Vec<Value>) -> Array {
        Array(Arc::new(Contents { shape: Shape::list(elements.len()), elements: elements.into() }))
    }
}

impl FromIterator<Value> for Array {
    fn from_iter<Elements: IntoIterator<Item = Value>>(elements: Elements) -> Array {
        Array::from(Vec::from_iter(elements))
    }
}

/// Collects elements, and fails as soon as they exceed the size limit of a value.
fn collect_within_limit(elements: impl IntoIterator<Item = Result<Value>>) -> Result<Vec<Value>> {
    let mut bytes = 0;
    let counted = elements.into_iter().map(|element| {
        bytes += element.as_ref().map_or(0, Value::memory_bytes);
        check_value_size(bytes).and(element)
    });
    counted.collect()
}

pub fn subscript_error(message: &str) -> Error {
    Error::new(SqlState::ARRAY_SUBSCRIPT_ERROR, message)
}
