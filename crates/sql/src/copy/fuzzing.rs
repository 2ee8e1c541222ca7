//! The entry point for the `COPY` target in `fuzz/`.

use wakeline_types::Result;
use wakeline_value::{Style, TextEncoding, Type, Value, utf8_text};

use super::{Input, Options, Reader, Writer};
use crate::ast::Statement;
use crate::output::{CopyLink, Format, ResultColumn};

/// A client that sends back what it is sent, `piece_bytes` at a time.
struct Echo {
    data: Vec<u8>,
    piece_bytes: usize,
}

impl CopyLink for Echo {
    fn begin_in(&mut self, _format: Format, _columns: usize) -> Result<()> {
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<u8>>> {
        let length = self.piece_bytes.min(self.data.len());
        Ok((length > 0).then(|| self.data.drain(..length).collect()))
    }

    fn begin_out(&mut self, _format: Format, _columns: usize) -> Result<()> {
        Ok(())
    }

    fn send(&mut self, data: &[u8]) -> Result<()> {
        self.data.extend(data);
        Ok(())
    }

    fn end_out(&mut self) -> Result<()> {
        Ok(())
    }
}

/// `input` is a line of options, followed by the data for two text columns. Checks that the result
/// does not depend on how the data is split into messages, and that written rows read back equal.
pub fn copy(input: &[u8]) {
    let Some(end) = input.iter().position(|byte| *byte == b'\n') else { return };
    let Ok(written) = utf8_text(&input[..end]) else { return };
    let Ok(statements) = crate::syntax::parse(&format!("COPY t FROM STDIN {written}")) else {
        return;
    };
    let [Statement::Copy(statement)] = &statements[..] else { return };
    let columns = ["a", "b"].map(|name| ResultColumn::computed(name, Type::Text));
    let Ok(options) = Options::new(&statement.options, &columns, true, TextEncoding::UTF8) else {
        return;
    };
    let data = &input[end + 1..];
    let read = |data: &[u8], piece_bytes| {
        rows(&mut Echo { data: data.to_vec(), piece_bytes }, &options, &columns)
    };
    let whole = read(data, usize::MAX);
    assert_eq!(read(data, 2), whole);

    // Some options prevent a round trip. As in PostgreSQL, `NULL` and `FORCE_*` can make a value
    // look like the null marker. With `ENCODING`, an escape may have no equivalent character.
    let lossy = |name: &str| name == "null" || name == "encoding" || name.starts_with("force_");
    let Ok(rows) = whole else { return };
    if !statement.options.iter().any(|(name, _)| lossy(&name.text)) {
        let mut echo = Echo { data: Vec::new(), piece_bytes: 0 };
        let mut writer = Writer::begin(&mut echo, &options, &columns).expect("a header");
        rows.iter().for_each(|row| writer.row(&mut echo, row, &Style::default()).expect("a row"));
        writer.end(&mut echo).expect("a trailer");
        assert_eq!(read(&echo.data, usize::MAX), Ok(rows));
    }
}

fn rows(link: &mut Echo, options: &Options, columns: &[ResultColumn]) -> Result<Vec<Vec<Value>>> {
    let mut reader = Reader::new(Input::new(link), options, columns);
    let mut rows = Vec::new();
    reader.begin()?;
    while reader.next()? {
        let value = |field: Option<&[u8]>| field.map(utf8_text).transpose().map(Value::from);
        rows.push(reader.fields().map(value).collect::<Result<_>>()?);
    }
    Ok(rows)
}
