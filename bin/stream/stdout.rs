//! Standard output, and how much of it the program at the other end has taken.
//!
//! A write that succeeds has only put bytes into the kernel's buffer, and they are lost if the reader
//! dies. So each flushed position is noted with the count of bytes written by then, and it may be
//! acknowledged once the kernel holds none of those bytes.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileTypeExt;
use std::sync::Mutex;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wakeline_types::Lsn;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// A pipe or a FIFO.
    Pipe,
    Socket,
    File,
    /// A terminal or another device, which has taken whatever it was given.
    Device,
}

/// What has become of the last lines that have a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastLines {
    Taken,
    Unread,
    /// The reader has closed its end without reading them.
    Lost,
}

/// What has been written, and which positions wait for the reader.
#[derive(Default)]
struct Ledger {
    written_bytes: u64,
    /// Each position comes with the value that `written_bytes` had after its line. The kernel's
    /// buffer bounds their number.
    pending: VecDeque<(u64, Lsn)>,
    taken: Lsn,
}

impl Ledger {
    fn note(&mut self, position: Lsn) {
        if position > self.pending.back().map_or(self.taken, |(_, last)| *last) {
            self.pending.push_back((self.written_bytes, position));
        }
    }

    /// `unread_bytes` may be too high, as when standard error shares the pipe, but never too low.
    fn settle(&mut self, unread_bytes: u64) {
        let read_bytes = self.written_bytes.saturating_sub(unread_bytes);
        while let Some((_, position)) = self.pending.pop_front_if(|(end, _)| *end <= read_bytes) {
            self.taken = position;
        }
    }
}

pub struct StandardOutput {
    file: File,
    kind: Kind,
    ledger: Mutex<Ledger>,
}

impl StandardOutput {
    pub fn open() -> io::Result<StandardOutput> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let kind = match file.metadata()?.file_type() {
            it if it.is_fifo() => Kind::Pipe,
            it if it.is_socket() => Kind::Socket,
            it if it.is_file() => Kind::File,
            _ => Kind::Device,
        };
        Ok(StandardOutput { file, kind, ledger: Mutex::default() })
    }

    fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("nothing panics while it holds the ledger")
    }

    /// Notes that every line up to `position` has been written and flushed.
    pub fn note_flushed(&self, position: Lsn) {
        self.ledger().note(position);
    }

    /// Returns the newest position that a reader who is still there has taken, or that is on disk.
    /// A reader that has just died has most likely not dealt with the last lines that it took.
    pub fn taken(&self) -> io::Result<Lsn> {
        if self.kind == Kind::File {
            return self.sync();
        }
        // With the ledger locked, no write is counted that came after the kernel was asked. The test
        // for a hang-up comes second, because a socket whose peer has gone reports nothing unread.
        let mut ledger = self.ledger();
        let unread_bytes = self.unread_bytes()?;
        if self.hang_ups(Some(&Timespec::default()))?.is_empty() {
            ledger.settle(unread_bytes);
        }
        Ok(ledger.taken)
    }

    fn sync(&self) -> io::Result<Lsn> {
        let written_bytes = self.ledger().written_bytes;
        self.file.sync_data()?;
        let mut ledger = self.ledger();
        let unsynced_bytes = ledger.written_bytes - written_bytes;
        ledger.settle(unsynced_bytes);
        Ok(ledger.taken)
    }

    /// Call this only after the last write has succeeded, because a failed one clears a socket's error.
    /// Unlike in `taken`, a reader that left after reading everything counts as having taken it.
    pub fn last_lines(&self) -> io::Result<LastLines> {
        if !self.has_reader() {
            return Ok(LastLines::Taken);
        }
        self.taken()?;
        let hang_ups = self.hang_ups(Some(&Timespec::default()))?;
        // A socket drops what its peer had not read, and tells of that by an error.
        let was_reset = self.kind == Kind::Socket && hang_ups.contains(PollFlags::ERR);
        let mut ledger = self.ledger();
        if !hang_ups.is_empty() && !was_reset && self.unread_bytes()? == 0 {
            ledger.settle(0);
        }
        Ok(match ledger.pending.is_empty() {
            true => LastLines::Taken,
            false if hang_ups.is_empty() => LastLines::Unread,
            false => LastLines::Lost,
        })
    }

    /// Whether there is a program at the other end, which could go away.
    pub fn has_reader(&self) -> bool {
        matches!(self.kind, Kind::Pipe | Kind::Socket)
    }

    /// Blocks until the reader has closed its end.
    pub fn wait_for_hang_up(&self) -> io::Result<()> {
        self.hang_ups(None).map(drop)
    }

    fn hang_ups(&self, timeout: Option<&Timespec>) -> io::Result<PollFlags> {
        // Errors and hang-ups are reported without being asked for.
        let mut watched = [PollFd::new(&self.file, PollFlags::empty())];
        if self.has_reader() {
            rustix::io::retry_on_intr(|| poll(&mut watched, timeout))?;
        }
        Ok(watched[0].revents())
    }

    fn unread_bytes(&self) -> io::Result<u64> {
        match self.kind {
            Kind::Pipe => Ok(rustix::io::ioctl_fionread(&self.file)?),
            Kind::Socket => send_queue_bytes(&self.file),
            Kind::File | Kind::Device => Ok(0),
        }
    }
}

/// For a Unix socket this is the memory of all that the peer has not read. For TCP it is only what
/// the peer's machine has not received.
#[allow(unsafe_code)]
fn send_queue_bytes(socket: &File) -> io::Result<u64> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: on a socket this request stores one `int` through the pointer. Neither the standard
    // library nor rustix has a safe call for it.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } {
        0 => Ok(bytes.unsigned_abs().into()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Write for &StandardOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = (&self.file).write(bytes)?;
        self.ledger().written_bytes += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
