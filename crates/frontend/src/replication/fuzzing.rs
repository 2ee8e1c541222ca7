//! The replication entry points for `fuzz/`.

use wakeline_types::Result;

use super::{grammar, transport};

pub fn replication_command(text: &str) {
    assert!(grammar::parse(text).is_err() || grammar::is_command(text));
}

pub(crate) fn stream_message(body: &[u8]) -> Result<()> {
    transport::parse_inbound(body).map(drop)
}
