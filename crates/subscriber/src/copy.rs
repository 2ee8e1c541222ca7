//! Reading the rows of a `COPY` in its text format.

use memchr::{memchr, memchr_iter};
use wakeline_pgclient::malformed;
use wakeline_types::Result;

use crate::message::Datum;

/// Calls `take` with the index and value of each field of `line`. Returns the number of fields.
#[inline]
pub(crate) fn read_line(
    line: &[u8],
    width: usize,
    scratch: &mut Vec<u8>,
    mut take: impl FnMut(usize, Datum<'_>) -> Result<()>,
) -> Result<usize> {
    let line = line.strip_suffix(b"\n").ok_or_else(|| malformed("a part of a row"))?;
    if width == 0 && line.is_empty() {
        return Ok(0);
    }
    let has_escapes = memchr(b'\\', line).is_some();
    let mut start = 0;
    let mut count = 0;
    for end in memchr_iter(b'\t', line).chain([line.len()]) {
        let field = &line[std::mem::replace(&mut start, end + 1)..end];
        let datum = match field {
            b"\\N" => Datum::Null,
            _ if has_escapes && field.contains(&b'\\') => Datum::Text(unescape(field, scratch)),
            _ => Datum::Text(field),
        };
        if count < width {
            take(count, datum)?;
        }
        count += 1;
    }
    Ok(count)
}

/// Octal and hexadecimal escapes are not handled, because `COPY TO` never writes them.
fn unescape<'a>(field: &[u8], plain: &'a mut Vec<u8>) -> &'a [u8] {
    plain.clear();
    let mut bytes = field.iter().copied();
    while let Some(byte) = bytes.next() {
        plain.push(match (byte == b'\\').then(|| bytes.next()).flatten() {
            Some(b'b') => 8,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 11,
            Some(b'f') => 12,
            Some(b'r') => b'\r',
            escaped => escaped.unwrap_or(byte),
        });
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_null_is_told_from_the_text_that_looks_like_one() {
        let mut values = Vec::new();
        let count = read_line(b"\\N\t\\\\N\t\ta\\tb\\n\n", 4, &mut Vec::new(), |_, datum| {
            values.push(if let Datum::Text(text) = datum { Some(text.to_vec()) } else { None });
            Ok(())
        });
        assert_eq!(count.unwrap(), 4);
        assert_eq!(values, [None, Some(b"\\N".into()), Some(b"".into()), Some(b"a\tb\n".into())]);
    }
}
