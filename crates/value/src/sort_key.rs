//! Values as bytes that sort as [`Value::compare`] does, for every type. Unlike a [`key`], this form is
//! never stored, so it is free to be short.
//!
//! No encoding is a prefix of another, so the key of several values is the concatenation of theirs.

use crate::{Type, Value, char_byte, key};

/// The first byte of every value that is not null lies between these two, even when inverted.
const LOWEST: u8 = 0x00;
const HIGHEST: u8 = 0xFF;
/// The first byte of zero, and of any value that is no integer.
const MIDDLE: u8 = 0x80;

#[inline]
pub fn encode(value: &Value, descending: bool, nulls_first: bool, out: &mut Vec<u8>) {
    if value.is_null() {
        return out.push(if nulls_first { LOWEST } else { HIGHEST });
    }
    let start = out.len();
    encode_ascending(value, out);
    if descending {
        out[start..].iter_mut().for_each(|byte| *byte = !*byte);
    }
}

fn encode_ascending(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => return out.push(HIGHEST),
        Value::Int(integer) => return encode_integer(*integer, out),
        _ => out.push(MIDDLE),
    }
    match value {
        Value::Char(text) if !text.is_empty() => key::encode_bytes(&[char_byte(text)], out),
        Value::Array(array) => {
            encode_list(array, out);
            let dimensions = array.shape().dimensions();
            encode_integer(dimensions.len() as i64, out);
            dimensions.iter().for_each(|it| encode_integer(it.length() as i64, out));
            dimensions.iter().for_each(|it| encode_integer(it.lower(), out));
        }
        _ if let Some(fields) = value.fields() => encode_list(fields, out),
        _ => key::encode(Type::Any, value, out),
    }
}

fn encode_list(values: &[Value], out: &mut Vec<u8>) {
    values.iter().for_each(|value| encode_ascending(value, out));
    out.push(LOWEST);
}

/// The first byte gives the sign and the number of bytes that follow.
#[inline]
fn encode_integer(integer: i64, out: &mut Vec<u8>) {
    let magnitude = if integer < 0 { !integer } else { integer };
    let length = (i64::BITS - magnitude.leading_zeros()).div_ceil(8) as u8;
    out.push(if integer < 0 { MIDDLE - 1 - length } else { MIDDLE + length });
    let end = out.len() + usize::from(length);
    out.extend_from_slice(&integer.unbounded_shl(i64::BITS - 8 * u32::from(length)).to_be_bytes());
    out.truncate(end);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Style;

    #[test]
    fn the_bytes_sort_as_the_values_do_in_either_direction() {
        let written = [
            (Type::Int8, "-9223372036854775808;-257;-256;-2;-1;0;1;255;256;9223372036854775807"),
            (Type::Float8, "-Infinity;-1;-0;0;1e-300;Infinity;NaN"),
            (Type::Numeric, "-Infinity;-10;-1.5;0;0.00;1.50;1.5;10;NaN"),
            (Type::Text, ";\u{1};a;a\u{1};ab;é"),
            (Type::Bpchar, ";a;a  ;a b"),
            (Type::Char, ";A;a;\\200"),
            (Type::Jsonb, r#"null;"a";1;1.0;true;[];[1];[1, 2];{};{"a": 1}"#),
            (Type::Interval, "-1 day;1 mon;30 days;1 year"),
            (Type::Inet, "10.0.0.0/8;10.0.0.1/8;10.0.0.1;::1"),
            (
                Type::Int4Array,
                "{};{-1};{1};[0:0]={1};{{1}};{1,2};{{1},{2}};{{1,2}};{1,NULL};{NULL}",
            ),
        ];
        for (ty, texts) in written {
            let parse = |text| Value::parse(ty, text, &Style::default()).unwrap();
            let values: Vec<_> = texts.split(';').map(parse).chain([Value::Null]).collect();
            // What follows a value must matter only if the values are equal.
            let key = |value, descending, next| {
                let mut key = Vec::new();
                encode(value, descending, descending, &mut key);
                [key, vec![next]].concat()
            };
            for (a, b) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))) {
                let ascending = key(a, false, HIGHEST).cmp(&key(b, false, LOWEST));
                let descending = key(b, true, HIGHEST).cmp(&key(a, true, LOWEST));
                let expected = a.compare(b).then(HIGHEST.cmp(&LOWEST));
                assert_eq!([ascending, descending], [expected; 2], "{a:?} and {b:?}");
            }
        }
    }
}
