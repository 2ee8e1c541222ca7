//! Formatting rows as the data of a `COPY TO`.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Value};

use super::options::{Header, Layout, Options};
use super::{BINARY_SIGNATURE, CONTROL_ESCAPES, END_MARKER, RECORD_BYTES_MAX};
use crate::output::{CopyLink, ResultColumn};

/// Sends each row in a separate message, because clients rely on that.
pub struct Writer<'a> {
    options: &'a Options,
    columns: &'a [ResultColumn],
    message: Vec<u8>,
    /// One value, before it is escaped.
    plain: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn begin(
        link: &mut dyn CopyLink,
        options: &'a Options,
        columns: &'a [ResultColumn],
    ) -> Result<Writer<'a>> {
        link.begin_out(options.format(), columns.len())?;
        let mut writer = Writer { options, columns, message: Vec::new(), plain: Vec::new() };
        if options.layout == Layout::Binary {
            // The header has no flags and no extension. Clients expect it in the first row's
            // message.
            writer.message = [BINARY_SIGNATURE, &[0; 8]].concat();
        } else if options.header != Header::None {
            let names: Vec<_> = columns.iter().map(|column| column.name.clone().into()).collect();
            writer.line(&names, &Style::default(), &[])?;
            writer.send(link)?;
        }
        Ok(writer)
    }

    pub fn row(&mut self, link: &mut dyn CopyLink, row: &[Value], style: &Style) -> Result<()> {
        match self.options.layout {
            Layout::Binary => self.tuple(row)?,
            _ => self.line(row, style, &self.options.force_quote)?,
        }
        self.send(link)
    }

    pub fn end(mut self, link: &mut dyn CopyLink) -> Result<()> {
        if self.options.layout == Layout::Binary {
            self.message.extend((-1i16).to_be_bytes());
            self.send(link)?;
        }
        link.end_out()
    }

    fn send(&mut self, link: &mut dyn CopyLink) -> Result<()> {
        link.send(&self.message).map(|()| self.message.clear())
    }

    fn check_length(&self) -> Result<()> {
        if self.message.len() <= RECORD_BYTES_MAX {
            return Ok(());
        }
        let message = format!("a row of the COPY is longer than {} MB", RECORD_BYTES_MAX >> 20);
        Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
    }

    fn tuple(&mut self, row: &[Value]) -> Result<()> {
        self.message.extend((row.len() as u16).to_be_bytes());
        for (value, column) in row.iter().zip(self.columns) {
            self.message.extend((-1i32).to_be_bytes());
            if !value.is_null() {
                let start = self.message.len();
                value.write_binary(column.ty, &mut self.message);
                self.options.encoding.encode_written_binary(column.ty, &mut self.message, start)?;
                self.check_length()?;
                let length = (self.message.len() - start) as u32;
                self.message[start - 4..start].copy_from_slice(&length.to_be_bytes());
            }
        }
        Ok(())
    }

    fn line(&mut self, row: &[Value], style: &Style, force_quote: &[bool]) -> Result<()> {
        for (place, value) in row.iter().enumerate() {
            if place > 0 {
                self.message.push(self.options.delimiter);
            }
            if value.is_null() {
                self.message.extend(self.options.null.as_bytes());
            } else {
                self.plain.clear();
                value.write_text(style, &mut self.plain);
                match self.options.layout {
                    Layout::Csv => self.quote(force_quote.get(place) == Some(&true)),
                    _ => self.escape(),
                }
            }
            self.check_length()?;
        }
        self.message.push(b'\n');
        self.options.encoding.encode_written(&mut self.message, 0)
    }

    fn escape(&mut self) {
        for &byte in &self.plain {
            match CONTROL_ESCAPES.iter().find(|(_, control)| *control == byte) {
                Some((letter, _)) => self.message.extend([b'\\', *letter]),
                None if byte == b'\\' || byte == self.options.delimiter => {
                    self.message.extend([b'\\', byte]);
                }
                None => self.message.push(byte),
            }
        }
    }

    fn quote(&mut self, forced: bool) {
        let Options { delimiter, quote, escape, ref null, .. } = *self.options;
        let is_ambiguous = self.plain == null.as_bytes()
            || self.plain == END_MARKER && self.columns.len() == 1
            || self.plain.iter().any(|byte| [delimiter, quote, b'\n', b'\r'].contains(byte));
        if !forced && !is_ambiguous {
            return self.message.extend(&self.plain);
        }
        self.message.push(quote);
        for &byte in &self.plain {
            if byte == quote || byte == escape {
                self.message.push(escape);
            }
            self.message.push(byte);
        }
        self.message.push(quote);
    }
}
