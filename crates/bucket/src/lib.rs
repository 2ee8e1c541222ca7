//! Named objects that are written once and never replaced, in a directory or in S3.
//!
//! Invariants:
//! - An object is whole and durable once [`Bucket::create`] has returned. No reader sees a part of one.
//! - No error holds a credential.
//! - No cloud's metadata address is asked for anything, unless the URL says so.
//!
//! No locks of its own.

mod s3;
mod store;

use std::cell::Cell;
use std::sync::Arc;

use wakeline_settings::ArchiveUrl;
use wakeline_types::Result;

/// No object that is larger is read. Wakeline writes none near this size, so it needs no multipart upload.
pub const OBJECT_BYTES_MAX: u64 = 64 << 20;

/// An object's name is a folder, a slash and a name within that folder.
///
/// Every call blocks. It fails with `57P03` if the bucket cannot be used just now, whatever the cause.
pub trait Bucket: Send + Sync {
    fn create(&self, name: &str, content: Vec<u8>) -> Result<Creation>;

    /// Returns `None` if there is no such object.
    fn read(&self, name: &str) -> Result<Option<Vec<u8>>>;

    /// The whole names of all the objects in `folder`, in any order.
    fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// An object that is already gone is no error.
    fn remove(&self, names: &[String]) -> Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Creation {
    Created,
    /// The name was taken, and that object is unchanged.
    Exists,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// A directory is made if it is missing. An S3 bucket must exist.
    Write,
}

type Opener = fn() -> Arc<dyn Bucket>;

thread_local! {
    static SIMULATED: Cell<Option<Opener>> = const { Cell::new(None) };
}

/// Makes every URL name the simulator's bucket, on the calling thread.
pub fn simulate(opener: Option<Opener>) {
    SIMULATED.set(opener);
}

pub fn open(url: &ArchiveUrl, access: Access) -> Result<Arc<dyn Bucket>> {
    match SIMULATED.get() {
        Some(opener) => Ok(opener()),
        None => Ok(Arc::new(store::Store::open(url, access)?)),
    }
}
