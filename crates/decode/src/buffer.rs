//! The message that a plugin is writing.

use std::fmt;
use std::io::Write;

use wakeline_types::Result;

use crate::plugin::{Emit, Output};

/// The capacity that the buffer keeps from one message to the next.
const KEPT_BYTES: usize = 1 << 20;

pub(crate) trait Buffer {
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self;

    fn print(&mut self, item: impl fmt::Display) -> &mut Self;

    /// Emits the message, and empties the buffer for the next.
    fn send(&mut self, emit: &mut Emit<'_>) -> Result<()>;

    /// Like [`send`](Self::send), but emits an [`Output::Preamble`].
    fn send_preamble(&mut self, emit: &mut Emit<'_>) -> Result<()>;
}

impl Buffer for Vec<u8> {
    #[inline]
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.extend_from_slice(bytes.as_ref());
        self
    }

    fn print(&mut self, item: impl fmt::Display) -> &mut Self {
        write!(self, "{item}").expect("a vector takes any write");
        self
    }

    #[inline]
    fn send(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        let sent = emit(Output::Message(self));
        self.clear();
        self.shrink_to(KEPT_BYTES);
        sent
    }

    fn send_preamble(&mut self, emit: &mut Emit<'_>) -> Result<()> {
        let sent = emit(Output::Preamble(self));
        self.clear();
        sent
    }
}
