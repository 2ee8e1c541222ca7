//! `int2vector` and `oidvector`, the types of the catalogs' short lists. A value is held as its text,
//! such as `1 3`. Wherever an array is needed, it converts to an array whose lower bound is 0.

use wakeline_types::Result;

use crate::array::{Array, Dimension, Shape};
use crate::{Type, Value, number};

impl Type {
    /// The array type that a vector converts to, or this type itself if it is no vector.
    pub fn as_array(self) -> Type {
        match self {
            Type::Int2Vector => Type::Int2Array,
            Type::OidVector => Type::OidArray,
            other => other,
        }
    }

    pub fn is_vector(self) -> bool {
        self.as_array() != self
    }

    fn vector_item(self) -> Type {
        if self == Type::OidVector { Type::Oid } else { Type::Int2 }
    }
}

impl Value {
    pub fn vector(numbers: impl IntoIterator<Item = i64>) -> Value {
        numbers.into_iter().map(|number| number.to_string()).collect::<Vec<_>>().join(" ").into()
    }
}

impl Array {
    /// The array that the text of a vector of type `ty` stands for.
    pub fn from_vector(ty: Type, text: &str) -> Result<Array> {
        let numbers = vector_items(ty, text)?;
        let shape = Shape::new(&[Dimension::new(0, numbers.len())?])?;
        Array::new(shape, numbers.into_iter().map(|number| Ok(number.into())))
    }
}

/// The numbers in a vector's text.
pub fn vector_items(ty: Type, text: &str) -> Result<Vec<i64>> {
    text.split_whitespace().map(|number| number::parse_integer(ty.vector_item(), number)).collect()
}

/// Appends the binary form: a one-dimensional array whose lower bound is 0, even if it is empty.
pub(crate) fn write_binary(ty: Type, text: &str, out: &mut Vec<u8>) {
    let items = vector_items(ty, text).unwrap_or_default();
    let item_type = ty.vector_item();
    let header = [1, 0, item_type.oid().0, items.len() as u32, 0];
    out.extend(header.iter().flat_map(|word| word.to_be_bytes()));
    for item in items {
        out.extend(i32::from(item_type.length()).to_be_bytes());
        Value::Int(item).write_binary(item_type, out);
    }
}
