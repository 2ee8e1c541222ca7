//! Compresses an archive as it is sent, and limits the rate of the compressed output.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use wakeline_types::{Backend, Error, Result, SqlState};

use crate::compression::{Algorithm, Compression};
use crate::throttle::Throttle;

/// The encoder's output that has not been sent yet.
#[derive(Clone, Default)]
struct Pending(Rc<RefCell<Vec<u8>>>);

impl Write for Pending {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

enum Encoder {
    None(Pending),
    Gzip(flate2::write::GzEncoder<Pending>),
    Lz4(lz4::Encoder<Pending>),
    Zstd(zstd::Encoder<'static, Pending>),
}

impl Encoder {
    fn new(compression: Compression, out: Pending) -> io::Result<Encoder> {
        let Compression { algorithm, level, workers, long } = compression;
        Ok(match algorithm {
            Algorithm::None => Encoder::None(out),
            Algorithm::Gzip => {
                let level = u32::try_from(level).map(flate2::Compression::new).unwrap_or_default();
                Encoder::Gzip(flate2::write::GzEncoder::new(out, level))
            }
            Algorithm::Lz4 => {
                let mut builder = lz4::EncoderBuilder::new();
                builder.level(level.unsigned_abs()).block_size(lz4::BlockSize::Max256KB);
                Encoder::Lz4(builder.build(out)?)
            }
            Algorithm::Zstd => {
                let mut encoder = zstd::Encoder::new(out, level)?;
                // More threads than cores would use memory for buffers and be no faster.
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                encoder.multithread(workers.unwrap_or(0).clamp(0, cores as i32).unsigned_abs())?;
                if let Some(long) = long {
                    encoder.long_distance_matching(long)?;
                }
                Encoder::Zstd(encoder)
            }
        })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Encoder::None(out) => out.write_all(bytes),
            Encoder::Gzip(encoder) => encoder.write_all(bytes),
            Encoder::Lz4(encoder) => encoder.write_all(bytes),
            Encoder::Zstd(encoder) => encoder.write_all(bytes),
        }
    }

    fn finish(self) -> io::Result<()> {
        match self {
            Encoder::None(_) => Ok(()),
            Encoder::Gzip(encoder) => encoder.finish().map(drop),
            Encoder::Lz4(encoder) => encoder.finish().1,
            Encoder::Zstd(encoder) => encoder.finish().map(drop),
        }
    }
}

fn failed(cause: io::Error) -> Error {
    Error::new(SqlState::IO_ERROR, format!("could not compress the base backup: {cause}"))
        .hint("Ask for a lower level or fewer workers, or compress on the client.")
}

/// Sends the compressed bytes at the permitted rate.
struct ThrottledOutput<'a> {
    pending: Pending,
    throttle: Throttle,
    backend: &'a Backend,
}

impl ThrottledOutput<'_> {
    fn drain(&mut self, out: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut pending = self.pending.0.borrow_mut();
        for piece in pending.chunks(self.throttle.piece_bytes()) {
            out(piece)?;
            self.throttle.pause_after(piece.len(), self.backend)?;
        }
        pending.clear();
        Ok(())
    }
}

pub struct Compressor<'a> {
    encoder: Encoder,
    output: ThrottledOutput<'a>,
}

impl<'a> Compressor<'a> {
    /// `max_rate_kb` is in kilobytes a second, and counts the bytes after compression.
    pub fn new(
        compression: Compression,
        max_rate_kb: Option<u32>,
        backend: &'a Backend,
    ) -> Result<Compressor<'a>> {
        let pending = Pending::default();
        let encoder = Encoder::new(compression, pending.clone()).map_err(failed)?;
        let output = ThrottledOutput { pending, throttle: Throttle::new(max_rate_kb), backend };
        Ok(Compressor { encoder, output })
    }

    /// Takes the next bytes of the archive. It gives `out` whatever is ready, which may be nothing,
    /// in pieces of at most [`PIECE_BYTES`](crate::PIECE_BYTES).
    pub fn write(&mut self, bytes: &[u8], out: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.encoder.write(bytes).map_err(failed)?;
        self.output.drain(out)
    }

    pub fn finish(mut self, out: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.encoder.finish().map_err(failed)?;
        self.output.drain(out)
    }
}
