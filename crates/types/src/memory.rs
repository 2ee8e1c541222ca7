//! Staying within `ulimit -d`. An allocation that fails ends the process, so large work asks first.

use rustix::process::{Resource, getrlimit};

use crate::{Error, Result, SqlState};

/// Work that needs less than this is not asked about, and lives off the headroom.
const SMALL_BYTES: usize = 4 << 20;
const HEADROOM_BYTES: usize = 64 << 20;

/// Fails with 53200 if the process has a cap on its memory, and `bytes` more would come near it.
/// It reserves nothing, so work that starts at the same moment may count on the same room.
#[inline]
pub fn require_room(bytes: usize) -> Result<()> {
    if bytes < SMALL_BYTES { Ok(()) } else { probe(bytes) }
}

#[cold]
fn probe(bytes: usize) -> Result<()> {
    let Some(cap) = getrlimit(Resource::Data).current else { return Ok(()) };
    // No page of it is touched.
    let mut trial = Vec::<u8>::new();
    let outcome = trial.try_reserve_exact(bytes.saturating_add(HEADROOM_BYTES));
    std::hint::black_box(&trial);
    outcome.map_err(|_| {
        let (wanted, cap) = (bytes >> 20, cap >> 20);
        Error::new(SqlState::OUT_OF_MEMORY, "out of memory")
            .detail(format!("It may take {wanted} MB more, and the server is capped at {cap} MB."))
            .hint("Raise the server's ulimit -d, or ask for less at a time.")
    })
}
