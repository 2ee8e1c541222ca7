//! Converts a data directory of format 1 on a node's disk, for a sweep to strike.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use wakeline_engine::{Expectations, NeededLog, Role};
use wakeline_types::{Error, Inspection, Lsn};

use crate::cluster::cluster;
use crate::disk::Unsynced;
use crate::machine::is_injected;
use crate::scheduler::violate;

const FIXTURE: &[u8] = include_bytes!("../../../tests/fixtures/format-1-store.tar.gz");

/// What `wakeline check` says of the store.
#[derive(Default)]
struct Report(String);

impl Inspection for Report {
    fn damage(&mut self, damage: Error) {
        violate(format_args!("the converted directory is damaged: {damage}"));
    }

    fn remark(&mut self, remark: String) {
        if let Some((count, _)) = remark.split_once(" row versions") {
            self.0 = count.into();
        }
    }

    fn progress(&mut self, _part: &'static str, _done_bytes: u64, _total_bytes: u64) {}
}

pub struct OldDirectory {
    path: Arc<PathBuf>,
    node: usize,
    versions: String,
}

/// Checks all of a directory, in either format, and returns its count of row versions.
fn check(path: &Path) -> String {
    let mut report = Report::default();
    let expected = Expectations { role: Role::Primary, log_end: Lsn::ZERO };
    wakeline_engine::check(path, expected, &mut report).unwrap_or_else(|cause| violate(cause));
    report.0
}

impl OldDirectory {
    pub fn unpack(node: usize) -> OldDirectory {
        let root = cluster().root.join("format-1");
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(FIXTURE));
        archive.unpack(&root).expect("the fixture can be unpacked");
        let path = root.join("data");
        OldDirectory { versions: check(&path), path: Arc::new(path), node }
    }

    /// Opens the store, as a start does, until that succeeds. The directory must be whole after
    /// every try.
    pub fn convert(&self) {
        let cluster = cluster();
        loop {
            cluster.await_up(self.node);
            self.require_whole();
            let path = self.path.clone();
            match cluster.on(self.node, move |_| NeededLog::of(&path)) {
                Some(Ok(_)) => break,
                Some(Err(cause)) if !is_injected(&cause) => violate(cause),
                _ => {}
            }
        }
    }

    pub fn lose_power_and_check(&self) {
        cluster().crash(self.node, Some(Unsynced::Dropped));
        cluster().await_up(self.node);
        self.require_whole();
    }

    fn require_whole(&self) {
        let versions = check(&self.path);
        if versions != self.versions {
            violate(format_args!("a conversion has turned {} into {versions}", self.versions));
        }
    }
}
