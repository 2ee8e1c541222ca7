//! Cancels a running statement, which the protocol does over a second connection.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;

/// Names one session of a server. Any thread may use it.
#[derive(Clone, Copy)]
pub struct Canceller {
    pub(crate) address: SocketAddr,
    pub(crate) process_id: i32,
    pub(crate) secret_key: i32,
}

impl Canceller {
    /// Returns when the request has been sent. The server does not say whether it had any effect.
    pub fn cancel(&self, connect_timeout: Duration) -> io::Result<()> {
        let mut request = BytesMut::new();
        frontend::cancel_request(self.process_id, self.secret_key, &mut request);
        TcpStream::connect_timeout(&self.address, connect_timeout)?.write_all(&request)
    }
}
