//! A client that hides nothing of PostgreSQL's protocol, and can break its rules on purpose.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use bytes::Buf;

use super::{PATIENCE, Port};

const PROTOCOL_3_0: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;

#[derive(Debug)]
pub struct Connection {
    socket: BufReader<TcpStream>,
    /// The latest of each ParameterStatus.
    pub parameters: BTreeMap<String, String>,
    /// The body of BackendKeyData.
    pub key: Vec<u8>,
}

/// Everything that a server said up to ReadyForQuery, the start of a COPY, or its hanging up.
#[derive(Debug, Default)]
pub struct Answer {
    /// Each as `name:type oid`.
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
    pub tags: Vec<String>,
    pub error: Option<ServerError>,
    pub notices: Vec<String>,
    pub copying: bool,
    pub closed: bool,
}

#[derive(Debug, Default)]
pub struct ServerError {
    pub severity: String,
    pub code: String,
    /// The message, the detail, the hint and the context.
    pub text: String,
}

impl Connection {
    /// A socket on which nothing has been said.
    pub fn raw(port: &Port) -> std::io::Result<Connection> {
        Connection::raw_number(port.number)
    }

    fn raw_number(port: u16) -> std::io::Result<Connection> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_nodelay(true)?;
        Ok(Connection { socket: BufReader::new(socket), parameters: BTreeMap::new(), key: vec![] })
    }

    pub fn open(port: &Port, parameters: &[(&str, &str)]) -> Result<Connection, ServerError> {
        Connection::open_number(port.number, parameters)
    }

    pub fn open_number(port: u16, parameters: &[(&str, &str)]) -> Result<Connection, ServerError> {
        let mut connection = Connection::raw_number(port)
            .map_err(|cause| ServerError { text: cause.to_string(), ..ServerError::default() })?;
        let mut all = BTreeMap::from([("user", "postgres"), ("database", "postgres")]);
        all.extend(parameters.iter().copied());
        let pairs: String = all.iter().map(|(name, value)| format!("{name}\0{value}\0")).collect();
        connection.send_untagged(&[&PROTOCOL_3_0.to_be_bytes(), pairs.as_bytes(), b"\0"].concat());
        match connection.answer() {
            Answer { closed: true, error, .. } => Err(error.unwrap_or_default()),
            _ => Ok(connection),
        }
    }

    /// Sends a cancel request, and waits until the server has dealt with it.
    pub fn cancel(port: &Port, key: &[u8]) {
        let mut connection = Connection::raw(port).unwrap();
        connection.send_untagged(&[&CANCEL_REQUEST.to_be_bytes(), key].concat());
        assert!(connection.answer().closed);
    }

    /// A failure to send shows as a closed connection when the answer is read.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        let _ = self.socket.get_mut().write_all(bytes);
    }

    pub fn send_untagged(&mut self, body: &[u8]) {
        self.send_bytes(&[&(body.len() as u32 + 4).to_be_bytes(), body].concat());
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) {
        self.send_bytes(&[&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat());
    }

    /// The next message's tag and body, or `None` if the server has hung up.
    #[track_caller]
    pub fn receive(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        if let Err(cause) = self.socket.read_exact(&mut header) {
            assert_ne!(cause.kind(), std::io::ErrorKind::WouldBlock, "the server fell silent");
            return None;
        }
        let mut body = vec![0; (&header[1..]).get_u32() as usize - 4];
        self.socket.read_exact(&mut body).ok()?;
        Some((header[0], body))
    }

    /// Sends a query and does not wait; [`answer`](Self::answer) does.
    pub fn submit(&mut self, query: &str) {
        self.send(b'Q', &[query.as_bytes(), b"\0"].concat());
    }

    #[track_caller]
    pub fn answer(&mut self) -> Answer {
        let mut answer = Answer::default();
        while let Some((tag, body)) = self.receive() {
            let body = &mut &body[..];
            match tag {
                b'T' => answer.columns.extend((0..body.get_u16()).map(|_| column(body))),
                b'D' => answer.rows.push((0..body.get_u16()).map(|_| value(body)).collect()),
                b'C' => answer.tags.push(string(body)),
                b'E' => answer.error = Some(ServerError::parse(body)),
                b'N' => answer.notices.push(ServerError::parse(body).text),
                b'S' => drop(self.parameters.insert(string(body), string(body))),
                b'K' => self.key = body.to_vec(),
                b'Z' => return answer,
                b'W' | b'H' | b'G' => return Answer { copying: true, ..answer },
                _ => {}
            }
        }
        Answer { closed: true, ..answer }
    }

    #[track_caller]
    pub fn query(&mut self, query: &str) -> Answer {
        self.submit(query);
        self.answer()
    }

    /// Runs a query that must succeed; see [`Answer::text`].
    #[track_caller]
    pub fn sql(&mut self, query: &str) -> String {
        let answer = self.query(query);
        assert!(answer.error.is_none() && !answer.closed, "{query} failed: {:?}", answer.error);
        answer.text()
    }

    #[track_caller]
    pub fn sqlstate(&mut self, query: &str) -> String {
        self.query(query).error.unwrap_or_else(|| panic!("{query} did not fail")).code
    }
}

impl Answer {
    /// A line for each row, with `|` between its values. A null is written `null`.
    pub fn text(&self) -> String {
        let line = |row: &Vec<Option<String>>| {
            row.iter().map(|value| value.as_deref().unwrap_or("null")).collect::<Vec<_>>().join("|")
        };
        self.rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }

    /// The error's severity and SQLSTATE, such as `FATAL 57P01`.
    #[track_caller]
    pub fn failure(&self) -> String {
        let error = self.error.as_ref().unwrap_or_else(|| panic!("no error in {self:?}"));
        format!("{} {}", error.severity, error.code)
    }
}

impl ServerError {
    pub fn parse(mut body: &[u8]) -> ServerError {
        let mut error = ServerError::default();
        while let field @ 1.. = body.get_u8() {
            let text = string(&mut body);
            match field {
                b'S' => error.severity = text,
                b'C' => error.code = text,
                b'M' | b'D' | b'H' | b'W' => error.text += &format!("{text}\n"),
                _ => {}
            }
        }
        error
    }
}

fn string(body: &mut &[u8]) -> String {
    let text = std::ffi::CStr::from_bytes_until_nul(body).unwrap().to_str().unwrap().to_owned();
    body.advance(text.len() + 1);
    text
}

fn column(body: &mut &[u8]) -> String {
    let name = string(body);
    let (_table, _attribute, type_oid) = (body.get_u32(), body.get_u16(), body.get_u32());
    let (_size, _modifier, _format) = (body.get_i16(), body.get_i32(), body.get_u16());
    format!("{name}:{type_oid}")
}

fn value(body: &mut &[u8]) -> Option<String> {
    let length = usize::try_from(body.get_i32()).ok()?;
    Some(String::from_utf8(body.copy_to_bytes(length).into()).unwrap())
}
