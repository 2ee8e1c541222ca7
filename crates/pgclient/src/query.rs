//! Runs statements by the simple protocol, and gathers their results.

use std::str::FromStr;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use postgres_protocol::message::backend::{
    COMMAND_COMPLETE_TAG, COPY_DATA_TAG, COPY_DONE_TAG, COPY_OUT_RESPONSE_TAG, DATA_ROW_TAG,
    EMPTY_QUERY_RESPONSE_TAG, ERROR_RESPONSE_TAG, READY_FOR_QUERY_TAG, ROW_DESCRIPTION_TAG,
};
use postgres_protocol::message::frontend;
use wakeline_types::{Error, Result, SqlState};

use crate::connection::unsendable;
use crate::{Caller, Connection, Fields, TransactionStatus, malformed, text};

/// The most that the rows of one query may take.
const RESULT_BYTES_MAX: usize = 256 << 20;
/// How long a server that has reported an error may take to be ready again.
const READY_TIMEOUT: Duration = Duration::from_secs(10);

/// Values in their text form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row(pub Vec<Option<String>>);

impl Row {
    pub(crate) fn read(mut body: Fields<'_>, decode: fn(&[u8]) -> Result<String>) -> Result<Row> {
        let values = (0..body.u16()?).map(|_| match body.u32()? {
            u32::MAX => Ok(None),
            length => decode(body.bytes(length as usize)?).map(Some),
        });
        values.collect::<Result<_>>().map(Row)
    }

    pub fn get(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// Reads a value that cannot be null.
    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        let value = self.get(column).and_then(|text| text.parse().ok());
        value.ok_or_else(|| malformed(format_args!("an unexpected value in column {}", column + 1)))
    }

    pub fn is_true(&self, column: usize) -> bool {
        self.get(column) == Some("t")
    }
}

/// The first value of a result. It is empty if there is none, or if it is null.
pub fn first_value(rows: Vec<Row>) -> String {
    rows.first().and_then(|row| row.get(0)).unwrap_or_default().to_owned()
}

impl<C: Caller> Connection<C> {
    /// Runs statements, and returns the rows of all of them.
    pub fn query(&mut self, text: &str) -> Result<Vec<Row>> {
        self.send_query(text)?;
        self.gather_rows(None)
    }

    /// Runs a query that must give exactly one row.
    pub fn query_row(&mut self, text: &str) -> Result<Row> {
        let rows = <[Row; 1]>::try_from(self.query(text)?);
        rows.map(|[row]| row).map_err(|rows| malformed(format!("{} rows for one", rows.len())))
    }

    /// Runs a query, and returns its [`first_value`].
    pub fn value(&mut self, text: &str) -> Result<String> {
        self.query(text).map(first_value)
    }

    /// Runs a `COPY TO STDOUT`. After an error in `each_row`, the connection is of no more use.
    pub fn copy_out(
        &mut self,
        statement: &str,
        mut each_row: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.begin_copy(statement, COPY_OUT_RESPONSE_TAG)?;
        loop {
            let frame = self.socket.receive(None)?;
            match frame.tag {
                COPY_DATA_TAG => each_row(frame.body.0)?,
                COPY_DONE_TAG => return self.gather_rows(None).map(drop),
                _ => frame.pass_over::<C>()?,
            }
        }
    }

    /// Sends statements without waiting for their results.
    pub fn send_query(&mut self, text: &str) -> Result<()> {
        if text.contains('\0') {
            let message = "the statement contains a zero byte";
            return Err(Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
                .hint("Save the file as UTF-8."));
        }
        let mut message = BytesMut::new();
        frontend::query(text, &mut message).map_err(unsendable)?;
        self.is_busy = true;
        self.socket.writer.send(&message)
    }

    /// Sends a statement, and waits for the message with the tag `response`, which opens its data.
    pub(crate) fn begin_copy(&mut self, statement: &str, response: u8) -> Result<()> {
        self.send_query(statement)?;
        loop {
            let frame = self.socket.receive(None)?;
            match frame.tag {
                tag if tag == response => break,
                ERROR_RESPONSE_TAG => {
                    let refusal = C::on_error(frame.report()?);
                    // Once the rest of the answer is read, the connection can be used again.
                    drop(self.gather_rows(Some(Instant::now() + READY_TIMEOUT)));
                    return Err(refusal);
                }
                _ => frame.pass_over::<C>()?,
            }
        }
        // A server that is sending sees for itself that its client has gone.
        self.is_busy = false;
        Ok(())
    }

    /// Reads until the server is ready for the next query.
    fn gather_rows(&mut self, mut deadline: Option<Instant>) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        let mut failure = None;
        loop {
            if failure.is_some() {
                deadline = Some(Instant::now() + READY_TIMEOUT);
            }
            let frame = match self.socket.receive(deadline) {
                Ok(frame) => frame,
                // A server that ends the connection says why first.
                Err(lost) => return Err(failure.unwrap_or(lost)),
            };
            match frame.tag {
                READY_FOR_QUERY_TAG => {
                    self.transaction_status = TransactionStatus::read(frame.body);
                    self.is_busy = false;
                    return failure.map_or(Ok(rows), Err);
                }
                ROW_DESCRIPTION_TAG | COMMAND_COMPLETE_TAG | EMPTY_QUERY_RESPONSE_TAG => {}
                DATA_ROW_TAG => {
                    bytes += frame.body.0.len() + size_of::<Row>();
                    rows.push(Row::read(frame.body, |value| text(value).map(str::to_owned))?);
                }
                _ => failure = failure.or(frame.pass_over::<C>().err()),
            }
            if bytes > RESULT_BYTES_MAX {
                let message = format!("a result is larger than {} MB", RESULT_BYTES_MAX >> 20);
                return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
        }
    }
}
