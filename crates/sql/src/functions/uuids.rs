//! New UUIDs.

use wakeline_types::{Error, Result, SqlState, Timestamp};
use wakeline_value::Value;

use super::Section;

#[rustfmt::skip]
pub(super) const UUIDS: Section = &[
    ("gen_random_uuid() -> uuid, volatile; uuidv4() -> uuid, volatile", |_, _| uuid(4, &[])),
    ("uuidv7() -> uuid, volatile", |_, _| {
        // The fraction of a millisecond fills the 12 bits after the version.
        let micros = Timestamp::now().unix_micros();
        uuid(7, &(((micros / 1000) << 16) | (micros % 1000 * 4096 / 1000)).to_be_bytes())
    }),
];

/// The bytes come from the operating system's generator, since people use them as secrets.
pub(super) fn random_bytes(bytes: &mut [u8]) -> Result<()> {
    getrandom::fill(bytes).map_err(|error| {
        Error::new(SqlState::INTERNAL_ERROR, format!("could not get random bytes: {error}"))
    })
}

/// A UUID that begins with `prefix`, and is otherwise random.
pub(super) fn uuid(version: u8, prefix: &[u8]) -> Result<Value> {
    let mut bytes = [0; 16];
    random_bytes(&mut bytes)?;
    bytes[..prefix.len()].copy_from_slice(prefix);
    bytes[6] = version << 4 | bytes[6] & 0x0f;
    bytes[8] = 0x80 | bytes[8] & 0x3f;
    Ok(Value::Uuid(bytes))
}
