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
        let length = (body.len() as u32 + 4).to_be_bytes();
        self.socket.write_all(&[&[tag][..], &length, body].concat()).unwrap();
    }

    /// The first value of the last row. It also returns when a copy begins.
    pub fn query(&mut self, text: &str) -> String {
        self.send(b'Q', &[text.as_bytes(), &[0]].concat());
        self.answer().unwrap_or_else(|error| panic!("{text}: {error}"))
    }

    pub fn answer(&mut self) -> io::Result<String> {
        let mut value = String::new();
        loop {
            match self.receive()? {
                (b'D', row) => {
                    let length = i32::from_be_bytes(row[2..6].try_into().unwrap()).max(0);
                    value = String::from_utf8_lossy(&row[6..][..length as usize]).into_owned();
                }
                (b'Z' | b'W' | b'G', _) => return Ok(value),
                _ => {}
            }
        }
    }

    /// Reads a stream up to its `count`th message of this `kind` from now.
    pub fn await_messages(&mut self, kind: u8, mut count: u64) {
        while count > 0 {
            let (_, body) = self.receive().unwrap();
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
                    return match tag {
                        b'E' => Err(io::Error::other(String::from_utf8_lossy(body))),
                        _ => Ok((tag, body)),
                    };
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
