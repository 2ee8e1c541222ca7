//! `int2vector`, the type of the catalogs' lists of column numbers. A value is held as its text,
//! such as `1 3`. Wherever an array is needed, it converts to an array whose lower bound is 0.

use wakeline_types::Result;

use crate::array::{Array, Dimension, Shape};
use crate::{Type, Value, number};

impl Type {
    /// `smallint[]` if this is `int2vector`, and otherwise this type itself.
    pub fn as_array(self) -> Type {
        if self == Type::Int2Vector { Type::Int2Array } else { self }
    }
}

impl Value {
    pub fn vector(numbers: impl IntoIterator<Item = i64>) -> Value {
        numbers.into_iter().map(|number| number.to_string()).collect::<Vec<_>>().join(" ").into()
    }
}

impl Array {
    /// The `smallint[]` that a vector's text stands for.
    pub fn from_vector(text: &str) -> Result<Array> {
        let numbers = vector_items(text)?;
        let shape = Shape::new(&[Dimension::new(0, numbers.len())?])?;
        Array::new(shape, numbers.into_iter().map(|number| Ok(number.into())))
    }
}

/// The numbers in a vector's text.
pub fn vector_items(text: &str) -> Result<Vec<i64>> {
    text.split_whitespace().map(|number| number::parse_integer(Type::Int2, number)).collect()
}

/// Appends the binary form: a one-dimensional array whose lower bound is 0, even if it is empty.
pub(crate) fn write_binary(text: &str, out: &mut Vec<u8>) {
    let items = vector_items(text).unwrap_or_default();
    let header = [1, 0, Type::Int2.oid().0, items.len() as u32, 0];
    out.extend(header.iter().flat_map(|word| word.to_be_bytes()));
    for item in items {
        out.extend(2_u32.to_be_bytes());
        out.extend((item as i16).to_be_bytes());
    }
}
