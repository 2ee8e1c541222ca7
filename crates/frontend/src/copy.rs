//! The messages of a `COPY` statement.

use wakeline_sql::{CopyLink, Format};
use wakeline_types::{Error, Result, SqlState};

use crate::port::{Fields, Kind, client_left, violation};
use crate::results::Results;

impl CopyLink for Results<'_> {
    fn begin_in(&mut self, format: Format, columns: usize) -> Result<()> {
        self.port.outbox.copy_in_response(format, columns);
        self.port.send(self.backend)
    }

    fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let message = self.port.await_message(self.backend)?;
            match message.kind {
                Kind::CopyData => return Ok(Some(message.body)),
                Kind::CopyDone => return Ok(None),
                Kind::CopyFail => {
                    let reason = Fields::new(&message.body).text(self.port.encoding())?;
                    let message = format!("COPY from stdin failed: {reason}");
                    return Err(Error::new(SqlState::QUERY_CANCELED, message));
                }
                // A client may send these before it knows that its statement is a copy.
                Kind::Flush | Kind::Sync => {}
                Kind::Terminate => return Err(client_left()),
                kind => {
                    let message = format!("unexpected {kind:?} message during COPY from stdin");
                    return Err(violation(message).fatal());
                }
            }
        }
    }

    fn begin_out(&mut self, format: Format, columns: usize) -> Result<()> {
        self.port.outbox.copy_out_response(format, columns);
        Ok(())
    }

    fn send(&mut self, data: &[u8]) -> Result<()> {
        self.port.outbox.copy_rows(data);
        self.send_if_full()
    }

    fn end_out(&mut self) -> Result<()> {
        self.port.outbox.copy_done();
        Ok(())
    }
}
