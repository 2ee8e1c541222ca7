use std::sync::Arc;

use tempfile::TempDir;
use wakeline_feedback::Holds;
use wakeline_settings::Settings;
use wakeline_timeline::SegmentSize;
use wakeline_types::disk::OsDisk;
use wakeline_types::sync::Mutex;
use wakeline_types::{Backend, BackendKind, CommitNo, Lsn, Oid, Pid, SqlState};

use crate::*;

const DATABASE: Oid = Oid(5);

fn open(directory: &TempDir) -> Arc<Slots> {
    let slots = Slots::open(Arc::new(OsDisk), directory.path(), Lsn(1), 2).unwrap();
    slots.recover([]);
    slots
}

fn backend(pid: i32) -> Arc<Backend> {
    Backend::new(Pid(pid), BackendKind::Client)
}

fn logical(name: &str) -> SlotState {
    SlotState {
        logical: Some(LogicalSlot {
            two_phase_at: None,
            created_at: Lsn(100),
            was_opened: false,
            rewinds: 0,
            database: DATABASE,
            plugin: "p".into(),
            confirmed_flush: Lsn(100),
            failover: false,
            timeline: wakeline_types::TimelineId::FIRST,
        }),
        restart_lsn: Some(Lsn(100)),
        holds: Holds::catalog(CommitNo(10)),
        ..SlotState::physical(SlotName::new(name).unwrap())
    }
}

fn create(slots: &Arc<Slots>, name: &str, backend: &Arc<Backend>) -> AcquiredSlot {
    let slot = slots.create(logical(name), false, backend).unwrap();
    slot.finish_creation().unwrap();
    slot
}

#[test]
fn retention_follows_the_saved_position() {
    let directory = TempDir::new().unwrap();
    let slots = open(&directory);
    let slot = create(&slots, "s", &backend(1));
    slot.confirm(Lsn(500), Lsn(400), CommitNo(20)).unwrap();
    slot.confirm(Lsn(1), Lsn(1), CommitNo(1)).unwrap();
    let retained = || {
        (
            slots.raise_floor(Lsn(999), &crate::Offloaded::default(), |floor| floor),
            slots.holds(Audience::ThisNode(DATABASE)).catalog_xmin,
        )
    };
    assert_eq!(retained(), (Lsn(100), Some(CommitNo(10))));
    slots.save().unwrap();
    assert_eq!(retained(), (Lsn(400), Some(CommitNo(20))));
    assert_eq!(slots.holds(Audience::Cluster(Oid(6))), Holds::default());
    assert_eq!(open(&directory).get("s").unwrap().state, slot.state().unwrap());
}

#[test]
fn no_log_is_freed_before_recovery_has_found_the_failover_slots() {
    let directory = TempDir::new().unwrap();
    let slots = Slots::open(Arc::new(OsDisk), directory.path(), Lsn(1), 2).unwrap();
    assert_eq!(slots.raise_floor(Lsn(999), &crate::Offloaded::default(), |floor| floor), Lsn(1));
    let mut logged = logical("s");
    logged.logical.as_mut().unwrap().failover = true;
    slots.recover([logged]);
    assert_eq!(slots.raise_floor(Lsn(999), &crate::Offloaded::default(), |floor| floor), Lsn(100));
}

#[test]
fn unfinished_and_temporary_slots_leave_no_trace() {
    let directory = TempDir::new().unwrap();
    let slots = open(&directory);
    drop(slots.create(logical("unfinished"), false, &backend(1)).unwrap());
    slots.create(logical("temporary"), true, &backend(1)).unwrap().finish_creation().unwrap();
    create(&slots, "lasting", &backend(1));
    let refusal = |result: wakeline_types::Result<AcquiredSlot>| result.err().unwrap().code;
    assert_eq!(
        refusal(slots.create(logical("third"), false, &backend(1))),
        SqlState::CONFIGURATION_LIMIT_EXCEEDED
    );
    assert_eq!(refusal(slots.acquire("temporary", &backend(2))), SqlState::OBJECT_IN_USE);
    assert_eq!(open(&directory).list().len(), 1);
    slots.drop_owned_by(Pid(1));
    slots.drop_slot("lasting", &backend(2), false).unwrap();
    assert!(slots.list().is_empty() && open(&directory).list().is_empty());
}

#[derive(Default)]
struct Recorder(Mutex<Vec<SlotChange>>);

impl SlotLog for Recorder {
    fn write(&self, changes: &[SlotChange]) -> wakeline_types::Result<()> {
        self.0.lock().extend_from_slice(changes);
        Ok(())
    }

    fn quiet_since(&self) -> Lsn {
        Lsn::MAX
    }
}

#[test]
fn a_slot_that_has_reached_the_log_is_made_though_the_file_cannot_be_written() {
    let directory = TempDir::new().unwrap();
    let slots = open(&directory);
    let log = Arc::new(Recorder::default());
    slots.keep_failover_slots_in(Some(log.clone()));
    std::fs::remove_dir(directory.path().join(DIRECTORY)).unwrap();
    let local = slots.create(logical("local"), false, &backend(1)).unwrap();
    assert!(local.finish_creation().is_err());
    drop(local);

    let slot = slots.create(logical("logged"), false, &backend(1)).unwrap();
    slot.set_failover(true).unwrap();
    slot.finish_creation().unwrap();
    drop(slot);
    let kept: Vec<_> = slots.list().into_iter().map(|it| SlotChange::Put(it.state)).collect();
    assert!(kept.len() == 1 && kept == *log.0.lock(), "{kept:?}");
}

#[test]
fn an_invalid_slot_stops_its_user_holds_nothing_and_stays_invalid() {
    let directory = TempDir::new().unwrap();
    let slots = open(&directory);
    let user = backend(1);
    let slot = create(&slots, "s", &user);
    assert_eq!(slots.invalidate(Invalidation::RowsRemoved, |_| true).unwrap().len(), 1);
    assert!(slots.invalidate(Invalidation::IdleTimeout, |_| true).unwrap().is_empty());
    assert!(user.check().is_err() && slot.confirm(Lsn(500), Lsn(400), CommitNo(20)).is_err());
    assert_eq!(
        (
            slots.raise_floor(Lsn(999), &crate::Offloaded::default(), |floor| floor),
            slots.holds(Audience::Upstream)
        ),
        (Lsn(999), Holds::default())
    );
    drop(slot);
    assert!(user.check().is_ok());
    let error = open(&directory).acquire("s", &user).err().unwrap();
    assert!(error.to_string().contains("rows_removed"), "{error}");
}

#[test]
fn status_passes_through_every_stage_and_wal_keep_size_outranks_the_cap() {
    const MB: u64 = 1 << 20;
    let mut settings = Settings {
        max_wal_size: 2 * MB,
        max_slot_wal_keep_size: Some(4 * MB),
        ..Settings::default()
    };
    let slot = SlotState { restart_lsn: Some(Lsn(MB + 5)), ..logical("s") };
    let at = |megabytes, settings: &Settings| {
        let extent = LogExtent {
            end: Lsn(megabytes * MB),
            size: SegmentSize::from_megabytes(1).unwrap(),
            settings,
        };
        (extent.status(&slot, false).unwrap(), extent.safe_bytes(&slot).unwrap() / MB as i64)
    };
    assert_eq!(at(3, &settings), (WalStatus::Reserved, 3));
    assert_eq!(at(5, &settings), (WalStatus::Extended, 1));
    assert_eq!(at(7, &settings), (WalStatus::Unreserved, -1));
    settings.wal_keep_size = 8 * MB;
    assert_eq!(at(7, &settings), (WalStatus::Extended, 3));
}
