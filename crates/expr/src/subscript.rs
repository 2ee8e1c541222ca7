//! Constructors for subscripts, which read or replace a part of an array or of a `jsonb`.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::array::check_dimension_count;
use wakeline_value::{Style, Type, Value};

use crate::functions::form;
use crate::{Coercion, Expr, can_cast};

/// One subscript: the contents of a pair of square brackets.
#[derive(Clone, Debug)]
pub enum Subscript<E> {
    Index(E),
    /// Either bound may be left out.
    Slice(Option<E>, Option<E>),
}

impl<E> Subscript<E> {
    pub fn try_map<T>(&self, mut convert: impl FnMut(&E) -> Result<T>) -> Result<Subscript<T>> {
        Ok(match self {
            Subscript::Index(index) => Subscript::Index(convert(index)?),
            Subscript::Slice(lower, upper) => Subscript::Slice(
                lower.as_ref().map(&mut convert).transpose()?,
                upper.as_ref().map(&mut convert).transpose()?,
            ),
        })
    }
}

/// A part of a value, as its subscripts describe it.
pub struct Part {
    kind: PartKind,
    /// The whole value, followed by the subscripts.
    operands: Vec<Expr>,
    pub ty: Type,
}

#[derive(Clone, Copy)]
enum PartKind {
    Element,
    Slice,
    JsonMember,
}

impl Expr {
    /// The part of this that `subscripts` select. A `name` can be read as bytes, counted from 0.
    pub fn subscripted(self, subscripts: Vec<Subscript<Expr>>, style: &Style) -> Result<Expr> {
        match (self.ty, &subscripts[..]) {
            (Type::Name, [Subscript::Index(index)]) => {
                let index = index.clone().argument_of("a subscript", Type::Int4, style)?;
                Ok(form("name_byte", vec![self, index], Type::Char))
            }
            _ => Part::of(self, subscripts, style).map(Part::read),
        }
    }
}

impl Part {
    /// The part of `whole` that a sequence of subscripts selects. The subscripts apply together, so
    /// `a[1][2]` is not the same as `(a[1])[2]`.
    pub fn of(whole: Expr, subscripts: Vec<Subscript<Expr>>, style: &Style) -> Result<Part> {
        if whole.ty == Type::Jsonb {
            let steps = subscripts.into_iter().map(|subscript| json_step(subscript, style));
            let operands = std::iter::once(Ok(whole)).chain(steps).collect::<Result<_>>()?;
            return Ok(Part { kind: PartKind::JsonMember, operands, ty: Type::Jsonb });
        }
        let array_type = whole.ty.as_array();
        let Some(element_type) = array_type.element() else {
            return Err(mismatch(format!("cannot subscript type {}", whole.ty)));
        };
        check_dimension_count(subscripts.len())?;
        let is_slice = subscripts.iter().any(|each| matches!(each, Subscript::Slice(..)));
        let mut operands = vec![whole.cast(array_type, Coercion::Implicit, style)?];
        let bound = |bound: Option<Expr>| match bound {
            Some(bound) => bound.argument_of("a subscript", Type::Int4, style),
            None => Ok(Expr::constant(Value::Void, Type::Void)),
        };
        for subscript in subscripts {
            match subscript {
                Subscript::Slice(lower, upper) => operands.extend([bound(lower)?, bound(upper)?]),
                // If any subscript is a slice, `[n]` means `[1:n]`.
                Subscript::Index(upper) if is_slice => {
                    operands.extend([Expr::constant(1_i64, Type::Int4), bound(Some(upper))?]);
                }
                Subscript::Index(index) => operands.push(bound(Some(index))?),
            }
        }
        Ok(match is_slice {
            true => Part { kind: PartKind::Slice, operands, ty: array_type },
            false => Part { kind: PartKind::Element, operands, ty: element_type },
        })
    }

    /// The value of the part.
    pub fn read(self) -> Expr {
        let name = match self.kind {
            PartKind::Element => "element",
            PartKind::Slice => "slice",
            PartKind::JsonMember => "json_member",
        };
        form(name, self.operands, self.ty)
    }

    /// The whole value, with `new` in place of the part. The caller must have cast `new` to the
    /// part's type.
    pub fn replaced_by(mut self, new: Expr) -> Expr {
        let name = match self.kind {
            PartKind::Element => "with_element",
            PartKind::Slice => "with_slice",
            PartKind::JsonMember => "with_json_member",
        };
        let ty = self.operands[0].ty;
        self.operands.insert(1, new);
        form(name, self.operands, ty)
    }
}

/// Casts a subscript of a `jsonb` to text or to an integer. Either type can select an object's
/// member or an array's element.
fn json_step(subscript: Subscript<Expr>, style: &Style) -> Result<Expr> {
    let Subscript::Index(step) = subscript else {
        return Err(mismatch("jsonb subscript does not support slices".into()));
    };
    let fits = |ty: &Type| can_cast(step.ty, *ty, Coercion::Implicit);
    match [Type::Text, Type::Int4].into_iter().find(fits) {
        Some(ty) => step.cast(ty, Coercion::Implicit, style),
        None => Err(mismatch(format!("subscript type {} is not supported", step.ty))
            .hint("A subscript of jsonb must be an integer or text.")),
    }
}

fn mismatch(message: String) -> Error {
    Error::new(SqlState::DATATYPE_MISMATCH, message)
}
