//! SQL types and values, and the forms that a value takes: text or binary for clients, a field of a
//! stored [`row`], and part of a [`key`].
//!
//! Invariants:
//! - Text forms are PostgreSQL's. A [`Style`] carries what varies. The default one loses nothing,
//!   and what it writes is read back the same under every other.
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
mod datetime;
mod encoding;
mod float;
mod forms;
mod identifier;
mod input_functions;
mod interval;
pub mod json;
pub mod key;
mod keywords;
mod number;
mod numeric;
mod powers;
pub mod row;
mod style;
mod types;
mod typmod;
mod uuid;
mod value;
mod vector;
mod zone;

pub use bytea::{parse_hex, write_hex};
pub use datetime::{DateForm, DateOrder, DateStyle};
pub use encoding::{TextEncoding, utf8_text};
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
pub use zone::{Abbreviation, Zone, ZoneName};
