//! A client that costs as little as it can, since it shares the machine with the servers.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use bytes::BytesMut;
use postgres_protocol::message::frontend;

const BUFFER_BYTES: usize = 1 << 20;
/// What comes before a plugin's message in XLogData.
const DATA_HEADER_BYTES: usize = 25;

pub struct Client {
    socket: TcpStream,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl Client {
    pub fn open(port: u16, parameters: &[(&str, &str)]) -> io::Result<Client> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_nodelay(true)?;
        let mut client = Client { socket, buffer: vec![0; BUFFER_BYTES], unread: 0..0 };
        let mut request = BytesMut::new();
        let parameters = parameters.iter().copied().chain([("user", "postgres")]);
        frontend::startup_message(parameters, &mut request)?;
        client.socket.write_all(&request)?;
        client.answer().map(|_| client)
    }

    /// Streams a `pgoutput` slot, for the publication `p`.
    pub fn consumer(port: u16, slot: &str) -> Client {
        let mut client = Client::open(port, &[("replication", "database")]).unwrap();
        client.query(&format!(
            "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names 'p')"
        ));
        client
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) {
        self.try_send(tag, body).unwrap();
    }

    fn try_send(&mut self, tag: u8, body: &[u8]) -> io::Result<()> {
        let length = (body.len() as u32 + 4).to_be_bytes();
        self.socket.write_all(&[&[tag][..], &length, body].concat())
    }

    /// The last row, with `|` between its values. It also returns when a copy begins.
    pub fn try_query(&mut self, text: &str) -> io::Result<String> {
        self.try_send(b'Q', &[text.as_bytes(), &[0]].concat())?;
        self.answer()
    }

    pub fn query(&mut self, text: &str) -> String {
        self.try_query(text).unwrap_or_else(|error| panic!("{text}: {error}"))
    }

    pub fn answer(&mut self) -> io::Result<String> {
        let mut outcome = Ok(String::new());
        loop {
            match self.receive() {
                Ok((b'D', row)) => outcome = Ok(values(row).collect::<Vec<_>>().join("|")),
                Ok((b'E', report)) => {
                    outcome = Err(io::Error::other(String::from_utf8_lossy(report)))
                }
                Ok((b'Z' | b'W' | b'G', _)) => return outcome,
                Ok(_) => {}
                Err(closed) => return outcome.and(Err(closed)),
            }
        }
    }

    /// Reads a stream up to its `count`th message of this `kind` from now.
    pub fn await_messages(&mut self, kind: u8, mut count: u64) {
        while count > 0 {
            let (tag, body) = self.receive().unwrap();
            assert_eq!(tag, b'd', "{}", String::from_utf8_lossy(body));
            match body[0] {
                b'w' => count -= u64::from(body[DATA_HEADER_BYTES] == kind),
                b'k' if body[17] == 1 => self.send(b'd', &[&b"r"[..], &[0; 33]].concat()),
                _ => {}
            }
        }
    }

    fn receive(&mut self) -> io::Result<(u8, &[u8])> {
        loop {
            if let [tag, a, b, c, d, rest @ ..] = &self.buffer[self.unread.clone()] {
                let (tag, length) = (*tag, u32::from_be_bytes([*a, *b, *c, *d]) as usize - 4);
                if length <= rest.len() {
                    self.unread.start += 5 + length;
                    let body = &self.buffer[self.unread.start - length..self.unread.start];
                    return Ok((tag, body));
                }
            }
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
            match self.socket.read(&mut self.buffer[self.unread.end..])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length => self.unread.end += length,
            }
        }
    }
}

/// Those of a DataRow. A null is empty.
fn values(row: &[u8]) -> impl Iterator<Item = String> {
    let mut rest = &row[2..];
    std::iter::from_fn(move || {
        let length = i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?).max(0);
        Some(String::from_utf8_lossy(rest.split_off(..length as usize)?).into_owned())
    })
}
