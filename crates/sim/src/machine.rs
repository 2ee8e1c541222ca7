//! The simulated `World` and `Disk` that a node's code runs on: the scheduler's clock and threads,
//! and that node's disk.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::task::Waker;
use std::time::{Duration, Instant};

use wakeline_types::checksum::crc32c;
use wakeline_types::disk::{Disk, OpenFile, Space};
use wakeline_types::world::World;
use wakeline_types::{Error, IoContext, Result, Timestamp};

use crate::chance;
use crate::cluster::cluster;
use crate::disk::{Mishap, SimulatedDisk, Unsynced};
use crate::scheduler::{self, die_if_killed, tally, trace, violate};

/// This text is in the message of every error that the simulator injects.
pub const INJECTED: &str = "injected fault";
pub const STRIKES: &str = "mishaps at a call to the disk";
const DISK_BYTES: u64 = 1 << 30;

pub struct Machine;

/// The real file system, through the default methods of `Disk`.
struct Files;

impl Disk for Files {}

pub fn is_injected(error: &Error) -> bool {
    [Some(&error.message), error.detail.as_ref()]
        .into_iter()
        .flatten()
        .any(|it| it.contains(INJECTED))
}

pub fn node() -> usize {
    scheduler::machine().expect("only nodes have disks")
}

fn disk<T>(act: impl FnOnce(&mut SimulatedDisk) -> T) -> T {
    match node() {
        crate::subscription::MACHINE => act(&mut cluster().subscription.disk.borrow_mut()),
        node => act(&mut cluster().nodes[node].disk.borrow_mut()),
    }
}

fn is_full() -> bool {
    scheduler::elapsed() < disk(|disk| disk.full_until)
}

fn require_room(action: &str, path: &Path) -> Result<()> {
    if !is_full() {
        return Ok(());
    }
    tally("writes refused by a full disk");
    Err(io::Error::new(ErrorKind::StorageFull, INJECTED)).on(action, path)
}

/// Runs before each call that changes the disk. If a mishap is due, `half_done` first applies the
/// partial effect of the call.
fn call(action: &str, path: &Path, half_done: impl FnOnce(Mishap)) -> Result<()> {
    let failed = || Err(io::Error::other(INJECTED)).on(action, path);
    if die_if_killed() {
        return failed();
    }
    scheduler::offer_turn();
    let name = path.strip_prefix(&cluster().root).unwrap_or(path);
    scheduler::mix(crc32c(name.as_os_str().as_encoded_bytes()).into());
    let Some(mishap) = disk(SimulatedDisk::count_call) else {
        if cluster().scenario.traces_disk {
            trace(format_args!("{action} {}", name.display()));
        }
        return Ok(());
    };
    trace(format_args!("{mishap:?} strikes at: {action} {}", name.display()));
    tally(STRIKES);
    half_done(mishap);
    match mishap {
        Mishap::Failure => tally("failed writes and syncs"),
        Mishap::Kill => cluster().crash(node(), None),
        Mishap::KillThenPowerLoss => {
            let calls = if cluster().scenario.sweep.is_some() { 5 } else { chance::below(12) };
            disk(|disk| disk.trap = Some((calls, Mishap::PowerLoss(Unsynced::Dropped))));
            cluster().crash(node(), None);
        }
        Mishap::PowerLoss(unsynced) => cluster().crash(node(), Some(unsynced)),
    }
    failed()
}

/// Waits for as long as a sync takes. Returns the number of the last change that the sync covers.
fn wait_for_disk() -> u64 {
    let began = disk(|disk| disk.changes);
    let is_slow = cluster()
        .nodes
        .get(node())
        .is_some_and(|it| scheduler::elapsed() < it.disk_slow_until.get());
    let usual = if chance::one_in(50) { 60_000 } else { 2000 };
    scheduler::stall(chance::micros(100..if is_slow { 300_000 } else { usual }));
    began
}

/// Records the promotion for the operator, if the promotion named in `marker` created the node's
/// newest timeline.
fn note_promotion(marker: &Path) {
    let id = std::fs::read_to_string(marker).unwrap_or_default();
    let history = crate::failover::history_on_disk(node());
    if id.trim() == format!("{:016x}", history.branch_id()) {
        cluster().promoted.borrow_mut().push((node(), history));
    }
}

impl Disk for Machine {
    fn create(&self, path: &Path) -> Result<OpenFile> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        while name.contains("promoting") && cluster().nodes[node()].is_doomed.get() {
            call("create file", path, drop)?;
            scheduler::stall(Duration::from_millis(10));
        }
        call("create file", path, drop)?;
        let existed = path.exists();
        if !existed {
            require_room("create file", path)?;
        }
        let open = Files.create(path)?;
        disk(|disk| if existed { disk.emptied(&open.file) } else { disk.made(path) });
        Ok(open)
    }

    fn write(&self, open: &OpenFile, offset: u64, bytes: &[u8]) -> Result<()> {
        let write = |bytes| disk(|disk| disk.write(&open.file, offset, bytes));
        call("write to file", &open.path, |_| write(&bytes[..chance::below(bytes.len() + 1)]))?;
        if is_full() && open.file.metadata().is_ok_and(|it| it.len() < offset + bytes.len() as u64)
        {
            require_room("write to file", &open.path)?;
        }
        // Only the log goes into the digest. Some other files hold the real process id or an inode
        // number, which differ between runs.
        if open.path.parent().is_some_and(|parent| parent.ends_with("pg_wal")) {
            scheduler::mix(offset ^ u64::from(crc32c(bytes)) << 32);
        }
        write(bytes);
        Ok(())
    }

    fn sync(&self, open: &OpenFile) -> Result<()> {
        call("sync file", &open.path, |mishap| {
            if mishap == Mishap::Failure {
                disk(|disk| disk.fail_sync(&open.file));
            }
        })?;
        let up_to = wait_for_disk();
        disk(|disk| disk.sync(&open.file, up_to));
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        call("rename file", from, drop)?;
        disk(|disk| disk.rename(from, to)).on("rename file", from)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        // A node removes this marker once its promotion has an outcome that no crash can change.
        if path.ends_with("wakeline.promoting") {
            note_promotion(path);
        }
        call("remove file", path, drop)?;
        disk(|disk| disk.remove(path)).on("remove file", path)
    }

    fn sync_directory(&self, path: &Path) -> Result<()> {
        call("sync directory", path, drop)?;
        let directory = path.canonicalize().on("sync directory", path)?;
        let up_to = wait_for_disk();
        disk(|disk| disk.sync_directory(&directory, up_to));
        Ok(())
    }

    fn create_directory(&self, path: &Path) -> Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|each| !each.exists()).collect();
        for directory in missing.into_iter().rev() {
            call("create directory", directory, drop)?;
            require_room("create directory", directory)?;
            Files.create_directory(directory)?;
            disk(|disk| disk.made(directory));
        }
        Ok(())
    }

    fn space(&self, _: &Path) -> Result<Space> {
        Ok(Space { free_bytes: if is_full() { 0 } else { DISK_BYTES }, total_bytes: DISK_BYTES })
    }
}

/// When the run began, and how fast the calling thread's clock runs, in percent of true time.
fn clock() -> (Instant, u32) {
    let cluster = cluster();
    let node = scheduler::machine().and_then(|node| cluster.nodes.get(node));
    let drift = node.map_or(0, |node| node.clock_drift.get());
    (scheduler::start(), 100u32.saturating_add_signed(drift))
}

impl World for Machine {
    fn now(&self) -> Instant {
        let (start, percent) = clock();
        start + (scheduler::now() - start) * percent / 100
    }

    fn timestamp(&self) -> Timestamp {
        const YEAR_2025: i64 = 789_004_800_000_000;
        Timestamp(YEAR_2025 + scheduler::read_clock().as_micros() as i64)
    }

    fn random(&self) -> u64 {
        chance::any()
    }

    fn power_losses(&self) -> u64 {
        disk(|disk| disk.power_losses)
    }

    fn spawn(&self, name: &str, work: Box<dyn FnOnce() + Send>) {
        scheduler::spawn(scheduler::process(), name, work);
        // Sometimes let the new thread run well ahead of the thread that started it.
        if chance::one_in(4) {
            scheduler::stall(chance::millis(0..5));
        }
    }

    fn waker(&self) -> Waker {
        scheduler::waker()
    }

    fn wake_by(&self, deadline: Instant) {
        let (start, percent) = clock();
        let by_own_clock = deadline.saturating_duration_since(start);
        // The extra nanoseconds make up for rounding, so that the clock has reached the deadline.
        let margin = Duration::from_nanos(if percent == 100 { 0 } else { 4 });
        let due = by_own_clock.checked_mul(100).map(|scaled| scaled / percent + margin);
        scheduler::wake_by(due.and_then(|due| start.checked_add(due)).unwrap_or(deadline));
    }

    fn park(&self) {
        scheduler::park();
    }

    fn offer_turn(&self) {
        scheduler::offer_turn();
    }

    fn await_unlock(&self) {
        scheduler::await_unlock();
    }

    fn halt(&self, cause: &Error) -> ! {
        if !is_injected(cause) {
            violate(format_args!("n{} stopped though its disk was sound: {cause}", node()));
        }
        tally("stops after a failed write");
        scheduler::exit()
    }

    fn threshold(&self, usual: usize) -> usize {
        (usual >> cluster().shape.threshold_shift).max(2)
    }
}
