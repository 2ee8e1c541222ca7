//! The data of a `COPY FROM` as one stream of bytes, wherever the client splits its messages.

use wakeline_types::Result;

use crate::output::CopyLink;

pub struct Input<'a> {
    link: &'a mut dyn CopyLink,
    piece: Vec<u8>,
    taken: usize,
    ended: bool,
}

impl<'a> Input<'a> {
    pub fn new(link: &'a mut dyn CopyLink) -> Input<'a> {
        Input { link, piece: Vec::new(), taken: 0, ended: false }
    }

    /// The unread bytes, receiving more if there are none. The result is empty only at the end.
    pub fn buffered(&mut self) -> Result<&[u8]> {
        while self.taken == self.piece.len() && !self.ended {
            let piece = self.link.receive()?;
            self.ended = piece.is_none();
            self.piece = piece.unwrap_or_default();
            self.taken = 0;
        }
        Ok(&self.piece[self.taken..])
    }

    pub fn advance(&mut self, count: usize) {
        self.taken += count;
    }

    pub fn byte(&mut self) -> Result<Option<u8>> {
        let byte = self.buffered()?.first().copied();
        self.taken += usize::from(byte.is_some());
        Ok(byte)
    }

    /// Consumes `prefix` if the unread data begins with it, and returns whether it did.
    pub fn skip(&mut self, prefix: &[u8]) -> Result<bool> {
        while self.buffered()?.len() < prefix.len()
            && prefix.starts_with(&self.piece[self.taken..])
            && !self.ended
        {
            match self.link.receive()? {
                Some(piece) => self.piece.extend(piece),
                None => self.ended = true,
            }
        }
        let found = self.piece[self.taken..].starts_with(prefix);
        self.taken += if found { prefix.len() } else { 0 };
        Ok(found)
    }

    /// Appends `count` bytes to `out`. Returns false if the data ends first.
    pub fn read(&mut self, mut count: usize, out: &mut Vec<u8>) -> Result<bool> {
        while count > 0 {
            let buffered = self.buffered()?;
            let length = buffered.len().min(count);
            if length == 0 {
                return Ok(false);
            }
            out.extend(&buffered[..length]);
            self.advance(length);
            count -= length;
        }
        Ok(true)
    }

    pub fn discard_rest(&mut self) -> Result<()> {
        while let length @ 1.. = self.buffered()?.len() {
            self.advance(length);
        }
        Ok(())
    }
}
