//! The messages inside a stream's CopyBoth.

use std::time::Instant;

use wakeline_feedback::{Holds, Positions};
use wakeline_types::{Backend, CommitNo, Error, Lsn, Result, Timestamp};
use wakeline_walsender::{DataTransport, Inbound, Transport};

use crate::port::{Fields, Kind, Port, client_left, violation};

const LOG_DATA: u8 = b'w';
const KEEPALIVE: u8 = b'k';
const STANDBY_STATUS: u8 = b'r';
const STANDBY_FEEDBACK: u8 = b'h';

pub(super) struct CopyTransport<'a> {
    port: &'a mut Port,
    backend: &'a Backend,
    /// The send time for all messages until the next flush, cached to save reading the clock.
    clock: Option<[u8; 8]>,
}

impl<'a> CopyTransport<'a> {
    /// Discards the client's reports until its CopyDone. Call it after queueing the server's
    /// CopyDone.
    pub fn finish(
        port: &'a mut Port,
        backend: &'a Backend,
        timeout: Option<std::time::Duration>,
    ) -> Result<()> {
        let mut transport = CopyTransport { port, backend, clock: None };
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            backend.check()?;
            transport.flush()?;
            match transport.receive()? {
                Some(Inbound::Done) => return Ok(()),
                Some(_) => {}
                None => transport.wait(deadline)?,
            }
        }
        Err(wakeline_types::Error::new(
            wakeline_types::SqlState::CONNECTION_FAILURE,
            "the client did not end the copy in time",
        )
        .fatal())
    }

    /// Tells the client that the stream has begun.
    pub fn begin(port: &'a mut Port, backend: &'a Backend) -> CopyTransport<'a> {
        port.outbox.copy_both_response();
        CopyTransport { port, backend, clock: None }
    }

    fn now(&mut self) -> [u8; 8] {
        *self.clock.get_or_insert_with(|| Timestamp::now().0.to_be_bytes())
    }
}

impl Transport for CopyTransport<'_> {
    fn receive(&mut self) -> Result<Option<Inbound>> {
        let Some(message) = self.port.poll_message()? else { return Ok(None) };
        match message.kind {
            Kind::CopyData => parse_inbound(&message.body).map(Some).map_err(Error::fatal),
            Kind::CopyDone => Ok(Some(Inbound::Done)),
            Kind::Terminate => Err(client_left()),
            kind => Err(violation(format!("unexpected {kind:?} message in a stream")).fatal()),
        }
    }

    fn keepalive(&mut self, position: Lsn, reply_requested: bool) -> Result<()> {
        let parts: [&[u8]; 3] = [&position.0.to_be_bytes(), &self.now(), &[reply_requested.into()]];
        self.port.outbox.copy_data(KEEPALIVE, &parts);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        self.clock = None;
        self.port.send_now()
    }

    fn wait(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.port.wait(self.backend, deadline)
    }
}

impl DataTransport for CopyTransport<'_> {
    #[inline]
    fn data(&mut self, start: Lsn, end: Lsn, bytes: &[u8]) -> Result<()> {
        let fields = [start.0.to_be_bytes(), end.0.to_be_bytes(), self.now()];
        self.port.outbox.stream_data(LOG_DATA, fields, bytes);
        Ok(())
    }

    fn backlog(&self) -> usize {
        self.port.outbox.backlog()
    }

    fn warn(&mut self, warning: &Error) {
        self.port.outbox.report(warning);
    }
}

/// Parses a client's message. Its timestamp is ignored, because some clients send nonsense there.
pub(super) fn parse_inbound(body: &[u8]) -> Result<Inbound> {
    let mut fields = Fields::new(body);
    match fields.u8()? {
        STANDBY_STATUS => {
            let mut position = || fields.u64().map(|position| Lsn(position).nonzero());
            let positions =
                Positions { written: position()?, flushed: position()?, replayed: position()? };
            let _clock = fields.u64()?;
            Ok(Inbound::Status { positions, reply_requested: fields.u8()? != 0 })
        }
        STANDBY_FEEDBACK => {
            let _clock = fields.u64()?;
            let holds = Holds { xmin: hold(&mut fields)?, catalog_xmin: hold(&mut fields)? };
            Ok(Inbound::Feedback { holds, reservation: None })
        }
        kind => Err(violation(format!("unexpected message type \"{}\"", kind.escape_ascii()))),
    }
}

/// Reads an xmin as its low half and then its high half (the epoch). A low half of zero means none.
fn hold(fields: &mut Fields<'_>) -> Result<Option<CommitNo>> {
    let low = u64::from(fields.u32()?);
    let high = u64::from(fields.u32()?);
    Ok((low != 0).then_some(CommitNo(high << 32 | low)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_means_none_in_status_and_feedback() {
        let status = [&b"r"[..], &9u64.to_be_bytes(), &7u64.to_be_bytes(), &[0; 16], &[1]].concat();
        let positions = Positions { written: Some(Lsn(9)), flushed: Some(Lsn(7)), replayed: None };
        assert_eq!(
            parse_inbound(&status),
            Ok(Inbound::Status { positions, reply_requested: true })
        );
        assert!(parse_inbound(&status[..33]).is_err());

        let feedback = [&b"h"[..], &[0; 16], &[0, 0, 0, 5, 0, 0, 0, 1]].concat();
        let holds = Holds::catalog(CommitNo((1 << 32) + 5));
        assert_eq!(parse_inbound(&feedback), Ok(Inbound::Feedback { holds, reservation: None }));
    }
}
