//! A blocking socket to a server of the PostgreSQL protocol, with or without TLS.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::{ClientConnection, StreamOwned};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::{ClientTls, Encryption, POSTGRESQL_ALPN, channel_binding};

/// A connection to a server. The socket's timeouts and non-blocking mode apply to it. Flush after
/// writing, because TLS buffers its output.
pub enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

impl Stream {
    /// Sets up TLS on a new blocking socket, if `encryption` and the server agree on it.
    pub fn negotiate(
        server: &ConnInfo,
        mut socket: TcpStream,
        encryption: Encryption,
    ) -> Result<Stream> {
        let direct =
            encryption == Encryption::Required && server.get("sslnegotiation") == Some("direct");
        if encryption == Encryption::Off {
            return Ok(Stream::Plain(socket));
        }
        if !direct && !offers_tls(&mut socket)? {
            return match encryption {
                Encryption::Required => Err(ClientTls::not_offered(server)),
                _ => Ok(Stream::Plain(socket)),
            };
        }
        let ClientTls { config, name } = ClientTls::new(server, POSTGRESQL_ALPN)?;
        let mut tls = ClientConnection::new(config, name)
            .map_err(|cause| ClientTls::failure(server, cause))?;
        while tls.is_handshaking() {
            tls.complete_io(&mut socket).map_err(|cause| match direct {
                true => ClientTls::direct_handshake_failure(server, &cause),
                false => ClientTls::handshake_failure(server, &cause),
            })?;
        }
        // A direct connection sends no `SSLRequest`, so only ALPN confirms that the server speaks
        // the PostgreSQL protocol.
        if direct && tls.alpn_protocol() != Some(POSTGRESQL_ALPN) {
            return Err(ClientTls::failure(server, "the server did not agree to the protocol")
                .hint("Use sslnegotiation=postgres with a server older than PostgreSQL 17."));
        }
        Ok(Stream::Tls(Box::new(StreamOwned::new(tls, socket))))
    }

    /// The underlying socket, for setting timeouts, waiting and shutting down. Wait on it only
    /// after a read would block, because TLS may have buffered bytes that are no longer in the
    /// socket.
    pub fn socket(&self) -> &TcpStream {
        match self {
            Stream::Plain(socket) => socket,
            Stream::Tls(stream) => &stream.sock,
        }
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self, Stream::Tls(_))
    }

    pub(crate) fn channel_binding(&self) -> Option<Vec<u8>> {
        let Stream::Tls(stream) = self else { return None };
        channel_binding(stream.conn.peer_certificates()?.first()?)
    }
}

/// Sends an `SSLRequest`, and returns whether the server accepts it. Exactly one byte is read, so
/// that unencrypted bytes after the answer cannot be mistaken for part of the TLS session.
pub fn offers_tls(socket: &mut TcpStream) -> Result<bool> {
    let mut request = BytesMut::new();
    let mut answer = [0];
    frontend::ssl_request(&mut request);
    socket.write_all(&request).and_then(|()| socket.read_exact(&mut answer)).map_err(|cause| {
        let message = match cause.kind() {
            io::ErrorKind::UnexpectedEof => "the server closed the connection".to_owned(),
            io::ErrorKind::WouldBlock => "the server did not answer in time".to_owned(),
            _ => format!("the connection to the server was lost: {cause}"),
        };
        Error::new(SqlState::CONNECTION_FAILURE, message)
    })?;
    match &answer {
        b"S" => Ok(true),
        b"N" => Ok(false),
        b"E" => Err(Error::new(SqlState::UNABLE_TO_CONNECT, "the server refused the connection")),
        _ => Err(Error::new(SqlState::PROTOCOL_VIOLATION, "invalid protocol message")
            .hint("Check that the port is that of a Wakeline or PostgreSQL server.")),
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Stream::Plain(socket) => socket.read(buffer),
            Stream::Tls(stream) => stream.read(buffer),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Stream::Plain(socket) => socket.write(bytes),
            Stream::Tls(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Stream::Plain(socket) => socket.flush(),
            Stream::Tls(stream) => stream.flush(),
        }
    }
}
