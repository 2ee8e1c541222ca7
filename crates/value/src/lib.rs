//! SQL types and values, and the forms that a value takes: text or binary for clients, a field of a
//! stored [`row`], and part of a [`key`].
//!
//! Invariants:
//! - Text forms match PostgreSQL's. A [`Style`] holds the settings that affect them. The default
//!   style loses no precision, and its output parses to the same value under every other style.
//! - A value does not know its exact [`Type`]. For example, all integer types share [`Value::Int`].
//!   The code that creates a value must keep it within the range of its type.
//! - [`Value::compare`] and the bytes of [`key::encode`] agree on which values are equal. They also
//!   agree on the order, for the types for which [`key::keeps_order`] is true.
//!
//! The crate's one lock guards the names of user-defined types, and no other is taken under it.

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
mod network;
mod number;
mod numeric;
pub mod packed;
mod powers;
pub mod row;
pub mod sort_key;
mod style;
mod types;
mod typmod;
mod user_type;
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
pub use network::Network;
pub use numeric::{Numeric, Rounding};
pub use style::{Casing, Style};
pub use types::{Category, Type};
pub use typmod::Typmod;
pub use user_type::UserType;
pub use value::{
    LabelRank, NamedFields, VALUE_BYTES_MAX, Value, char_byte, check_value_size, compare_lists,
    set_width,
};
pub use vector::vector_items;
pub use zone::{Abbreviation, Zone, ZoneName};
