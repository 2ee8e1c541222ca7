//! Moves messages through a socket that never blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use wakeline_auth::Stream;
use wakeline_types::{Error, Interest, Result, SqlState};

use crate::fields::Frame;
use crate::{Caller, Fields, Wait};

/// A message starts with a tag and a length.
const HEADER_BYTES: usize = 5;
const READ_BYTES: usize = 256 << 10;

/// The sending half of a connection. Another thread may use a clone of it.
#[derive(Clone)]
pub struct WriteHalf(Arc<Mutex<Shared>>);

/// Reads take the lock too, because TLS has one state for both directions.
struct Shared {
    stream: Stream,
    unsent: BytesMut,
}

impl Shared {
    /// Writes what the socket will take. Returns whether that was everything.
    fn flush(&mut self) -> Result<bool> {
        let mut write_all = || {
            while !self.unsent.is_empty() {
                match self.stream.write(&self.unsent)? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    count => self.unsent.advance(count),
                }
            }
            self.stream.flush()
        };
        unless_blocked(write_all()).map(|done| done.is_some())
    }
}

impl WriteHalf {
    /// Whatever the socket does not take now goes out during later waits.
    pub(crate) fn send(&self, bytes: &[u8]) -> Result<()> {
        let mut shared = self.0.lock();
        shared.unsent.extend_from_slice(bytes);
        shared.flush().map(drop)
    }

    /// Drops the message if the server has not taken the earlier ones, so that nothing piles up.
    pub(crate) fn send_unless_stalled(&self, bytes: &[u8]) -> Result<()> {
        let mut shared = self.0.lock();
        if shared.flush()? {
            shared.unsent.extend_from_slice(bytes);
        }
        shared.flush().map(drop)
    }

    pub(crate) fn with_stream<T>(&self, work: impl FnOnce(&mut Stream) -> T) -> T {
        work(&mut self.0.lock().stream)
    }
}

pub(crate) struct Socket<C> {
    pub caller: C,
    pub writer: WriteHalf,
    /// A second handle of the socket, to wait on without the lock.
    handle: TcpStream,
    /// What has been received and not taken is `buffer[start..end]`.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    bytes_since_wait: usize,
}

impl<C: Caller> Socket<C> {
    pub fn new(stream: Stream, caller: C) -> Result<Self> {
        let handle = stream.socket().try_clone().map_err(connection_lost)?;
        handle.set_nonblocking(true).map_err(connection_lost)?;
        Ok(Socket {
            caller,
            writer: WriteHalf(Arc::new(Mutex::new(Shared { stream, unsent: BytesMut::new() }))),
            handle,
            buffer: vec![0; READ_BYTES],
            start: 0,
            end: 0,
            bytes_since_wait: 0,
        })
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

    /// Takes the next message, which must have [arrived](Self::has_message).
    #[inline]
    pub fn take(&mut self) -> Frame<'_> {
        let first = self.start;
        self.start += self.needed();
        let whole = &self.buffer[first..self.start];
        Frame { tag: whole[0], body: Fields(&whole[HEADER_BYTES..]), whole }
    }

    /// Waits for the next message, and takes it.
    #[inline]
    pub fn receive(&mut self, deadline: Option<Instant>) -> Result<Frame<'_>> {
        while !self.has_message() {
            if self.fill()? {
                continue;
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                let message = "the server did not answer in time";
                return Err(Error::new(SqlState::CONNECTION_FAILURE, message));
            }
            self.wait(deadline)?;
        }
        Ok(self.take())
    }

    /// Reads what the socket has. Returns whether there was anything.
    pub fn fill(&mut self) -> Result<bool> {
        self.caller.check()?;
        self.check_header()?;
        self.make_room();
        let room = &mut self.buffer[self.end..];
        match unless_blocked(self.writer.with_stream(|stream| stream.read(room)))? {
            None => Ok(false),
            Some(0) => Err(connection_lost(ErrorKind::UnexpectedEof.into())),
            Some(count) => {
                self.end += count;
                self.bytes_since_wait += count;
                Ok(true)
            }
        }
    }

    fn check_header(&self) -> Result<()> {
        // Every tag is a letter or a digit. Checking it first keeps another protocol's bytes from
        // being believed as a length.
        if self.start < self.end && !self.buffer[self.start].is_ascii_alphanumeric() {
            return Err(Error::new(SqlState::PROTOCOL_VIOLATION, "invalid protocol message")
                .hint("Check that the port is that of a Wakeline or PostgreSQL server."));
        }
        if self.needed() > C::MESSAGE_BYTES_MAX {
            let message = format!("the server sent a message of {} bytes", self.needed());
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .detail(format!("The limit is {} MB.", C::MESSAGE_BYTES_MAX >> 20)));
        }
        Ok(())
    }

    /// Moves what is unread to the front. The buffer at most doubles when it is full, whatever a
    /// header claims, and shrinks again after a large message.
    fn make_room(&mut self) {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        let size = self.needed().min(2 * self.end).max(READ_BYTES).max(self.end + 1);
        if size < self.buffer.len() / 2 || self.end == self.buffer.len() {
            self.buffer.resize(size, 0);
            self.buffer.shrink_to_fit();
        }
    }

    /// Sleeps until there may be more to read, the caller is woken, or `deadline` passes.
    pub fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.caller.check()?;
        let all_sent = self.writer.0.lock().flush()?;
        self.caller.wait(Wait {
            socket: self.handle.as_fd(),
            interest: if all_sent { Interest::Read } else { Interest::ReadOrWrite },
            deadline,
            received_bytes: std::mem::take(&mut self.bytes_since_wait),
        })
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

pub fn connection_lost(cause: io::Error) -> Error {
    let message = match cause.kind() {
        ErrorKind::UnexpectedEof => "the server closed the connection".to_owned(),
        _ => format!("the connection to the server was lost: {cause}"),
    };
    Error::new(SqlState::CONNECTION_FAILURE, message)
}
