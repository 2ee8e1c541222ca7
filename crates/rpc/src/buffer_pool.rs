//! Reuses the buffers of large messages. The allocator returns a freed buffer of that size to the kernel, so a
//! stream of them would have every page faulted in anew.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

/// Holds as many buffers as have been in use at once, until it is cleared.
#[derive(Default)]
pub(crate) struct BufferPool {
    /// The messages that have been handed out, oldest first. They are dropped in that order too.
    lent: VecDeque<Bytes>,
}

impl BufferPool {
    pub fn copy_of(&mut self, bytes: &[u8]) -> Bytes {
        let unused = self.lent.pop_front_if(|oldest| oldest.is_unique());
        let mut buffer = unused.map(BytesMut::from).unwrap_or_default();
        buffer.clear();
        buffer.extend_from_slice(bytes);
        self.lent.push_back_mut(buffer.freeze()).clone()
    }

    pub fn clear(&mut self) {
        self.lent.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_only_once_its_message_has_been_dropped() {
        let mut pool = BufferPool::default();
        let first = pool.copy_of(&[1; 100]);
        let second = pool.copy_of(&[2; 100]);
        assert_eq!(first, [1; 100][..]);
        let address = first.as_ptr();
        drop(first);
        let third = pool.copy_of(&[3; 100]);
        assert_eq!((third.as_ptr(), second[0], third[0]), (address, 2, 3));
    }
}
