//! The text form of `uuid`.

use crate::{parse_hex, write_hex};

pub(crate) fn write(uuid: &[u8; 16], out: &mut Vec<u8>) {
    write_hex(&uuid[..4], out);
    for group in [4..6, 6..8, 8..10, 10..16] {
        out.push(b'-');
        write_hex(&uuid[group], out);
    }
}

/// Parses a UUID. Braces may surround the digits, and a hyphen may follow any group of four digits
/// but the last.
pub(crate) fn parse(text: &str) -> Option<[u8; 16]> {
    let bare = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).unwrap_or(text);
    let is_group = |group: &str| {
        !group.is_empty()
            && group.len().is_multiple_of(4)
            && group.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    if !bare.split('-').all(is_group) {
        return None;
    }
    parse_hex(&bare.replace('-', "")).ok()?.try_into().ok()
}
