//! The dimensions of an array.

use std::cmp::Ordering;
use std::fmt;
use std::ops::RangeInclusive;

use wakeline_types::{Error, Result, SqlState};

pub const DIMENSIONS_MAX: usize = 6;

/// The maximum number of elements in a shape. In practice the size limit of a value is reached
/// first.
const ELEMENTS_MAX: usize = (1 << 27) - 1;

/// The range of subscripts along one dimension. Every subscript must fit an `integer`, and so must
/// the upper bound plus one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dimension {
    lower: i32,
    length: u32,
}

impl Dimension {
    pub fn new(lower: i64, length: impl TryInto<usize>) -> Result<Dimension> {
        let length = length.try_into().ok().filter(|length| *length <= ELEMENTS_MAX);
        let length = length.ok_or_else(too_many_elements)?;
        match (i32::try_from(lower), i32::try_from(lower.saturating_add(length as i64))) {
            (Ok(lower), Ok(_)) => Ok(Dimension { lower, length: length as u32 }),
            _ => Err(limit_exceeded("array bound is out of integer range".into())),
        }
    }

    /// The dimension whose first subscript is `lower` and whose last is `upper`.
    pub fn between(lower: i64, upper: i64) -> Result<Dimension> {
        if upper < lower {
            return Err(super::subscript_error("upper bound cannot be less than lower bound"));
        }
        Dimension::new(lower, upper.saturating_sub(lower).saturating_add(1))
    }

    pub fn lower(self) -> i64 {
        self.lower.into()
    }

    pub fn upper(self) -> i64 {
        self.lower() + i64::from(self.length) - 1
    }

    pub fn length(self) -> usize {
        self.length as usize
    }

    pub fn subscripts(self) -> RangeInclusive<i64> {
        self.lower()..=self.upper()
    }
}

/// The dimensions of an array, outermost first. An empty array has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    count: u8,
    dimensions: [Dimension; DIMENSIONS_MAX],
}

impl Shape {
    pub fn new(dimensions: &[Dimension]) -> Result<Shape> {
        check_dimension_count(dimensions.len())?;
        let mut shape = Shape::default();
        if dimensions.iter().any(|dimension| dimension.length == 0) {
            return Ok(shape);
        }
        let lengths = dimensions.iter().map(|dimension| dimension.length());
        if lengths.fold(1, usize::saturating_mul) > ELEMENTS_MAX {
            return Err(too_many_elements());
        }
        shape.count = dimensions.len() as u8;
        shape.dimensions[..dimensions.len()].copy_from_slice(dimensions);
        Ok(shape)
    }

    /// The shape that has, under each subscript of `first`, a row with the dimensions of `row`.
    pub fn of_rows(first: Dimension, row: &[Dimension]) -> Result<Shape> {
        Shape::new(&[&[first], row].concat())
    }

    /// The shape of `length` elements in one dimension that is counted from 1.
    pub(crate) fn list(length: usize) -> Shape {
        let mut shape = Shape::default();
        if length > 0 {
            shape.count = 1;
            shape.dimensions[0] = Dimension { lower: 1, length: length as u32 };
        }
        shape
    }

    /// Whether the array is a plain list: empty, or one-dimensional with a lower bound of 1.
    pub fn is_list(&self) -> bool {
        self.count <= 1 && self.is_counted_from_one()
    }

    pub(crate) fn is_counted_from_one(&self) -> bool {
        self.dimensions().iter().all(|dimension| dimension.lower == 1)
    }

    pub fn dimensions(&self) -> &[Dimension] {
        &self.dimensions[..self.count.into()]
    }

    /// The dimension with the given `number`, counted from 1 as in SQL.
    pub fn dimension(&self, number: i64) -> Option<Dimension> {
        self.dimensions().get(usize::try_from(number - 1).ok()?).copied()
    }

    /// All the dimensions but the first.
    pub fn row_dimensions(&self) -> &[Dimension] {
        self.dimensions().get(1..).unwrap_or_default()
    }

    pub fn element_count(&self) -> usize {
        let lengths = self.dimensions().iter().map(|dimension| dimension.length());
        lengths.reduce(|product, length| product * length).unwrap_or(0)
    }

    /// The number of nested arrays, including the outermost, that begin at the element at `offset`.
    /// The same number of arrays end just before that element.
    pub fn levels_beginning_at(&self, offset: usize) -> usize {
        let sizes = self.dimensions().iter().rev().scan(1, |size, dimension| {
            *size *= dimension.length();
            Some(*size)
        });
        sizes.take_while(|size| offset.is_multiple_of(*size)).count()
    }

    /// Orders by the number of dimensions, then by their lengths, and then by their lower bounds.
    pub(super) fn compare(&self, other: &Shape) -> Ordering {
        let order = |shape: &Shape| {
            let lengths = shape.dimensions.map(|dimension| dimension.length);
            (shape.count, lengths, shape.dimensions.map(|dimension| dimension.lower))
        };
        order(self).cmp(&order(other))
    }
}

/// Writes the bounds as `array_dims` does: `[1:2][0:3]`.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut dimensions = self.dimensions().iter();
        dimensions.try_for_each(|each| write!(f, "[{}:{}]", each.lower(), each.upper()))
    }
}

pub fn check_dimension_count(count: usize) -> Result<()> {
    if count <= DIMENSIONS_MAX {
        return Ok(());
    }
    Err(limit_exceeded(format!(
        "number of array dimensions ({count}) exceeds the maximum allowed ({DIMENSIONS_MAX})"
    )))
}

fn too_many_elements() -> Error {
    limit_exceeded(format!("array size exceeds the maximum allowed ({ELEMENTS_MAX})"))
}

fn limit_exceeded(message: String) -> Error {
    Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
}
