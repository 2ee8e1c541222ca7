//! A blocking client of the PostgreSQL protocol, which its backend can interrupt.

mod connect;
mod pace;
mod session;
pub(crate) mod wire;

use std::str::FromStr;
use std::time::Instant;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};
pub use wakeline_value::quote_literal;

use self::connect::Canceller;
use self::wire::{Fields, Wire, malformed, text};

/// The most that the rows of one query may take.
const RESULT_BYTES_MAX: usize = 256 << 20;

pub struct Client {
    pub(crate) wire: Wire,
    server: ConnInfo,
    server_version: String,
    canceller: Canceller,
    /// Whether the server is working on a query.
    busy: bool,
}

/// Values in their text form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row(pub Vec<Option<String>>);

impl Row {
    pub fn get(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.as_deref()
    }

    /// A value that cannot be null.
    pub fn parse<T: FromStr>(&self, column: usize) -> Result<T> {
        let value = self.get(column).and_then(|text| text.parse().ok());
        value.ok_or_else(|| malformed(format_args!("an unexpected value in column {}", column + 1)))
    }

    pub fn is_true(&self, column: usize) -> bool {
        self.get(column) == Some("t")
    }
}

impl Client {
    /// The one of the connection string's servers that was chosen, without secrets.
    pub fn server(&self) -> &ConnInfo {
        &self.server
    }

    /// The PostgreSQL release that the server is, or follows.
    pub fn major_version(&self) -> u32 {
        let mut numbers = self.server_version.split(|each: char| !each.is_ascii_digit());
        numbers.next().and_then(|major| major.parse().ok()).unwrap_or(0)
    }

    pub fn is_wakeline(&self) -> bool {
        self.server_version.contains("Wakeline")
    }

    /// Runs statements by the simple protocol, and returns the rows of all of them.
    pub fn query(&mut self, text: &str) -> Result<Vec<Row>> {
        self.submit(text)?;
        self.finish()
    }

    /// The same, for what gives exactly one row.
    pub fn query_row(&mut self, text: &str) -> Result<Row> {
        let rows = <[Row; 1]>::try_from(self.query(text)?);
        rows.map(|[row]| row).map_err(|rows| malformed(format!("{} rows for one", rows.len())))
    }

    /// Runs a `COPY TO STDOUT`. After an error in `each_row`, the connection is of no more use.
    pub(crate) fn copy_out(
        &mut self,
        statement: &str,
        mut each_row: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.begin_copy(statement, b'H')?;
        loop {
            self.wire.await_message(None)?;
            match self.wire.take() {
                (b'd', row) => each_row(row)?,
                (b'c', _) => return self.finish().map(drop),
                (tag, body) => pass_over(tag, body)?,
            }
        }
    }

    /// Sends a statement, and waits for the `response` that opens its data.
    pub(crate) fn begin_copy(&mut self, statement: &str, response: u8) -> Result<()> {
        self.submit(statement)?;
        loop {
            self.wire.await_message(None)?;
            match self.wire.take() {
                (tag, _) if tag == response => break,
                (b'E', body) => {
                    let refusal = report(body)?;
                    // Once the rest of the answer is read, the connection can be used again.
                    drop(self.finish_by(Some(parting_time())));
                    return Err(refusal);
                }
                (tag, body) => pass_over(tag, body)?,
            }
        }
        // A server that is sending sees for itself that its client has gone.
        self.busy = false;
        Ok(())
    }

    fn submit(&mut self, text: &str) -> Result<()> {
        let mut message = BytesMut::new();
        frontend::query(text, &mut message).map_err(unsendable)?;
        self.busy = true;
        self.wire.send(&message)
    }

    fn finish(&mut self) -> Result<Vec<Row>> {
        self.finish_by(None)
    }

    fn finish_by(&mut self, deadline: Option<Instant>) -> Result<Vec<Row>> {
        let (mut rows, mut bytes, mut failure) = (Vec::new(), 0, None);
        loop {
            // A server that ends the connection says why first.
            let deadline = failure.as_ref().map(|_| parting_time()).or(deadline);
            if let Err(lost) = self.wire.await_message(deadline) {
                return Err(failure.unwrap_or(lost));
            }
            match self.wire.take() {
                (b'Z', _) => break,
                (b'T' | b'C' | b'I', _) => {}
                (b'D', body) => {
                    bytes += body.len() + size_of::<Row>();
                    rows.push(row(Fields(body))?);
                }
                (tag, body) => failure = failure.or(pass_over(tag, body).err()),
            }
            if bytes > RESULT_BYTES_MAX {
                let message = format!("a result is larger than {} MB", RESULT_BYTES_MAX >> 20);
                return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
        }
        self.busy = false;
        failure.map_or(Ok(rows), Err)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.busy {
            // Or it would go on, and might yet create a slot that nobody knows of.
            self.canceller.cancel();
        }
        // It only spares the server a line in its log.
        drop(self.wire.send(b"X\0\0\0\x04"));
    }
}

/// By when a server that has reported an error must be ready again.
fn parting_time() -> Instant {
    Instant::now() + connect::DEFAULT_TIMEOUT
}

fn row(mut fields: Fields<'_>) -> Result<Row> {
    let values = (0..fields.u16()?).map(|_| match fields.u32()? {
        u32::MAX => Ok(None),
        length => Ok(Some(text(fields.bytes(length as usize)?)?.to_owned())),
    });
    values.collect::<Result<_>>().map(Row)
}

/// Deals with a message that is not the expected one.
pub(crate) fn pass_over(tag: u8, body: &[u8]) -> Result<()> {
    match tag {
        b'E' => Err(report(body)?),
        b'N' => report(body).map(|notice| tracing::info!("the publisher says: {notice}")),
        b'S' | b'A' => Ok(()),
        _ => Err(malformed(format_args!("an unexpected message of type {:?}", char::from(tag)))),
    }
}

/// Never fatal, since it is not this server's session that ends.
fn report(body: &[u8]) -> Result<Error> {
    let (mut fields, mut parts) = (Fields(body), std::collections::HashMap::new());
    while let kind @ 1.. = fields.u8()? {
        parts.insert(kind, String::from_utf8_lossy(fields.terminated()?).into_owned());
    }
    let code = parts.get(&b'C').and_then(|code| SqlState::parse(code));
    let mut error = Error::new(
        code.unwrap_or(SqlState::PROTOCOL_VIOLATION),
        parts.remove(&b'M').unwrap_or_default(),
    );
    for (kind, add) in [(b'D', Error::detail as fn(_, String) -> _), (b'H', Error::hint)] {
        error = parts.remove(&kind).into_iter().fold(error, add);
    }
    Ok(error)
}

fn unsendable(cause: std::io::Error) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, format!("could not encode a message: {cause}"))
}

/// Always in quotes, since servers differ in their keywords.
pub fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
