//! The messages inside a replication stream, and a consumer that acknowledges only when told to.

use std::time::Instant;

use bytes::Buf;

use super::wire::ServerError;
use super::{Connection, Lsn, PATIENCE};

#[derive(Debug)]
pub enum Frame {
    Data { position: Lsn, payload: Vec<u8> },
    Keepalive { position: Lsn, wants_reply: bool },
}

impl Connection {
    /// An `Err` is the end of the stream, with the reason if the server gave one.
    #[track_caller]
    pub fn next_frame(&mut self) -> Result<Frame, ServerError> {
        let body = loop {
            match self.receive() {
                Some((b'd', body)) => break body,
                Some((b'E', body)) => return Err(ServerError::parse(&body)),
                Some((b'N' | b'S', _)) => {}
                _ => return Err(ServerError::default()),
            }
        };
        let mut body = &body[..];
        let (kind, position) = (body.get_u8(), Lsn(body.get_u64()));
        Ok(match (kind, body) {
            (b'w', _) => Frame::Data { position, payload: body[16..].to_vec() },
            (b'k', [_, _, _, _, _, _, _, _, reply]) => {
                Frame::Keepalive { position, wants_reply: *reply == 1 }
            }
            _ => panic!("unknown frame {kind}: {body:?}"),
        })
    }

    /// Reports `position` as written, flushed and applied.
    pub fn acknowledge(&mut self, position: Lsn) {
        let position = position.0.to_be_bytes();
        self.send(b'd', &[&b"r"[..], &position, &position, &position, &[0; 9]].concat());
    }
}

/// Reads a `test_decoding` slot.
pub struct Consumer {
    pub connection: Connection,
    pub last_commit: Lsn,
}

impl Consumer {
    #[track_caller]
    pub fn start(mut connection: Connection, slot: &str) -> Consumer {
        let options = r#"("include-xids" '0', "skip-empty-xacts")"#;
        let answer =
            connection.query(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 {options}"));
        assert!(answer.copying, "{answer:?}");
        Consumer { connection, last_commit: Lsn::ZERO }
    }

    /// The lines between the next BEGIN and its COMMIT.
    #[track_caller]
    pub fn next_transaction(&mut self) -> Vec<String> {
        let (mut lines, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        loop {
            match self.connection.next_frame().unwrap() {
                Frame::Keepalive { wants_reply, .. } => {
                    assert!(Instant::now() < deadline, "no commit came");
                    if wants_reply {
                        self.connection.acknowledge(Lsn::ZERO);
                    }
                }
                Frame::Data { position, payload } if payload == b"COMMIT" => {
                    self.last_commit = position;
                    assert_eq!(lines.remove(0), "BEGIN");
                    return lines;
                }
                Frame::Data { payload, .. } => lines.push(String::from_utf8(payload).unwrap()),
            }
        }
    }

    pub fn acknowledge(&mut self) {
        self.connection.acknowledge(self.last_commit);
    }

    /// Reads until the server ends the stream, and returns its reason.
    #[track_caller]
    pub fn ending(&mut self) -> ServerError {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "the stream went on");
            if let Err(error) = self.connection.next_frame() {
                return error;
            }
        }
    }
}
