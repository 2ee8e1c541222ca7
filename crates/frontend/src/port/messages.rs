//! The layout of each message that the server sends.

use bytes::BufMut;
use wakeline_sql::{Format, ResultColumn, TransactionStatus};
use wakeline_types::{Error, Oid, Pid, Result, Severity, SqlState};
use wakeline_value::{Style, Type, Value};

use super::outbox::Outbox;

/// The limit on a row, well within the signed 32-bit length that clients read.
const MAX_ROW_BYTES: usize = 1 << 30;

/// The length that marks a null value.
const ABSENT: i32 = -1;

/// Writes a string without any zero bytes inside it. Those would end the string early, and the rest
/// would be read as other fields.
fn put_string(body: &mut Vec<u8>, text: impl AsRef<[u8]>) {
    text.as_ref().split(|byte| *byte == 0).for_each(|part| body.put_slice(part));
    body.put_u8(0);
}

fn put_copy_formats(body: &mut Vec<u8>, format: Format, columns: usize) {
    body.put_u8(format as u8);
    body.put_u16(columns as u16);
    (0..columns).for_each(|_| body.put_u16(format as u16));
}

fn column_count(count: usize) -> Result<i16> {
    i16::try_from(count).map_err(|_| {
        let message = format!("a result can have at most {} columns", i16::MAX);
        Error::new(SqlState::TOO_MANY_COLUMNS, message)
    })
}

impl Outbox {
    pub fn negotiate_version(&mut self, (major, minor): (u16, u16), unknown_options: &[String]) {
        self.message(b'v', |body| {
            body.put_u16(major);
            body.put_u16(minor);
            body.put_u32(unknown_options.len() as u32);
            unknown_options.iter().for_each(|name| put_string(body, name));
        });
    }

    pub fn authentication(&mut self, step: u32, data: &[u8]) {
        self.message(b'R', |body| {
            body.put_u32(step);
            body.put_slice(data);
        });
    }

    pub fn authentication_ok(&mut self) {
        self.message(b'R', |body| body.put_u32(0));
    }

    pub fn backend_key(&mut self, pid: Pid, secret: u32) {
        self.message(b'K', |body| {
            body.put_i32(pid.0);
            body.put_u32(secret);
        });
    }

    pub fn parameter_status(&mut self, name: &str, value: &str) {
        let value = self.encoding.encode_lossy(value);
        self.message(b'S', |body| {
            put_string(body, name);
            put_string(body, value);
        });
    }

    pub fn notification(&mut self, notification: &wakeline_engine::Notification) {
        let texts = [&notification.channel, &notification.payload];
        let texts = texts.map(|text| self.encoding.encode_lossy(text));
        self.message(b'A', |body| {
            body.put_i32(notification.sender.0);
            texts.into_iter().for_each(|text| put_string(body, text));
        });
    }

    pub fn ready_for_query(&mut self, status: TransactionStatus) {
        let letter = match status {
            TransactionStatus::Idle => b'I',
            TransactionStatus::InTransaction => b'T',
            TransactionStatus::Failed => b'E',
        };
        self.message(b'Z', |body| body.put_u8(letter));
    }

    /// An ErrorResponse or a NoticeResponse, by its severity.
    ///
    /// As in PostgreSQL, an error that the client's encoding cannot express is replaced by 22P05. A
    /// notice or a fatal error may follow a commit, so those are always sent, with a lossy
    /// encoding.
    pub fn report(&mut self, error: &Error) {
        let position = error.position.map(|character| character.to_string());
        let constraint = |part: usize| error.constraint.as_ref().map(|names| names[part].as_str());
        let column = |part: usize| error.column.as_ref().map(|names| names[part].as_str());
        let fields = [
            (b'S', Some(error.severity.as_str())),
            (b'V', Some(error.severity.as_str())),
            (b'C', Some(error.code.as_str())),
            (b'M', Some(error.message.as_str())),
            (b'D', error.detail.as_deref()),
            (b'H', error.hint.as_deref()),
            (b'W', error.context.as_deref()),
            (b'P', position.as_deref()),
            (b's', constraint(0).or(column(0))),
            (b't', constraint(1).or(column(1))),
            (b'c', column(2)),
            (b'n', constraint(2)),
            (b'R', error.routine),
        ];
        let encoding = self.encoding;
        let mut texts = fields.iter().filter_map(|(_, text)| *text);
        if error.severity == Severity::Error
            && let Some(untranslatable) = texts.find_map(|text| encoding.encode(text).err())
        {
            return self.report(&untranslatable);
        }
        self.message(if error.severity < Severity::Error { b'N' } else { b'E' }, |body| {
            for (field, text) in fields {
                if let Some(text) = text {
                    body.put_u8(field);
                    put_string(body, encoding.encode_lossy(text));
                }
            }
            body.put_u8(0);
        });
    }

    pub fn parse_complete(&mut self) {
        self.message(b'1', |_| {});
    }

    pub fn bind_complete(&mut self) {
        self.message(b'2', |_| {});
    }

    pub fn close_complete(&mut self) {
        self.message(b'3', |_| {});
    }

    pub fn portal_suspended(&mut self) {
        self.message(b's', |_| {});
    }

    pub fn parameter_description(&mut self, types: &[Type]) {
        self.message(b't', |body| {
            body.put_u16(types.len() as u16);
            types.iter().for_each(|ty| body.put_u32(ty.oid().0));
        });
    }

    /// A RowDescription, or without columns, a NoData. Columns beyond `formats` are text.
    pub fn result_description(
        &mut self,
        columns: Option<&[ResultColumn]>,
        formats: &[Format],
    ) -> Result<()> {
        let Some(columns) = columns else {
            self.message(b'n', |_| {});
            return Ok(());
        };
        let count = column_count(columns.len())?;
        let encoding = self.encoding;
        let body = self.begin(b'T');
        body.put_i16(count);
        for (place, column) in columns.iter().enumerate() {
            put_string(body, encoding.encode(&column.name)?);
            let (table, number) = column.source.column.unwrap_or((Oid(0), 0));
            body.put_u32(table.0);
            body.put_u16(number);
            let (type_id, length, typmod) = column.reported_type();
            body.put_u32(type_id.0);
            body.put_i16(length);
            body.put_i32(typmod.0);
            body.put_i16(*formats.get(place).unwrap_or(&Format::Text) as i16);
        }
        self.end();
        Ok(())
    }

    pub fn data_row(
        &mut self,
        values: &[Value],
        binary: &[Option<Type>],
        style: &Style,
    ) -> Result<()> {
        let body = self.begin(b'D');
        let row_start = body.len();
        body.put_i16(column_count(values.len())?);
        for (place, value) in values.iter().enumerate() {
            body.put_i32(ABSENT);
            if value.is_null() {
                continue;
            }
            let start = body.len();
            match binary.get(place) {
                Some(Some(ty)) => {
                    value.write_binary(*ty, body);
                    style.encoding.encode_written_binary(*ty, body, start)?;
                }
                _ => {
                    value.write_text(style, body);
                    style.encoding.encode_written(body, start)?;
                }
            }
            if body.len() - row_start > MAX_ROW_BYTES {
                let message = "a row of the result is longer than 1 GB";
                return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                    .hint("Select fewer columns at once."));
            }
            let length = (body.len() - start) as u32;
            body[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
        self.end();
        Ok(())
    }

    pub fn command_complete(&mut self, tag: &str) {
        self.message(b'C', |body| put_string(body, tag));
    }

    pub fn empty_query(&mut self) {
        self.message(b'I', |_| {});
    }

    pub fn copy_in_response(&mut self, format: Format, columns: usize) {
        self.message(b'G', |body| put_copy_formats(body, format, columns));
    }

    pub fn copy_out_response(&mut self, format: Format, columns: usize) {
        self.message(b'H', |body| put_copy_formats(body, format, columns));
    }

    pub fn copy_rows(&mut self, data: &[u8]) {
        self.message(b'd', |body| body.put_slice(data));
    }

    /// Sends a CopyBothResponse with no columns.
    pub fn copy_both_response(&mut self) {
        self.message(b'W', |body| body.put_bytes(0, 3));
    }

    /// In streams and base backups, each piece of the copy begins with a `kind` of its own.
    pub fn copy_data(&mut self, kind: u8, parts: &[&[u8]]) {
        self.message(b'd', |body| {
            body.put_u8(kind);
            parts.iter().for_each(|part| body.put_slice(part));
        });
    }

    pub fn copy_done(&mut self) {
        self.message(b'c', |_| {});
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_null_differs_from_empty_text() {
        let mut outbox = Outbox::default();
        let values = [Value::Int(42), Value::Null, Value::Text("".into())];
        outbox.data_row(&values, &[], &Style::default()).unwrap();
        assert_eq!(outbox.unsent(), b"D\0\0\0\x14\0\x03\0\0\0\x0242\xff\xff\xff\xff\0\0\0\0");
    }

    #[test]
    fn a_message_cannot_forge_a_field() {
        let mut outbox = Outbox::default();
        outbox.report(&Error::corrupt("a\0Hb"));
        assert!(outbox.unsent().ends_with(b"CXX001\0MaHb\0\0"));
    }
}
