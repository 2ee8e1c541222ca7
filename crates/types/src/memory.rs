//! Staying within `ulimit -d`. An allocation that fails ends the process, so large work asks first.

use std::cell::Cell;
use std::marker::PhantomData;

use parking_lot::Mutex;
use procfs_core::FromRead;
use procfs_core::process::Status;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result, SqlState};

/// Work that needs less than this is not asked about, and lives off the headroom.
pub const SMALL_BYTES: usize = 4 << 20;
const HEADROOM_BYTES: usize = 64 << 20;

/// The sum of all reservations. Nothing is locked while it is held.
static RESERVED_BYTES: Mutex<usize> = Mutex::new(0);

thread_local! {
    /// The size of this thread's reservation, if it has one.
    static OWN_BYTES: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Keeps the most room that its thread has been granted from other threads, which would otherwise
/// count on it too for as long as it is not yet allocated.
pub struct Reservation(PhantomData<*const ()>);

impl Reservation {
    pub fn for_this_thread() -> Reservation {
        OWN_BYTES.set(OWN_BYTES.get().or(Some(0)));
        Reservation(PhantomData)
    }
}

/// Starts this thread's reservation again from nothing, when the work that asked is over.
pub fn clear_reservation() {
    if let Some(bytes @ 1..) = OWN_BYTES.get() {
        *RESERVED_BYTES.lock() -= bytes;
        OWN_BYTES.set(Some(0));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        clear_reservation();
        OWN_BYTES.set(None);
    }
}

/// Fails with 53200 if the process has a cap on its memory, and `bytes` more would come near it.
#[inline]
pub fn require_room(bytes: usize) -> Result<()> {
    if bytes < SMALL_BYTES { Ok(()) } else { reserve(bytes) }
}

/// Returns freed memory to the kernel. glibc gives threads heaps of their own, and each heap keeps the
/// most that it has ever held. Layers are built by whichever threads commit, so without this the
/// process would grow until every heap had once held most of them.
#[allow(unsafe_code)]
pub fn give_back() {
    #[cfg(target_env = "gnu")]
    if crate::world::simulated().is_none() {
        // SAFETY: the call takes no pointer, and locks each heap while it trims it.
        unsafe { libc::malloc_trim(0) };
    }
}

/// The process's cap on its memory, in bytes.
pub fn cap() -> Option<usize> {
    getrlimit(Resource::Data).current.and_then(|bytes| bytes.try_into().ok())
}

#[cold]
fn reserve(bytes: usize) -> Result<()> {
    let Some(cap) = cap() else { return Ok(()) };
    let (mut reserved, own) = (RESERVED_BYTES.lock(), OWN_BYTES.get());
    let others = *reserved - own.unwrap_or(0);
    let needed = bytes.saturating_add(used_bytes().unwrap_or(0) + others + HEADROOM_BYTES);
    if needed > cap {
        let (wanted, cap) = (bytes >> 20, cap >> 20);
        return Err(Error::new(SqlState::OUT_OF_MEMORY, "out of memory")
            .detail(format!("It may take {wanted} MB more, and the server is capped at {cap} MB."))
            .hint("Raise the server's ulimit -d, or ask for less at a time."));
    }
    if let Some(own) = own {
        *reserved = others + own.max(bytes);
        OWN_BYTES.set(Some(own.max(bytes)));
    }
    Ok(())
}

/// What Linux counts against the cap. A trial allocation could tell too, but while it lasted it
/// would starve the other threads.
fn used_bytes() -> Option<usize> {
    let kilobytes = Status::from_file("/proc/self/status").ok()?.vmdata?;
    usize::try_from(kilobytes << 10).ok()
}

#[cfg(test)]
mod tests {
    /// The parser refuses the whole file if a field is missing, which would turn the guard off.
    #[test]
    fn the_kernel_says_how_much_is_used() {
        assert!(super::used_bytes().is_some_and(|bytes| bytes > 0));
    }
}
