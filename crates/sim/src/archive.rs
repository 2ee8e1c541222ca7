//! The archive that every node shares, and its faults. It keeps what it has acknowledged.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wakeline_bucket::{Bucket, Creation};
use wakeline_types::{Error, Lsn, Result, SqlState};

use crate::cluster::cluster;
use crate::scheduler::{self, elapsed, tally, trace, violate};
use crate::settle::converge;
use crate::{chance, machine};

const URL: &str = "file:///simulated";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Down,
    Slow,
    /// It refuses new objects.
    Full,
    /// It carries a request out, and the answer is lost.
    Mute,
}

#[derive(Default)]
pub struct Archive {
    objects: RefCell<BTreeMap<String, Vec<u8>>>,
    /// The fault, and when it ends.
    fault: Cell<Option<(Fault, Duration)>>,
    /// The end of the last block that was pruned, and the node that pruned it.
    pruned: Cell<(Lsn, usize)>,
}

/// The settings of history and the archive for one run.
pub fn random_settings() -> [(&'static str, &'static str); 4] {
    [
        ("history_retention", chance::pick(&["0", "1s", "1h"])),
        ("archive_url", chance::pick(&["", "", URL])),
        ("archive_retention", chance::pick(&["1s", "7d"])),
        ("archive_timeout", "1s"),
    ]
}

pub fn is_in_use() -> bool {
    cluster().shape.settings.contains(&("archive_url", URL))
}

/// Whether the archive is pruned within a run.
pub fn is_pruned() -> bool {
    is_in_use() && cluster().shape.settings.contains(&("archive_retention", "1s"))
}

/// Whether another node has pruned the log at `position`. A node that is cut off cannot know of that.
pub fn was_pruned_by_another(position: Lsn) -> bool {
    let (end, pruner) = cluster().archive.pruned.get();
    position < end && pruner != machine::node()
}

pub fn strike(time: Duration) {
    let fault = chance::pick(&[Fault::Down, Fault::Slow, Fault::Full, Fault::Mute]);
    trace(format_args!("the archive is {fault:?}"));
    tally("faults of the archive");
    cluster().archive.fault.set(Some((fault, elapsed() + time)));
}

pub fn open() -> Arc<dyn Bucket> {
    Arc::new(Client)
}

struct Client;

impl Client {
    fn request<T>(
        &self,
        adds: bool,
        act: impl FnOnce(&mut BTreeMap<String, Vec<u8>>) -> T,
    ) -> Result<T> {
        let failed = || Err(Error::new(SqlState::CANNOT_CONNECT_NOW, machine::INJECTED));
        let fault =
            cluster().archive.fault.get().filter(|(_, end)| elapsed() < *end).map(|it| it.0);
        scheduler::stall(chance::millis(1..if fault == Some(Fault::Slow) { 800 } else { 20 }));
        if scheduler::die_if_killed()
            || fault == Some(Fault::Down)
            || adds && fault == Some(Fault::Full)
        {
            return failed();
        }
        let answer = act(&mut cluster().archive.objects.borrow_mut());
        scheduler::stall(chance::millis(0..5));
        if fault == Some(Fault::Mute) { failed() } else { Ok(answer) }
    }
}

impl Bucket for Client {
    fn create(&self, name: &str, content: Vec<u8>) -> Result<Creation> {
        self.request(true, |objects| {
            if objects.contains_key(name) {
                return Creation::Exists;
            }
            trace(format_args!("archives {name}"));
            objects.insert(name.to_owned(), content);
            Creation::Created
        })
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if name.starts_with("log/") {
            tally("blocks read from the archive");
        }
        self.request(false, |objects| objects.get(name).cloned())
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let is_inside = |name: &&String| name.split('/').next() == Some(folder);
        self.request(false, |objects| objects.keys().filter(is_inside).cloned().collect())
    }

    fn remove(&self, names: &[String]) -> Result<()> {
        self.request(false, |objects| {
            for name in names.iter().filter(|name| objects.remove(*name).is_some()) {
                trace(format_args!("removes {name} from the archive"));
                if let Some((end, _)) = name.strip_prefix("log/").and_then(|it| it.split_once('-'))
                {
                    tally("blocks pruned");
                    let end =
                        Lsn(u64::from_str_radix(end, 16).expect("a block is named by its end"));
                    cluster().archive.pruned.update(|last| last.max((end, machine::node())));
                }
            }
        })
    }
}

/// Once the faults have stopped, the archive must get all the log and a backup, and be sound.
pub fn judge() {
    if !is_in_use() {
        return;
    }
    let cluster = cluster();
    let on_primary = |ask: fn(&wakeline_engine::Engine) -> _| {
        cluster.on(cluster.primary.get(), move |running| ask(running.engine())).flatten()
    };
    let end = on_primary(|engine| Some(engine.wal().flushed()));
    let has_backup_and_log_to = |engine: &wakeline_engine::Engine| {
        // With a short retention, a backup soon follows any commit.
        let is_recent =
            |backup: &_| !is_pruned() || *backup >= engine.history().latest_commit_time();
        engine.history().uploaded()?.newest_backup.filter(is_recent)?;
        engine.history().archived_end()
    };
    converge("the archive does not catch up", || on_primary(has_backup_and_log_to) >= end);

    // Pruning may take an object from under a check, but not from under each of several.
    let check = || {
        let mut findings = Vec::<Error>::new();
        let outcome = wakeline_repository::check(&URL.parse().expect("a valid URL"), &mut findings);
        findings.pop().or(outcome.err())
    };
    if let Some(damage) = (0..4).map(|_| check()).collect::<Option<Vec<_>>>() {
        violate(format_args!("the archive is damaged: {}", damage[0]));
    }
    tally("archives checked");
}
