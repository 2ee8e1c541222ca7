//! Reads the answer to a query a step at a time, for a client that shows it as it arrives.

use bytes::BytesMut;
use postgres_protocol::message::backend::{
    COMMAND_COMPLETE_TAG, COPY_IN_RESPONSE_TAG, COPY_OUT_RESPONSE_TAG, DATA_ROW_TAG,
    EMPTY_QUERY_RESPONSE_TAG, ERROR_RESPONSE_TAG, NOTICE_RESPONSE_TAG, PARAMETER_STATUS_TAG,
    READY_FOR_QUERY_TAG, ROW_DESCRIPTION_TAG,
};
use postgres_protocol::message::frontend;
use wakeline_types::{Error, Result};

use crate::connection::unsendable;
use crate::{Caller, Connection, Fields, Row};

/// One step of the answer to a query, which may hold several statements.
pub enum Reply {
    Columns(Vec<Column>),
    /// Bytes that are not UTF-8 have been replaced with U+FFFD.
    Row(Row),
    /// A statement has ended, with this command tag.
    Complete(String),
    Notice(Error),
    Failed(Error),
}

pub struct Column {
    pub name: String,
    pub type_oid: u32,
}

impl Column {
    fn read(body: &mut Fields<'_>) -> Result<Column> {
        let name = body.lossy_string()?.into_owned();
        let _table_and_column_number = body.bytes(6)?;
        let type_oid = body.u32()?;
        let _size_modifier_and_format = body.bytes(8)?;
        Ok(Column { name, type_oid })
    }
}

/// Whether the session is in a transaction block.
#[derive(Clone, Copy)]
pub enum TransactionStatus {
    Idle,
    Open,
    Failed,
}

impl TransactionStatus {
    pub(crate) fn read(ready_for_query: Fields<'_>) -> TransactionStatus {
        match ready_for_query.0 {
            b"T" => TransactionStatus::Open,
            b"E" => TransactionStatus::Failed,
            _ => TransactionStatus::Idle,
        }
    }
}

impl<C: Caller> Connection<C> {
    /// The status at the end of the last query.
    pub fn transaction_status(&self) -> TransactionStatus {
        self.transaction_status
    }

    /// Call this after [`send_query`](Self::send_query) until it returns `None`. After an `Err`, the
    /// connection is of no more use.
    pub fn next_reply(&mut self) -> Result<Option<Reply>> {
        let reply = loop {
            let mut frame = self.socket.receive(None)?;
            match frame.tag {
                READY_FOR_QUERY_TAG => {
                    self.transaction_status = TransactionStatus::read(frame.body);
                    self.is_busy = false;
                    return Ok(None);
                }
                ROW_DESCRIPTION_TAG => {
                    let columns = (0..frame.body.u16()?).map(|_| Column::read(&mut frame.body));
                    break Reply::Columns(columns.collect::<Result<_>>()?);
                }
                DATA_ROW_TAG => {
                    let decode = |value: &[u8]| Ok(String::from_utf8_lossy(value).into_owned());
                    break Reply::Row(Row::read(frame.body, decode)?);
                }
                COMMAND_COMPLETE_TAG => break Reply::Complete(frame.body.string()?.to_owned()),
                NOTICE_RESPONSE_TAG => break Reply::Notice(frame.report()?),
                ERROR_RESPONSE_TAG => match C::on_error(frame.report()?) {
                    error if error.is_fatal() => return Err(error),
                    error => break Reply::Failed(error),
                },
                PARAMETER_STATUS_TAG => require_utf8(frame.body)?,
                EMPTY_QUERY_RESPONSE_TAG => {}
                COPY_IN_RESPONSE_TAG => {
                    let mut refusal = BytesMut::new();
                    frontend::copy_fail("the client sends no data", &mut refusal)
                        .map_err(unsendable)?;
                    self.socket.writer.send(&refusal)?;
                    break self.skip_copy()?;
                }
                COPY_OUT_RESPONSE_TAG => break self.skip_copy()?,
                _ => frame.pass_over::<C>()?,
            }
        };
        Ok(Some(reply))
    }

    /// Reads to the end of a `COPY`, so that the session can go on.
    fn skip_copy(&mut self) -> Result<Reply> {
        while !matches!(self.socket.receive(None)?.tag, COMMAND_COMPLETE_TAG | ERROR_RESPONSE_TAG) {
        }
        let refusal = Error::unsupported("COPY or streaming in this client")
            .hint("Use psql for COPY, and wakeline stream for changes.");
        Ok(Reply::Failed(refusal))
    }
}

/// This client speaks only UTF-8, so it cannot go on once a script has set another encoding.
fn require_utf8(mut status: Fields<'_>) -> Result<()> {
    let name = status.lossy_string()?;
    let value = status.lossy_string()?;
    if name != "client_encoding" || matches!(&*value, "UTF8" | "SQL_ASCII") {
        return Ok(());
    }
    Err(Error::unsupported(format_args!("client_encoding={value} in this client"))
        .hint("Save the script as UTF-8 and remove its SET client_encoding. Or use psql.")
        .fatal())
}
