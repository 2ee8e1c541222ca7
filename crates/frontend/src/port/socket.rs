//! Reads and writes a connection's bytes, through TLS if the connection uses it.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustls::ServerConnection;

pub(super) struct Socket {
    pub tcp: Arc<TcpStream>,
    pub tls: Option<Box<ServerConnection>>,
}

/// The bare TCP socket. Reads use the given flags, and writes never block.
struct Raw<'a>(&'a TcpStream, RecvFlags);

impl Read for Raw<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(recv(self.0, buffer, self.1)?.0)
    }
}

impl Write for Raw<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(retry_on_intr(|| send(self.0, bytes, SendFlags::DONTWAIT))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Socket {
    /// Reads the socket at most once, so that a deadline holds however slowly bytes arrive. Fails
    /// with `Interrupted` if no complete TLS record has arrived yet.
    pub fn read(&mut self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<usize> {
        let mut raw = Raw(&self.tcp, flags);
        let Some(tls) = &mut self.tls else { return raw.read(buffer) };
        if tls.wants_read() {
            tls.read_tls(&mut raw)?;
            let outcome = tls.process_new_packets();
            // Send the next step of a handshake, or the alert that says why it failed.
            while tls.wants_write() && tls.write_tls(&mut raw).is_ok() {}
            outcome.map_err(|cause| io::Error::new(ErrorKind::InvalidData, cause))?;
        }
        tls.reader().read(buffer).map_err(|cause| match cause.kind() {
            ErrorKind::WouldBlock => ErrorKind::Interrupted.into(),
            _ => cause,
        })
    }

    /// Waits until a read would not block. Returns false if `deadline` came first.
    pub fn await_input(&self, deadline: Instant) -> io::Result<bool> {
        if self.holds_input() {
            return Ok(true);
        }
        let ready = retry_on_intr(|| {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            poll(&mut [PollFd::new(&*self.tcp, PollFlags::IN)], left.as_ref())
        })?;
        Ok(ready > 0)
    }

    /// Writes some of `bytes` without waiting. TLS may buffer them until [`flush`](Self::flush).
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            None => Raw(&self.tcp, RecvFlags::empty()).write(bytes),
            // After a flush, the TLS buffer can be full only if the handshake never finished. That
            // data will never be sent.
            Some(tls) => match tls.writer().write(bytes)? {
                0 => Err(ErrorKind::WriteZero.into()),
                count => Ok(count),
            },
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut Raw(&self.tcp, RecvFlags::empty()))?;
        }
        Ok(())
    }

    /// Whether TLS has buffered input, which waiting on the socket would not detect.
    pub fn holds_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.wants_read())
    }

    pub fn holds_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }
}
