//! The entry point for `fuzz/`.

use crate::message::{Change, Message, RowChange};

/// Reads one message of `pgoutput`, down to its values.
pub fn pgoutput(input: &[u8]) {
    let Ok(Message::Content(content)) = Message::parse(input) else { return };
    let Ok(Change::Row(_, change)) = content.parse() else { return };
    let (old, row) = match change {
        RowChange::Insert { new: row } | RowChange::Delete { old: row } => (None, row),
        RowChange::Update { old, new } => (old, new),
    };
    let values = old.into_iter().flatten().chain(row).take_while(Result::is_ok);
    assert!(values.count() <= input.len());
}
