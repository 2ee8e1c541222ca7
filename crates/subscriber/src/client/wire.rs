//! Messages in and out of a socket. Every wait can be interrupted through the backend.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use wakeline_auth::Stream;
use wakeline_types::{Backend, Error, Interest, Result, SqlState, WaitEvent};

use super::pace::Pace;

/// A tag and a length.
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 256 << 10;
/// The largest row that can be stored fits, as hexadecimal, with its old values.
const MESSAGE_BYTES_MAX: usize = 640 << 20;

/// The half of a connection that another thread may write to.
pub(crate) struct Link {
    stream: Stream,
    unsent: Vec<u8>,
}

impl Link {
    pub fn queue(&mut self, bytes: &[u8]) {
        self.unsent.extend_from_slice(bytes);
    }

    /// Writes what the socket will take. Returns whether that was everything.
    pub fn flush(&mut self) -> Result<bool> {
        let mut write_all = || {
            while !self.unsent.is_empty() {
                match self.stream.write(&self.unsent)? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    count => self.unsent.drain(..count),
                };
            }
            self.stream.flush()
        };
        unless_blocked(write_all()).map(|done| done.is_some())
    }
}

pub(crate) struct Wire {
    pub backend: Arc<Backend>,
    pub link: Arc<Mutex<Link>>,
    /// Only waited on.
    socket: TcpStream,
    /// What has been received and not taken is `buffer[start..end]`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    pace: Pace,
}

impl Wire {
    pub fn new(stream: Stream, backend: &Arc<Backend>) -> Result<Wire> {
        let socket = stream.socket().try_clone().map_err(connection_lost)?;
        socket.set_nonblocking(true).map_err(connection_lost)?;
        let link = Arc::new(Mutex::new(Link { stream, unsent: Vec::new() }));
        let (buffer, pace) = (vec![0; READ_BYTES], Pace::new(Instant::now()));
        Ok(Wire { backend: backend.clone(), link, socket, buffer, start: 0, end: 0, pace })
    }

    /// What the socket does not take now goes out during later waits.
    pub fn send(&self, bytes: &[u8]) -> Result<()> {
        let mut link = self.link.lock();
        link.queue(bytes);
        link.flush().map(drop)
    }

    /// The size of the next message, or of its header while that is incomplete.
    #[inline]
    fn needed(&self) -> usize {
        match self.buffer[self.start..self.end] {
            [_, a, b, c, d, ..] => {
                (1 + u32::from_be_bytes([a, b, c, d]) as usize).max(HEADER_BYTES)
            }
            _ => HEADER_BYTES,
        }
    }

    #[inline]
    pub fn has_message(&self) -> bool {
        self.end - self.start >= self.needed()
    }

    /// The next message, whole, which must have [arrived](Self::has_message).
    #[inline]
    pub fn take_frame(&mut self) -> &[u8] {
        let first = self.start;
        self.start += self.needed();
        &self.buffer[first..self.start]
    }

    /// The same, as its tag and body.
    #[inline]
    pub fn take(&mut self) -> (u8, &[u8]) {
        let frame = self.take_frame();
        (frame[0], &frame[HEADER_BYTES..])
    }

    /// Reads what the socket has. Returns whether there was anything.
    pub fn fill(&mut self) -> Result<bool> {
        let needed = self.needed();
        if needed > MESSAGE_BYTES_MAX {
            let message = format!("the server sent a message of {needed} bytes");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .detail(format!("The limit is {} MB.", MESSAGE_BYTES_MAX >> 20)));
        }
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        // It grows as the bytes come, and not on the word of a header.
        let size = needed.min(2 * self.end).max(READ_BYTES).max(self.end + 1);
        if size < self.buffer.len() / 2 || self.end == self.buffer.len() {
            self.buffer.resize(size, 0);
            self.buffer.shrink_to_fit();
        }
        match unless_blocked(self.link.lock().stream.read(&mut self.buffer[self.end..]))? {
            Some(0) => Err(connection_lost(ErrorKind::UnexpectedEof.into())),
            count => {
                self.end += count.unwrap_or(0);
                self.pace.received(count.unwrap_or(0));
                Ok(count.is_some())
            }
        }
    }

    /// Sleeps until there may be more to read, the backend is woken, or `deadline` passes.
    pub fn wait(&mut self, event: WaitEvent, deadline: Option<Instant>) -> Result<()> {
        self.backend.check()?;
        let all_sent = self.link.lock().flush()?;
        if let Some(nap) = self.pace.nap(Instant::now()).filter(|_| all_sent) {
            return self.backend.sleep(event, Some(deadline.map_or(nap, |it| it.min(nap))));
        }
        let interest = if all_sent { Interest::Read } else { Interest::ReadOrWrite };
        let (latch, deadline) = (self.backend.latch(), self.backend.wake_by(deadline));
        let wait = || latch.wait_on_socket(self.socket.as_fd(), interest, deadline);
        self.backend.showing(event, wait).map_err(connection_lost)?;
        self.backend.check()
    }

    #[inline]
    pub fn await_message(&mut self, deadline: Option<Instant>) -> Result<()> {
        while !self.has_message() {
            self.backend.check()?;
            if self.fill()? {
                continue;
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                let message = "the server did not answer in time";
                return Err(Error::new(SqlState::CONNECTION_FAILURE, message));
            }
            self.wait(WaitEvent::new("Client", "LibpqwalreceiverReceive"), deadline)?;
        }
        Ok(())
    }
}

fn unless_blocked<T>(outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        outcome => outcome.map(Some).map_err(connection_lost),
    }
}

pub(crate) fn connection_lost(cause: io::Error) -> Error {
    let message = match cause.kind() {
        ErrorKind::UnexpectedEof => "the server closed the connection".to_owned(),
        _ => format!("the connection to the server was lost: {cause}"),
    };
    Error::new(SqlState::CONNECTION_FAILURE, message)
}

pub(crate) fn malformed(what: impl std::fmt::Display) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("the server sent {what}"))
}

/// Reads the parts of one message. A short one is an error, never a panic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(cut_short)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk().ok_or_else(cut_short)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// Up to a zero byte, which is dropped.
    pub fn terminated(&mut self) -> Result<&'a [u8]> {
        let length = self.0.iter().position(|byte| *byte == 0).ok_or_else(cut_short)?;
        self.bytes(length + 1).map(|bytes| &bytes[..length])
    }

    pub fn string(&mut self) -> Result<&'a str> {
        text(self.terminated()?)
    }
}

#[cold]
fn cut_short() -> Error {
    malformed("a message that is cut short")
}

#[inline]
pub(crate) fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).ok().filter(|_| memchr::memchr(0, bytes).is_none()).ok_or_else(|| {
        let message = "invalid byte sequence for encoding \"UTF8\"";
        Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
    })
}
