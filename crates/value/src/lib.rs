//! SQL types and values, and the forms that a value takes: text or binary for clients, a field of a
//! stored [`row`], and part of a [`key`].
//!
//! Invariants:
//! - Text forms are PostgreSQL's, under `DateStyle = ISO`. A [`Style`] carries what varies, and
//!   the default one loses nothing.
//! - A value does not know its exact [`Type`]: all integer types share [`Value::Int`]. Whoever
//!   makes a value keeps it within its type's range.
//! - [`Value::compare`] and the bytes of [`key::encode`] agree on what is equal, and on the order
//!   too where [`key::keeps_order`] says so.
//!
//! This crate takes no locks.

pub mod array;
mod binary;
mod bytea;
pub mod calendar;
mod forms;
mod identifier;
mod input_functions;
mod interval;
pub mod json;
pub mod json_lines;
pub mod key;
mod keywords;
mod number;
mod numeric;
mod powers;
pub mod row;
mod style;
mod timestamptz;
mod types;
mod typmod;
mod uuid;
mod value;
mod vector;

pub use bytea::{parse_hex, write_hex};
pub use forms::{ByteaForm, Forms, IntervalForm};
pub use identifier::{NAME_BYTES_MAX, quote_identifier, quote_literal, split_name, truncate_name};
pub use interval::Interval;
pub use keywords::{Keyword, Reservation};
pub use numeric::{Numeric, Rounding};
pub use style::Style;
pub use types::{Category, Type};
pub use typmod::Typmod;
pub use value::{VALUE_BYTES_MAX, Value, char_byte, check_value_size};
pub use vector::vector_items;
