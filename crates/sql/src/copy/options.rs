//! The options of a `COPY`, checked against each other and against its columns.

use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, TextEncoding, Type, Value};

use crate::ast::{Locate, Name, OptionValue};
use crate::output::{Format, ResultColumn};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Text,
    Csv,
    Binary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Header {
    None,
    Present,
    /// `HEADER MATCH`: the header must name the columns in order.
    Matching,
}

pub struct Options {
    pub layout: Layout,
    pub header: Header,
    /// The encoding of the lines, or in the binary format, of the text within values.
    pub encoding: TextEncoding,
    pub delimiter: u8,
    pub null: String,
    pub quote: u8,
    pub escape: u8,
    /// This field and the next two have one entry for each column.
    pub force_quote: Vec<bool>,
    pub force_not_null: Vec<bool>,
    pub force_null: Vec<bool>,
}

impl Options {
    pub fn new(
        written: &[(Name, OptionValue)],
        columns: &[ResultColumn],
        incoming: bool,
        client_encoding: TextEncoding,
    ) -> Result<Options> {
        let find = |wanted: &str| written.iter().find(|(name, _)| name.text == wanted);
        let layout =
            find("format").map_or(Ok(Layout::Text), |(name, value)| layout(name, value))?;
        let is_csv = layout == Layout::Csv;
        let mut options = Options {
            layout,
            header: Header::None,
            encoding: client_encoding,
            delimiter: if is_csv { b',' } else { b'\t' },
            null: if is_csv { "" } else { "\\N" }.into(),
            quote: b'"',
            escape: b'"',
            force_quote: vec![false; columns.len()],
            force_not_null: vec![false; columns.len()],
            force_null: vec![false; columns.len()],
        };
        for (place, (name, value)) in written.iter().enumerate() {
            if written[..place].iter().any(|(earlier, _)| earlier.text == name.text) {
                let message = "conflicting or redundant options";
                return Err(name.at.mark(Error::new(SqlState::SYNTAX_ERROR, message)));
            }
            options.check_applies(&name.text, incoming).at(name.at)?;
            options.set(name, value, columns, incoming).at(name.at)?;
        }
        if find("escape").is_none() {
            options.escape = options.quote;
        }
        // As in PostgreSQL, the `ENCODING` option does not apply to the binary format.
        if layout == Layout::Binary {
            options.encoding = client_encoding;
        }
        options.check_markers().map(|()| options)
    }

    pub fn format(&self) -> Format {
        if self.layout == Layout::Binary { Format::Binary } else { Format::Text }
    }

    fn check_applies(&self, name: &str, incoming: bool) -> Result<()> {
        let fault = |code, why| Err(Error::new(code, format!("COPY option \"{name}\" {why}")));
        match name {
            "quote" | "escape" | "force_quote" | "force_not_null" | "force_null"
                if self.layout != Layout::Csv =>
            {
                fault(SqlState::FEATURE_NOT_SUPPORTED, "requires CSV mode")
            }
            "delimiter" | "null" if self.layout == Layout::Binary => {
                fault(SqlState::SYNTAX_ERROR, "cannot be used in BINARY mode")
            }
            "force_quote" if incoming => {
                fault(SqlState::FEATURE_NOT_SUPPORTED, "cannot be used with COPY FROM")
            }
            "force_not_null" | "force_null" | "freeze" if !incoming => {
                fault(SqlState::INVALID_PARAMETER_VALUE, "cannot be used with COPY TO")
            }
            _ => Ok(()),
        }
    }

    fn set(
        &mut self,
        name: &Name,
        value: &OptionValue,
        columns: &[ResultColumn],
        incoming: bool,
    ) -> Result<()> {
        match name.text.as_str() {
            "format" => {}
            // `FREEZE` is accepted and ignored, because rows never need freezing here.
            "freeze" => drop(switch(name, value)?),
            "header" => self.header = self.header(name, value, incoming)?,
            "delimiter" => self.delimiter = character(name, value)?,
            "null" => self.null = text(name, value)?.to_owned(),
            "quote" => self.quote = character(name, value)?,
            "escape" => self.escape = character(name, value)?,
            "force_quote" => self.force_quote = chosen(name, value, columns)?,
            "force_not_null" => self.force_not_null = chosen(name, value, columns)?,
            "force_null" => self.force_null = chosen(name, value, columns)?,
            "encoding" => self.encoding = encoding(name, value)?,
            other @ ("default" | "on_error" | "reject_limit" | "log_verbosity") => {
                return Err(Error::unsupported(format_args!("the COPY option \"{other}\"")));
            }
            other => {
                let message = format!("option \"{other}\" not recognized");
                return Err(Error::new(SqlState::SYNTAX_ERROR, message));
            }
        }
        Ok(())
    }

    fn header(&self, name: &Name, value: &OptionValue, incoming: bool) -> Result<Header> {
        let header = match value {
            OptionValue::Text(word) if word.eq_ignore_ascii_case("match") => Header::Matching,
            _ if switch(name, value)? => Header::Present,
            _ => return Ok(Header::None),
        };
        match (header, self.layout) {
            (_, Layout::Binary) => Err(Error::unsupported("HEADER in BINARY mode")),
            (Header::Matching, _) if !incoming => {
                Err(Error::unsupported("HEADER MATCH in COPY TO"))
            }
            _ => Ok(header),
        }
    }

    /// Rejects a delimiter, quote or null marker that would make the output ambiguous to read back.
    fn check_markers(&self) -> Result<()> {
        let is_csv = self.layout == Layout::Csv;
        let null = self.null.as_bytes();
        let fault = match self.delimiter {
            b'\r' | b'\n' => "COPY delimiter cannot be newline or carriage return",
            b'\\' | b'.' | b'a'..=b'z' | b'0'..=b'9' if !is_csv => {
                "COPY delimiter cannot be a character that escapes use"
            }
            delimiter if is_csv && delimiter == self.quote => {
                "COPY delimiter and quote must be different"
            }
            delimiter if null.contains(&delimiter) => "COPY null must not hold the delimiter",
            _ if self.null.contains(['\r', '\n']) => "COPY null must not hold the end of a line",
            _ if is_csv && null.contains(&self.quote) => "COPY null must not hold the quote",
            _ => return Ok(()),
        };
        Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, fault))
    }
}

fn requires(name: &Name, what: &str) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, format!("{} requires {what}", name.text))
}

fn text<'a>(name: &Name, value: &'a OptionValue) -> Result<&'a str> {
    match value {
        OptionValue::Text(text) => Ok(text),
        _ => Err(requires(name, "a value")),
    }
}

fn layout(name: &Name, value: &OptionValue) -> Result<Layout> {
    match text(name, value)? {
        "text" => Ok(Layout::Text),
        "csv" => Ok(Layout::Csv),
        "binary" => Ok(Layout::Binary),
        other => Err(name.at.mark(Error::new(
            SqlState::INVALID_PARAMETER_VALUE,
            format!("COPY format \"{other}\" not recognized"),
        ))),
    }
}

fn encoding(name: &Name, value: &OptionValue) -> Result<TextEncoding> {
    TextEncoding::named(text(name, value)?)?.ok_or_else(|| {
        let message = "argument to option \"encoding\" must be a valid encoding name";
        Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
            .hint("Name an encoding, such as UTF8, LATIN1 or WIN1252.")
    })
}

fn switch(name: &Name, value: &OptionValue) -> Result<bool> {
    match value {
        OptionValue::Absent => Ok(true),
        _ => Value::parse(Type::Bool, text(name, value)?, &Style::default())
            .map_err(|_| requires(name, "a Boolean value"))?
            .as_bool(),
    }
}

fn character(name: &Name, value: &OptionValue) -> Result<u8> {
    match text(name, value)?.as_bytes() {
        [byte] => Ok(*byte),
        _ => Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            format!("COPY {} must be a single one-byte character", name.text),
        )),
    }
}

fn chosen(name: &Name, value: &OptionValue, columns: &[ResultColumn]) -> Result<Vec<bool>> {
    let names = match value {
        OptionValue::AllColumns => return Ok(vec![true; columns.len()]),
        OptionValue::Columns(names) => names,
        _ => return Err(requires(name, "a list of columns")),
    };
    let mut chosen = vec![false; columns.len()];
    for name in names {
        let place =
            columns.iter().position(|column| column.name == name.text).ok_or_else(|| {
                let message = format!("column \"{}\" is not among those of the COPY", name.text);
                name.at.mark(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message))
            })?;
        chosen[place] = true;
    }
    Ok(chosen)
}
