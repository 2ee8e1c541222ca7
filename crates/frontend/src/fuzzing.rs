//! The entry points for `fuzz/`.

use wakeline_types::Result;

use crate::port::{Fields, Inbox, Kind, Message};
pub use crate::replication::fuzzing::replication_command;
use crate::replication::fuzzing::stream_message;
use crate::startup::Startup;

/// `input` is all that a client sends. How it is cut into pieces must make no difference.
pub fn protocol(input: &[u8]) {
    let (first_packet, messages) = frames(input, input.len().max(1));
    if let Some(parameters) = first_packet.as_ref().and_then(|packet| packet.get(4..)) {
        let _ = Startup::parse(Fields::new(parameters));
    }
    for message in &messages {
        let _ = read(message);
    }
    assert_eq!(frames(input, 7), (first_packet, messages));
}

fn frames(input: &[u8], piece_bytes: usize) -> (Option<Vec<u8>>, Vec<Message>) {
    let mut inbox = Inbox::default();
    let mut first_packet = None;
    let mut messages = Vec::new();
    let mut rest = input;
    let limit = 1 << 20;
    let mut take_all = || -> Result<()> {
        while !rest.is_empty() {
            let room = inbox.room();
            let (piece, later) = rest.split_at(piece_bytes.min(room.len()).min(rest.len()));
            room[..piece.len()].copy_from_slice(piece);
            inbox.mark_received(piece.len());
            rest = later;
            if first_packet.is_none() {
                first_packet = inbox.take_first_packet()?;
            }
            while first_packet.is_some()
                && let Some(message) = inbox.take_message(limit)?
            {
                messages.push(message);
            }
        }
        Ok(())
    };
    let _ = take_all();
    (first_packet, messages)
}

/// Parses a message's fields as its handler does, without running anything in a session.
fn read(message: &Message) -> Result<()> {
    let mut fields = Fields::new(&message.body);
    match message.kind {
        Kind::CopyData => return stream_message(&message.body),
        Kind::Parse => drop((fields.string()?, fields.string()?, fields.list(Fields::u32)?)),
        Kind::Bind => {
            let _names = (fields.string()?, fields.string()?);
            drop((
                fields.list(Fields::u16)?,
                fields.list(Fields::value)?,
                fields.list(Fields::u16)?,
            ));
        }
        _ => drop(fields.string()?.to_owned()),
    }
    fields.end()
}
