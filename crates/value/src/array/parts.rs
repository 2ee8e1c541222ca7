//! Reading and replacing the elements and the slices of an array.

use wakeline_types::{Error, Result};

use super::{Array, Dimension, Shape, subscript_error};
use crate::{Value, check_value_size};

/// The bounds of a slice along one dimension. A missing bound defaults to the array's own bound.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds {
    pub lower: Option<i64>,
    pub upper: Option<i64>,
}

impl Bounds {
    /// The first and the last subscript that these bounds mean along `dimension`.
    fn along(self, dimension: Dimension) -> (i64, i64) {
        (self.lower.unwrap_or(dimension.lower()), self.upper.unwrap_or(dimension.upper()))
    }
}

impl Array {
    /// The element at `subscripts`. Returns `None` unless there is one subscript for each
    /// dimension, and all of them are within bounds.
    pub fn element(&self, subscripts: &[i64]) -> Option<&Value> {
        let dimensions = self.shape().dimensions();
        if subscripts.len() != dimensions.len() {
            return None;
        }
        let mut offset = 0;
        for (subscript, dimension) in subscripts.iter().zip(dimensions) {
            if !dimension.subscripts().contains(subscript) {
                return None;
            }
            offset = offset * dimension.length() + (subscript - dimension.lower()) as usize;
        }
        self.get(offset)
    }

    /// The part of the array that lies within `bounds`. The lower bounds of the result are 1.
    pub fn slice(&self, bounds: &[Bounds]) -> Result<Array> {
        let dimensions = self.shape().dimensions();
        if bounds.len() > dimensions.len() {
            return Ok(Array::empty());
        }
        let mut region = Vec::new();
        let mut renumbered = Vec::new();
        for (bounds, dimension) in padded(bounds).zip(dimensions) {
            let (lower, upper) = bounds.along(*dimension);
            let lower = lower.max(dimension.lower());
            let upper = upper.min(dimension.upper());
            if lower > upper {
                return Ok(Array::empty());
            }
            region.push(Dimension::between(lower, upper)?);
            renumbered.push(Dimension::new(1, upper - lower + 1)?);
        }
        let elements = offsets(dimensions, &region).map(|offset| Ok(self[offset].clone()));
        Array::new(Shape::new(&renumbered)?, elements)
    }

    /// The array after `array[subscripts] = element`.
    pub fn with_element(&self, subscripts: &[i64], element: &Value) -> Result<Array> {
        if !self.is_empty() && subscripts.len() != self.shape().dimensions().len() {
            return Err(wrong_subscript_count());
        }
        let region = subscripts.iter().map(|subscript| Dimension::new(*subscript, 1));
        self.with_region(&region.collect::<Result<Vec<_>>>()?, std::slice::from_ref(element))
    }

    /// The array after `array[bounds] = source`. The shape of `source` does not matter.
    pub fn with_slice(&self, bounds: &[Bounds], source: &[Value]) -> Result<Array> {
        let dimensions = self.shape().dimensions();
        let region: Result<Vec<_>> = if self.is_empty() {
            let given = |bounds: &Bounds| match bounds.lower.zip(bounds.upper) {
                Some((lower, upper)) => Dimension::new(lower, upper - lower + 1),
                None => Err(subscript_error("array slice subscript must provide both boundaries")
                    .detail("An empty or null array has no bounds of its own.")),
            };
            bounds.iter().map(given).collect()
        } else if bounds.len() > dimensions.len() {
            Err(wrong_subscript_count())
        } else {
            let completed = |(bounds, dimension): (Bounds, &Dimension)| {
                let (lower, upper) = bounds.along(*dimension);
                Dimension::between(lower, upper)
            };
            padded(bounds).zip(dimensions).map(completed).collect()
        };
        self.with_region(&region?, source)
    }

    /// Returns a copy in which `region` is filled with the first elements of `source`. Only a
    /// one-dimensional array can grow to include the region, and any gap is filled with nulls.
    fn with_region(&self, region: &[Dimension], source: &[Value]) -> Result<Array> {
        let region_shape = Shape::new(region)?;
        let source = source.get(..region_shape.element_count());
        let source = source.ok_or_else(|| subscript_error("source array too small"))?;
        let old = self.shape().dimensions();
        let is_within = |(part, whole): (&Dimension, &Dimension)| {
            part.lower() >= whole.lower() && part.upper() <= whole.upper()
        };
        let shape = match (old, region) {
            ([], _) => return Array::from_parts(region_shape, source.to_vec()),
            ([old], [part]) => {
                let lower = old.lower().min(part.lower());
                Shape::new(&[Dimension::between(lower, old.upper().max(part.upper()))?])?
            }
            _ if region.iter().zip(old).all(is_within) => *self.shape(),
            _ => return Err(subscript_error("array subscript out of range")),
        };
        check_value_size(shape.element_count() * size_of::<Value>())?;
        let mut elements = vec![Value::Null; shape.element_count()];
        let kept = offsets(shape.dimensions(), old).zip(self.iter());
        for (offset, element) in kept.chain(offsets(shape.dimensions(), region).zip(source)) {
            elements[offset] = element.clone();
        }
        Array::new(shape, elements.into_iter().map(Ok))
    }
}

/// The bounds for each dimension. The dimensions that a slice does not mention are taken whole.
fn padded(bounds: &[Bounds]) -> impl Iterator<Item = Bounds> {
    bounds.iter().copied().chain(std::iter::repeat(Bounds::default()))
}

/// The offset, within an array of the dimensions `whole`, of each element of `region` in turn.
fn offsets(whole: &[Dimension], region: &[Dimension]) -> impl Iterator<Item = usize> {
    let count = region.iter().map(|dimension| dimension.length()).product();
    (0..count).map(move |mut rest: usize| {
        let mut offset = 0;
        let mut stride = 1;
        for (whole, part) in whole.iter().zip(region).rev() {
            let skipped = (part.lower() - whole.lower()) as usize;
            offset += (skipped + rest % part.length()) * stride;
            rest /= part.length();
            stride *= whole.length();
        }
        offset
    })
}

fn wrong_subscript_count() -> Error {
    subscript_error("wrong number of array subscripts")
}
