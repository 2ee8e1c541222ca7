//! A consistent copy of the base, taken while checkpoints go on.
//!
//! A backup must know the size and the checkpoint of the copy in advance, and LMDB's own copy
//! function reports neither. This module uses the same method as that function. It saves the two
//! meta pages while no writer runs. It then keeps a read transaction open, so that no page they
//! refer to is reused while the rest of the file is read.

use std::fs::File;
use std::io::{self, Read};

use heed::{RoTxn, WithoutTls};
use wakeline_types::{IoContext, Result};

use crate::base::{Base, InBase};

pub struct BaseCopy {
    /// The checkpoint that the copy holds.
    pub checkpoint: Vec<u8>,
    pub size: u64,
    content: io::Chain<io::Cursor<Vec<u8>>, io::Take<File>>,
    _pin: RoTxn<'static, WithoutTls>,
}

impl Base {
    pub fn copy(&self) -> Result<BaseCopy> {
        let mut file = File::open(&self.path).on("open file", &self.path)?;
        let no_writer = self.env.write_txn().in_base()?;
        let pin = self.env.clone().static_read_txn().in_base()?;
        let mut roots = vec![0; 2 * self.versions.stat(&pin).in_base()?.page_size as usize];
        file.read_exact(&mut roots).on("read file", &self.path)?;
        let size = file.metadata().on("measure", &self.path)?.len();
        drop(no_writer);
        let rest = file.take(size - roots.len() as u64);
        let checkpoint = self.checkpoint(&pin)?.ok_or_else(crate::base::damaged)?;
        Ok(BaseCopy { checkpoint, size, content: io::Cursor::new(roots).chain(rest), _pin: pin })
    }
}

impl Read for BaseCopy {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.content.read(buffer)
    }
}
