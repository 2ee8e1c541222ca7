//! The syntax of configuration files: `name = value` lines, comments and include directives.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use wakeline_types::{Error, IoContext, Result, SqlState, disk};

use crate::quantity::split_while;

const FILE_BYTES_MAX: u64 = 4 << 20;
const INCLUDE_DEPTH_MAX: usize = 10;
const FILES_MAX: usize = 1000;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// One line that sets a value, or one override from the command line.
#[derive(Clone, Debug)]
pub(crate) struct Assignment {
    pub name: String,
    pub value: String,
    /// Completes "... in".
    pub origin: String,
}

impl Assignment {
    /// Adds to `error` where the assignment was written.
    pub fn blame(&self, error: Error) -> Error {
        let located = Error::new(error.code, format!("{} in {}", error.message, self.origin));
        let located = error.detail.iter().fold(located, Error::detail);
        error.hint.iter().fold(located, Error::hint)
    }
}

/// A line of a configuration file, with its line ending, that sets `name` to exactly `value`.
pub fn assignment_line(name: &str, value: &str) -> String {
    let quoted =
        value.replace('\\', r"\\").replace('\'', "''").replace('\n', r"\n").replace('\r', r"\r");
    format!("{name} = '{quoted}'\n")
}

/// Gathers the assignments of files and of those they include, in order.
#[derive(Default)]
pub(crate) struct Reader {
    pub assignments: Vec<Assignment>,
    files_read: usize,
}

impl Reader {
    /// A missing file is an empty one.
    pub fn read(&mut self, path: &Path) -> Result<()> {
        self.include(read_if_present(path)?, path, 0)
    }

    fn include(&mut self, lines: Vec<Assignment>, path: &Path, depth: usize) -> Result<()> {
        self.files_read += 1;
        for line in lines {
            let target = path.with_file_name("").join(&line.value);
            let (targets, read): (_, fn(&Path) -> _) = match line.name.to_lowercase().as_str() {
                "include" => (Ok(vec![target]), read_file),
                "include_if_exists" => (Ok(vec![target]), read_if_present),
                "include_dir" => (files_in(&target), read_file),
                _ => {
                    self.assignments.push(line);
                    continue;
                }
            };
            for target in targets.map_err(|error| line.blame(error))? {
                if depth == INCLUDE_DEPTH_MAX || self.files_read >= FILES_MAX {
                    let error = Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, "too many includes");
                    return Err(line.blame(error).hint(format!(
                        "At most {FILES_MAX} files are read, {INCLUDE_DEPTH_MAX} deep. \
                         Check that no file includes itself."
                    )));
                }
                let included = read(&target).map_err(|error| match error.code {
                    SqlState::SYNTAX_ERROR => error,
                    _ => line.blame(error),
                })?;
                self.include(included, &target, depth + 1)?;
            }
        }
        Ok(())
    }
}

fn files_in(directory: &Path) -> Result<Vec<std::path::PathBuf>> {
    let names = disk::list_directory(directory)?.into_iter();
    let names = names.filter(|name| name.ends_with(".conf") && !name.starts_with('.'));
    Ok(names.map(|name| directory.join(name)).filter(|path| !path.is_dir()).collect())
}

/// The lines of one file. Include directives are returned, not followed.
pub(crate) fn read_if_present(path: &Path) -> Result<Vec<Assignment>> {
    match read_file(path) {
        Err(error) if error.code == SqlState::UNDEFINED_FILE => Ok(Vec::new()),
        outcome => outcome,
    }
}

fn read_file(path: &Path) -> Result<Vec<Assignment>> {
    parse(&read_text(path)?, path)
}

/// A configuration file's text, however an editor saved it. Every line ends in a line feed.
pub fn read_text(path: &Path) -> Result<String> {
    let unusable = |why: &str| {
        let message = format!("configuration file \"{}\" {why}", path.display());
        Error::new(SqlState::CONFIG_FILE_ERROR, message)
    };
    // Opening a pipe would wait for a writer.
    if !path.metadata().on("open configuration file", path)?.is_file() {
        return Err(unusable("is not a regular file"));
    }
    let mut bytes = Vec::new();
    let file = File::open(path).on("open configuration file", path)?;
    file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes).on("read configuration file", path)?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(unusable(&format!("is larger than {} MB", FILE_BYTES_MAX >> 20)));
    }
    let text = decode(&bytes);
    if text.contains('\0') {
        return Err(unusable("contains zero bytes").hint("Save it as UTF-8."));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n").replace(BYTE_ORDER_MARK, ""))
}

/// A configuration file that is fit to send to another machine: the same bytes, unless a
/// connection string in it has a password.
pub fn without_passwords(bytes: Vec<u8>) -> Vec<u8> {
    const NAME: &str = "primary_conninfo";
    let cleaned = |line: &str| {
        // One that is commented out may still be good.
        let bare = line.trim_start_matches(['#', ' ', '\t']);
        let setting = parse(bare, Path::new("")).ok()?.pop()?;
        let server = crate::ConnInfo::parse(&setting.value).ok()?;
        let (public, comment) = (server.without_secrets(), &line[..line.len() - bare.len()]);
        (setting.name.eq_ignore_ascii_case(NAME) && public != server)
            .then(|| format!("{comment}{}", assignment_line(NAME, &public.to_string())))
    };
    let text = decode(&bytes);
    let lines = || text.split_inclusive(['\n', '\r']);
    if lines().all(|line| cleaned(line).is_none()) {
        return bytes;
    }
    lines().map(|line| cleaned(line).unwrap_or_else(|| line.to_owned())).collect::<String>().into()
}

/// The text is UTF-8 unless a byte order mark says otherwise. Bytes that are not text become
/// U+FFFD, which is an error everywhere but in a comment.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let (text, _encoding, _had_errors) = encoding_rs::UTF_8.decode(bytes);
    text.into_owned()
}

pub(crate) fn parse(text: &str, path: &Path) -> Result<Vec<Assignment>> {
    let mut assignments = Vec::new();
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        // A mark can begin any line, once files have been joined.
        let line = line.trim_start_matches(BYTE_ORDER_MARK).trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let origin = format!("file \"{}\" line {number}", path.display());
        let (name, rest) = split_while(line, |next| next.is_alphanumeric() || "_.$".contains(next));
        let value = match name {
            "" => Err("Write name = value, or begin a comment with #."),
            _ => parse_value(rest),
        };
        let value = value.map_err(|hint| {
            let near = line.split([' ', '\t', '=']).next().unwrap_or_default();
            let near = &near[..near.floor_char_boundary(64)];
            let message = format!("syntax error in {origin}, near \"{near}\"");
            Error::new(SqlState::SYNTAX_ERROR, message).hint(hint)
        })?;
        assignments.push(Assignment { name: name.to_owned(), value, origin });
    }
    Ok(assignments)
}

/// Reads what follows a name. The error is a hint.
fn parse_value(text: &str) -> Result<String, &'static str> {
    let ends = |rest: &str| matches!(rest.trim_start().chars().next(), None | Some('#'));
    if !text.is_empty()
        && !text.starts_with(|next: char| next.is_whitespace() || "='".contains(next))
    {
        return Err("Write name = value.");
    }
    let text = text.trim_start();
    let text = text.strip_prefix('=').unwrap_or(text).trim_start();
    if ends(text) {
        return Err("The value is missing. Write '' for an empty one.");
    }
    let (value, rest) = match text.strip_prefix('\'') {
        Some(quoted) => unquote(quoted).ok_or("The closing quote is missing.")?,
        None => {
            let (word, rest) =
                split_while(text, |next| next.is_alphanumeric() || "_-+.:/".contains(next));
            (word.to_owned(), rest)
        }
    };
    if value.contains([char::REPLACEMENT_CHARACTER, '\0'])
        || rest.starts_with(char::REPLACEMENT_CHARACTER)
    {
        return Err("The value is not valid text. Save the file as UTF-8.");
    }
    match ends(rest) {
        true => Ok(value),
        false => Err("Put the whole value in plain single quotes, and double any quote inside it."),
    }
}

/// Reads up to the closing quote, and returns the value and what follows.
fn unquote(text: &str) -> Option<(String, &str)> {
    let mut value = Vec::new();
    let mut rest = text.as_bytes();
    loop {
        let (byte, length) = match rest {
            [] => return None,
            [b'\'', b'\'', ..] => (b'\'', 2),
            [b'\'', after @ ..] => {
                let after = &text[text.len() - after.len()..];
                return Some((String::from_utf8_lossy(&value).into_owned(), after));
            }
            [b'\\', b'0'..=b'7', ..] => {
                let digits = rest[1..].iter().take(3).take_while(|d| matches!(d, b'0'..=b'7'));
                digits
                    .fold((0, 1), |(byte, length), digit| (byte << 3 | (digit - b'0'), length + 1))
            }
            [b'\\', b'b', ..] => (0x08, 2),
            [b'\\', b'f', ..] => (0x0C, 2),
            [b'\\', b'n', ..] => (b'\n', 2),
            [b'\\', b'r', ..] => (b'\r', 2),
            [b'\\', b't', ..] => (b'\t', 2),
            [b'\\', byte, ..] => (*byte, 2),
            [byte, ..] => (*byte, 1),
        };
        value.push(byte);
        rest = &rest[length..];
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn read(bytes: &[u8]) -> Result<Vec<String>> {
        let lines = parse(&decode(bytes), Path::new("f"))?;
        Ok(lines.iter().map(|line| format!("{}={}", line.name, line.value)).collect())
    }

    #[test]
    fn a_file_reads_the_same_however_an_editor_saved_it() {
        let text = "# Größe\n\na 64MB\n\tb\t=\t'it''s #1' # isn't\nc=-1\nd = '\\303\\251\\t\\''";
        let expected = ["a=64MB", "b=it's #1", "c=-1", "d=é\t'"];
        let marked = format!("{BYTE_ORDER_MARK}{text}");
        for saved in [
            text.as_bytes().to_vec(),
            text.replace('\n', "\r\n").into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            text.chars().map(|latin1| latin1 as u8).collect(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into_bytes(),
        ] {
            assert_eq!(read(&saved).unwrap(), expected);
        }
    }

    #[test]
    fn a_malformed_line_is_named() {
        let lines: [&[u8]; 9] = [
            b"size = 64 MB",
            b"size = \"on\"",
            "size = ‘on’".as_bytes(),
            b"size = 'open",
            b"size = on;",
            b"size =",
            b"size: 1",
            b"size = 'caf\xe9'",
            b"size = '\\0'",
        ];
        for line in lines {
            let error = read(&[b"a = 1\r\n", line].concat()).unwrap_err();
            assert!(error.message.contains("\"f\" line 2, near \"size"), "{error}");
        }
    }

    #[test]
    fn any_value_survives_being_written() {
        let value = "a 'b' \\n \n\r # é";
        assert_eq!(read(assignment_line("x", value).as_bytes()).unwrap(), [format!("x={value}")]);
    }

    #[test]
    fn includes_are_read_in_place_and_cannot_loop() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(directory.path().join(name), text).unwrap();
        let values = || {
            let mut reader = Reader::default();
            reader.read(&directory.path().join("main"))?;
            Ok::<String, Error>(reader.assignments.into_iter().map(|line| line.value).collect())
        };
        fs::create_dir(directory.path().join("d")).unwrap();
        write("main", "a=1\ninclude_dir 'd'\ninclude_if_exists = 'absent'\na=5");
        write("d/1.conf", "a=2\ninclude 'other'");
        write("d/other", "a=3");
        write("d/2.conf", "a=4");
        assert_eq!(values().unwrap(), "12345");
        write("d/other", "include '../main'");
        assert_eq!(values().unwrap_err().code, SqlState::PROGRAM_LIMIT_EXCEEDED);
        write("d/other", "include 'absent'");
        assert!(values().unwrap_err().message.ends_with("other\" line 1"));
    }
}
