//! Reads `pgoutput` strictly, into lines that leave out ids, positions and times.

use std::collections::HashMap;

use bytes::Buf;

#[derive(Default)]
pub struct Reader {
    /// Whether a change shows its table's whole description, rather than its name.
    pub verbose: bool,
    in_block: bool,
    /// Each table's name and description.
    tables: HashMap<u32, (String, String)>,
}

impl Reader {
    pub fn verbose() -> Reader {
        Reader { verbose: true, ..Reader::default() }
    }

    pub fn lines(&mut self, messages: &[Vec<u8>]) -> Vec<String> {
        messages.iter().map(|message| self.line(message)).collect()
    }

    pub fn line(&mut self, mut message: &[u8]) -> String {
        let body = &mut message;
        let tag = body.get_u8();
        if self.in_block && b"RIUDTM".contains(&tag) {
            body.advance(4);
        }
        let mut fixed = |words: &str, bytes: usize, named: bool| {
            body.advance(bytes);
            if named { format!("{words} {}", string(body)) } else { words.to_owned() }
        };
        let line = match tag {
            b'B' => fixed("begin", 20, false),
            b'C' => fixed("commit", 25, false),
            b'O' => fixed("origin", 8, true),
            b'b' => fixed("begin prepare", 28, true),
            b'P' => fixed("prepare", 29, true),
            b'K' => fixed("commit prepared", 29, true),
            b'r' => fixed("rollback prepared", 37, true),
            b'c' => fixed("stream commit", 29, false),
            b'p' => fixed("stream prepare", 29, true),
            _ => self.varying(tag, body),
        };
        assert!(body.is_empty(), "spare bytes after {line}");
        line
    }

    fn varying(&mut self, tag: u8, body: &mut &[u8]) -> String {
        match tag {
            b'S' => {
                assert!(!std::mem::replace(&mut self.in_block, true));
                let (_xid, first) = (body.get_u32(), body.get_u8());
                if first == 1 { "first block" } else { "block" }.into()
            }
            b'E' => {
                assert!(std::mem::take(&mut self.in_block));
                "end of block".into()
            }
            b'A' => {
                let what = if body.get_u32() == body.get_u32() { "stream" } else { "savepoint" };
                let when = if body.try_get_u128().is_ok() { " with its time" } else { "" };
                format!("abort {what}{when}")
            }
            b'R' => {
                let (id, schema, name) = (body.get_u32(), string(body), string(body));
                let identity = char::from(body.get_u8());
                let columns: Vec<_> = (0..body.get_u16()).map(|_| column(body)).collect();
                let description = format!("{schema}.{name} {identity} ({})", columns.join(", "));
                self.tables.insert(id, (name, description.clone()));
                format!("relation {description}")
            }
            b'Y' => {
                let (_id, schema, name) = (body.get_u32(), string(body), string(body));
                format!("type {schema}.{name}")
            }
            b'T' => {
                let (count, flags) = (body.get_u32(), body.get_u8());
                let tables: Vec<_> = (0..count).map(|_| self.table(body)).collect();
                format!("truncate {} with flags {flags}", tables.join(", "))
            }
            b'M' => {
                let (transactional, _position) = (body.get_u8(), body.get_u64());
                format!("message {transactional} {} {}", string(body), counted(body))
            }
            b'I' | b'U' | b'D' => {
                let mut line = format!("{} {}", char::from(tag), self.table(body));
                while let Ok(kind) = body.try_get_u8() {
                    let values: Vec<_> = (0..body.get_u16()).map(|_| value(body)).collect();
                    line += &format!(" {}({})", char::from(kind), values.join(","));
                }
                line
            }
            _ => panic!("unknown message {}", tag.escape_ascii()),
        }
    }

    fn table(&self, body: &mut &[u8]) -> &str {
        let (name, description) = self.tables.get(&body.get_u32()).expect("a described table");
        if self.verbose { description } else { name }
    }
}

fn string(body: &mut &[u8]) -> String {
    let text = std::ffi::CStr::from_bytes_until_nul(body).unwrap().to_str().unwrap().to_owned();
    body.advance(text.len() + 1);
    text
}

fn counted(body: &mut &[u8]) -> String {
    let length = body.get_u32() as usize;
    body.copy_to_bytes(length).escape_ascii().to_string()
}

/// A star marks a column of the replica identity.
fn column(body: &mut &[u8]) -> String {
    let key = if body.get_u8() == 1 { "*" } else { "" };
    // The id of a type that is not built in is each server's own.
    match (string(body), body.get_u32().min(10_000), body.get_i32()) {
        (name, ty, -1) => format!("{key}{name} {ty}"),
        (name, ty, modifier) => format!("{key}{name} {ty}/{modifier}"),
    }
}

fn value(body: &mut &[u8]) -> String {
    match body.get_u8() {
        b'n' => "null".into(),
        b'u' => "unchanged".into(),
        b't' => counted(body),
        b'b' => format!("binary {}", counted(body)),
        kind => panic!("unknown kind of value {}", kind.escape_ascii()),
    }
}
