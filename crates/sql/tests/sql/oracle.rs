//! Just enough of a client to put the same queries to a real PostgreSQL.

use std::io::{Read, Write};
use std::net::TcpStream;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use wakeline_types::Oid;

use crate::harness::Transcript;

pub struct Oracle(TcpStream);

impl Oracle {
    /// Connects to a new, empty database on a server that trusts the user `postgres`.
    pub fn fresh(port: u16) -> Oracle {
        let mut first = Oracle::connect(port, "postgres");
        first.transcript("DROP DATABASE IF EXISTS wakeline_scripts WITH (FORCE)");
        first.transcript(
            "CREATE DATABASE wakeline_scripts TEMPLATE template0 ENCODING 'UTF8' LOCALE 'C'",
        );
        Oracle::connect(port, "wakeline_scripts")
    }

    fn connect(port: u16, database: &str) -> Oracle {
        let (mut oracle, mut message) =
            (Oracle(TcpStream::connect(("127.0.0.1", port)).unwrap()), BytesMut::new());
        let parameters = [("user", "postgres"), ("database", database), ("TimeZone", "UTC")];
        frontend::startup_message(parameters, &mut message).unwrap();
        oracle.exchange(&message);
        oracle
    }

    pub fn transcript(&mut self, query: &str) -> Transcript {
        let mut message = BytesMut::new();
        frontend::query(query, &mut message).unwrap();
        self.exchange(&message)
    }

    fn exchange(&mut self, message: &[u8]) -> Transcript {
        self.0.write_all(message).unwrap();
        let mut transcript = Transcript::default();
        loop {
            let mut header = [0; 5];
            self.0.read_exact(&mut header).unwrap();
            let mut body = vec![0; number(&mut &header[1..], 4) as usize - 4];
            self.0.read_exact(&mut body).unwrap();
            let body = &mut &body[..];
            match header[0] {
                b'Z' => return transcript,
                b'T' => transcript.header((0..number(body, 2)).map(|_| {
                    let (name, rest) = (string(body), take(body, 18));
                    (name, Oid(number(&mut &rest[6..], 4)))
                })),
                b'D' => transcript.values((0..number(body, 2)).map(|_| {
                    let length = Some(number(body, 4)).filter(|length| *length != u32::MAX)?;
                    Some(String::from_utf8_lossy(take(body, length as usize)).into_owned())
                })),
                b'C' => transcript.tag(&string(body)),
                b'I' => transcript.tag("EMPTY"),
                b'E' | b'N' => {
                    let [_, severity, code] = [(); 3].map(|()| string(body));
                    transcript.report(&severity[1..], &code[1..]);
                }
                _ => {}
            }
        }
    }
}

fn take<'a>(body: &mut &'a [u8], count: usize) -> &'a [u8] {
    body.split_off(..count).unwrap()
}

fn number(body: &mut &[u8], width: usize) -> u32 {
    take(body, width).iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

fn string(body: &mut &[u8]) -> String {
    let length = body.iter().position(|byte| *byte == 0).unwrap();
    String::from_utf8_lossy(&take(body, length + 1)[..length]).into_owned()
}
