//! Parsing the data of a `COPY FROM` into records and fields.

use std::ops::Range;

use memchr::{memchr, memchr2, memchr3};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::TextEncoding;

use super::input::Input;
use super::options::{Header, Layout, Options};
use super::{BINARY_SIGNATURE, CONTROL_ESCAPES, END_MARKER, RECORD_BYTES_MAX};
use crate::output::ResultColumn;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub struct Reader<'a> {
    input: Input<'a>,
    options: &'a Options,
    columns: &'a [ResultColumn],
    /// The line on which the record begins. In the binary format, this is the record's number.
    pub line_number: u64,
    lines_ended: u64,
    /// Whether a carriage return alone ends a line. The first line decides.
    ends_with_return: Option<bool>,
    line: Vec<u8>,
    /// Whether the line has no quote and no escape. Its values are then left where they are.
    is_plain: bool,
    /// The values of any other record, without quotes or escapes. `fields` holds the range of each value,
    /// or `None` for a null.
    values: Vec<u8>,
    fields: Vec<Option<Range<usize>>>,
}

fn malformed(message: impl Into<String>) -> Error {
    Error::new(SqlState::BAD_COPY_FILE_FORMAT, message)
}

fn check_length(bytes: usize) -> Result<()> {
    if bytes <= RECORD_BYTES_MAX {
        return Ok(());
    }
    let message = format!("a row of the COPY is longer than {} MB", RECORD_BYTES_MAX >> 20);
    Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

impl<'a> Reader<'a> {
    pub fn new(input: Input<'a>, options: &'a Options, columns: &'a [ResultColumn]) -> Reader<'a> {
        Reader {
            input,
            options,
            columns,
            line_number: 1,
            lines_ended: 0,
            ends_with_return: None,
            line: Vec::new(),
            is_plain: false,
            values: Vec::new(),
            fields: Vec::new(),
        }
    }

    /// Reads what comes before the first record.
    pub fn begin(&mut self) -> Result<()> {
        if self.options.layout == Layout::Binary {
            return self.binary_header();
        }
        if self.input.skip(b"\xff\xfe")? || self.input.skip(b"\xfe\xff")? {
            return Err(Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, "the data is in UTF-16")
                .hint("Save the file as UTF-8."));
        }
        let encoding = self.options.encoding;
        if self.input.skip(BYTE_ORDER_MARK)? && !encoding.is_utf8() {
            let message = format!("the data is in UTF-8, not in {encoding}");
            return Err(Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
                .detail("It begins with the byte order mark of UTF-8.")
                .hint("Add the option ENCODING 'UTF8'."));
        }
        match self.options.header {
            Header::None => Ok(()),
            Header::Present => self.read_line().map(drop),
            Header::Matching => {
                let found = self.next()?;
                let mut pairs = self.fields().zip(self.columns);
                match found && pairs.all(|(name, column)| name == Some(column.name.as_bytes())) {
                    true => Ok(()),
                    false => Err(malformed("the header line does not name the columns in order")),
                }
            }
        }
    }

    /// Reads a record, which has a field for each column, or returns false at the end.
    pub fn next(&mut self) -> Result<bool> {
        self.values.clear();
        self.fields.clear();
        if self.options.layout == Layout::Binary {
            return self.tuple();
        }
        if !self.read_line()? || self.options.layout == Layout::Text && self.line == END_MARKER {
            return self.input.discard_rest().map(|()| false);
        }
        let mut rest = (!self.line.is_empty() || !self.columns.is_empty()).then_some(0);
        for column in self.columns {
            let missing = || {
                let error = malformed(format!("missing data for column \"{}\"", column.name));
                self.why_short().into_iter().fold(error, Error::hint)
            };
            let start = rest.ok_or_else(missing)?;
            let end = match self.options.layout {
                _ if self.is_plain => self.plain_field(start),
                Layout::Csv => self.csv_field(start),
                _ => self.text_field(start),
            };
            rest = (end < self.line.len()).then_some(end + 1);
        }
        rest.map_or(Ok(true), |_| Err(malformed("extra data after last expected column")))
    }

    /// A hint for a line with too few fields. The usual causes are a blank line or another
    /// delimiter.
    fn why_short(&self) -> Option<String> {
        if self.line.trim_ascii().is_empty() {
            return Some("The line is blank. Remove it.".to_owned());
        }
        let others = [(b';', "';'"), (b'\t', r"E'\t'"), (b',', "','"), (b'|', "'|'")].into_iter();
        let mut found =
            others.filter(|(byte, _)| self.fields.len() == 1 && self.line.contains(byte));
        let (_, written) = found.find(|(byte, _)| *byte != self.options.delimiter)?;
        Some(format!("If the file has another separator, name it, as in DELIMITER {written}."))
    }

    pub fn fields(&self) -> impl Iterator<Item = Option<&[u8]>> {
        let values = if self.is_plain { &self.line } else { &self.values };
        self.fields.iter().map(|field| field.clone().map(|range| &values[range]))
    }

    /// The encoding of the text in [`fields`](Self::fields).
    pub fn field_encoding(&self) -> TextEncoding {
        match self.options.layout {
            Layout::Binary => self.options.encoding,
            Layout::Text | Layout::Csv => TextEncoding::UTF8,
        }
    }

    /// Reads a line and converts it to UTF-8. The conversion comes before escapes are decoded,
    /// because they stand for bytes of UTF-8.
    fn read_line(&mut self) -> Result<bool> {
        let found = self.take_line()?;
        if !self.options.encoding.is_utf8() {
            self.line = self.options.encoding.decode(&self.line)?.into_owned().into_bytes();
        }
        Ok(found)
    }

    /// Reads into `line` up to the next line ending that is neither quoted nor escaped.
    fn take_line(&mut self) -> Result<bool> {
        let Options { layout, quote, escape, .. } = *self.options;
        let mut quoted = false;
        let mut escaped = false;
        self.line.clear();
        self.is_plain = true;
        self.line_number = self.lines_ended + 1;
        loop {
            let buffered = self.input.buffered()?;
            let special = match layout {
                _ if escaped => Some(0),
                Layout::Text => memchr3(b'\n', b'\r', b'\\', buffered),
                _ => memchr3(b'\n', quote, if quoted { escape } else { b'\r' }, buffered),
            };
            let plain = special.unwrap_or(buffered.len());
            check_length(self.line.len() + plain)?;
            self.line.extend_from_slice(&buffered[..plain]);
            self.input.advance(plain);
            let Some(byte) = self.input.byte()? else { break };
            self.lines_ended += u64::from(byte == b'\n');
            match byte {
                _ if std::mem::take(&mut escaped) => {}
                b'\n' | b'\r' if !quoted => return self.end_line(byte).map(|()| true),
                b'\\' if layout == Layout::Text => escaped = true,
                _ if layout == Layout::Text => {}
                _ if byte == quote => quoted = !quoted,
                _ => escaped = quoted && byte == escape,
            }
            self.is_plain &= byte != if layout == Layout::Text { b'\\' } else { quote };
            self.line.push(byte);
        }
        if quoted {
            Err(malformed("unterminated CSV quoted field"))
        } else {
            Ok(!self.line.is_empty())
        }
    }

    fn end_line(&mut self, last: u8) -> Result<()> {
        let lone_return = last == b'\r' && !self.input.skip(b"\n")?;
        self.lines_ended += u64::from(last == b'\r');
        if *self.ends_with_return.get_or_insert(lone_return) == lone_return {
            return Ok(());
        }
        let found = if lone_return { "carriage return" } else { "newline" };
        Err(malformed(format!("stray {found} found in data"))
            .hint("Within a value, quote it in CSV, or write it as an escape in text."))
    }

    /// Appends the line to `values`, from `start` up to either of two bytes. Returns where it
    /// stopped.
    fn take_until(&mut self, start: usize, [one, other]: [u8; 2]) -> usize {
        let rest = &self.line[start..];
        let length = memchr2(one, other, rest).unwrap_or(rest.len());
        self.values.extend_from_slice(&rest[..length]);
        start + length
    }

    /// Parses the field that begins at `start` in the line, and returns where it ends.
    fn plain_field(&mut self, start: usize) -> usize {
        let rest = &self.line[start..];
        let value = &rest[..memchr(self.options.delimiter, rest).unwrap_or(rest.len())];
        let is_null = value == self.options.null.as_bytes()
            && !self.options.force_not_null[self.fields.len()];
        let end = start + value.len();
        self.fields.push((!is_null).then_some(start..end));
        end
    }

    fn text_field(&mut self, start: usize) -> usize {
        let first = self.values.len();
        let delimiter = self.options.delimiter;
        let mut place = self.take_until(start, [delimiter, b'\\']);
        while self.line.get(place) == Some(&b'\\') {
            place += 1;
            if let Some((byte, length)) = unescape(&self.line[place..]) {
                self.values.push(byte);
                place += length;
            }
            place = self.take_until(place, [delimiter, b'\\']);
        }
        let is_null = &self.line[start..place] == self.options.null.as_bytes();
        self.fields.push((!is_null).then_some(first..self.values.len()));
        place
    }

    fn csv_field(&mut self, start: usize) -> usize {
        let Options { delimiter, quote, escape, ref null, .. } = *self.options;
        let first = self.values.len();
        let mut place = start;
        let mut quoted = false;
        let mut was_quoted = false;
        loop {
            place = self.take_until(place, [quote, if quoted { escape } else { delimiter }]);
            let Some(&byte) = self.line.get(place).filter(|b| quoted || **b != delimiter) else {
                break;
            };
            place += 1;
            match self.line.get(place) {
                Some(&next) if quoted && byte == escape && (next == quote || next == escape) => {
                    self.values.push(next);
                    place += 1;
                }
                _ if byte == quote => {
                    quoted = !quoted;
                    was_quoted = true;
                }
                _ => self.values.push(byte),
            }
        }
        let column = self.fields.len();
        let may_be_null = match was_quoted {
            true => self.options.force_null[column],
            false => !self.options.force_not_null[column],
        };
        let is_null = may_be_null && &self.values[first..] == null.as_bytes();
        self.fields.push((!is_null).then_some(first..self.values.len()));
        place
    }

    fn binary_header(&mut self) -> Result<()> {
        /// The header flags that a reader must understand. It may ignore the others.
        const CRITICAL_FLAGS: u32 = 0xffff_0000;
        if !self.input.skip(BINARY_SIGNATURE)? {
            return Err(malformed("COPY file signature not recognized"));
        }
        if u32::from_be_bytes(self.array()?) & CRITICAL_FLAGS != 0 {
            return Err(malformed("unrecognized critical flags in COPY file header"));
        }
        let extension = i32::from_be_bytes(self.array()?);
        self.read_value(extension).map(drop)
    }

    fn tuple(&mut self) -> Result<bool> {
        self.lines_ended += 1;
        self.line_number = self.lines_ended;
        if self.input.buffered()?.is_empty() {
            return Ok(false);
        }
        let count = i16::from_be_bytes(self.array()?);
        let expected = self.columns.len();
        match count {
            -1 if self.input.buffered()?.is_empty() => return Ok(false),
            -1 => return Err(malformed("received copy data after EOF marker")),
            _ if usize::try_from(count) == Ok(expected) => {}
            _ => return Err(malformed(format!("row field count is {count}, expected {expected}"))),
        }
        for _ in 0..count {
            let length = i32::from_be_bytes(self.array()?);
            let field = (length != -1).then(|| self.read_value(length)).transpose()?;
            self.fields.push(field);
        }
        Ok(true)
    }

    fn read_value(&mut self, length: i32) -> Result<Range<usize>> {
        let length = usize::try_from(length).map_err(|_| malformed("invalid field size"))?;
        let first = self.values.len();
        check_length(first + length)?;
        match self.input.read(length, &mut self.values)? {
            true => Ok(first..first + length),
            false => Err(cut_short()),
        }
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        for byte in &mut bytes {
            *byte = self.input.byte()?.ok_or_else(cut_short)?;
        }
        Ok(bytes)
    }
}

fn cut_short() -> Error {
    malformed("unexpected EOF in COPY data")
}

/// Decodes the escape that follows a backslash. Returns the byte and the length of the escape.
fn unescape(rest: &[u8]) -> Option<(u8, usize)> {
    let number = |skip: usize, radix: u32, most: usize| {
        let digits = rest[skip..].iter().take(most).map_while(|b| char::from(*b).to_digit(radix));
        let (value, count) = digits.fold((0, 0), |(sum, n), digit| (sum * radix + digit, n + 1));
        (count > 0).then_some((value as u8, skip + count))
    };
    match *rest.first()? {
        b'0'..=b'7' => number(0, 8, 3),
        b'x' => number(1, 16, 2).or(Some((b'x', 1))),
        other => {
            let control = CONTROL_ESCAPES.iter().find(|(letter, _)| *letter == other);
            Some((control.map_or(other, |(_, control)| *control), 1))
        }
    }
}
