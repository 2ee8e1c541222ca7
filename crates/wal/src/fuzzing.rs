//! The entry point for `fuzz/`. It bypasses the checksums, which random input would never satisfy.

use wakeline_types::codec::Decoder;
use wakeline_types::{Lsn, SystemId};

use crate::{Changes, Chunk, Header, Record};

/// Treats `input` as a record's kind followed by its payload. Anything that decodes must give the
/// same value when it is encoded and decoded again.
pub fn record(input: &[u8]) {
    let system = SystemId(1);
    let start = Lsn(1 << 24);
    let _ = Header::parse(system, start, input);
    let Some((&kind, payload)) = input.split_first().filter(|(kind, _)| **kind != 0) else {
        return;
    };
    let _ = Chunk::decode_unverified(payload);
    let _ = Chunk::decode(&mut Decoder(payload));
    let mut header = Header {
        start,
        kind,
        payload_bytes: payload.len() as u32,
        flushed: start,
        payload_checksum: 0,
        previous_checksum: 0,
        checksum: 0,
    };
    let header = Header::parse(system, start, &header.seal(system)).expect("a sealed header");
    let Ok((record, body)) = Record::decode(&header, payload) else { return };
    let mut encoded = body.to_vec();
    assert_eq!(record.encode(&mut encoded) as u8, kind);
    assert_eq!(Record::decode(&header, &encoded), Ok((record, body)));
    for (_, change) in Changes::new(start, body).flatten() {
        encoded.clear();
        change.encode(&mut encoded);
        assert_eq!(Changes::new(start, &encoded).collect::<Vec<_>>(), [Ok((start, change))]);
    }
}
