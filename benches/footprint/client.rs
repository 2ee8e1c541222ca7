//! A connection that stays open, so that a timing holds no process start and no handshake.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

pub struct Client {
    socket: TcpStream,
    input: BytesMut,
}

impl Client {
    pub fn connect(port: u16) -> io::Result<Client> {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_nodelay(true)?;
        let (mut client, mut request) =
            (Client { socket, input: BytesMut::new() }, BytesMut::new());
        frontend::startup_message([("user", "postgres")], &mut request)?;
        client.exchange(&request)?;
        Ok(client)
    }

    /// The last row, with `|` between its values. An error's text starts with its SQLSTATE.
    pub fn try_query(&mut self, sql: &str) -> io::Result<String> {
        let mut request = BytesMut::new();
        frontend::query(sql, &mut request)?;
        self.exchange(&request)
    }

    pub fn query(&mut self, sql: &str) -> String {
        self.try_query(sql).unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    fn exchange(&mut self, request: &[u8]) -> io::Result<String> {
        self.socket.write_all(request)?;
        let mut outcome = Ok(String::new());
        loop {
            match self.receive()? {
                Message::DataRow(row) => {
                    let text = |range| Ok(String::from_utf8_lossy(&row.buffer()[range]));
                    let values = row.ranges().map(|range| text(range.unwrap_or(0..0)));
                    outcome = Ok(values.collect::<Vec<_>>()?.join("|"));
                }
                Message::ErrorResponse(error) => {
                    let parts: Vec<_> = error
                        .fields()
                        .filter(|field| Ok(matches!(field.type_(), b'C' | b'M')))
                        .map(|field| Ok(String::from_utf8_lossy(field.value_bytes()).into_owned()))
                        .collect()?;
                    outcome = Err(io::Error::other(parts.join(": ")));
                }
                Message::ReadyForQuery(_) => return outcome,
                _ => {}
            }
        }
    }

    fn receive(&mut self) -> io::Result<Message> {
        loop {
            if let Some(message) = Message::parse(&mut self.input)? {
                return Ok(message);
            }
            let mut buffer = [0; 4096];
            match self.socket.read(&mut buffer)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                length => self.input.extend_from_slice(&buffer[..length]),
            }
        }
    }
}
