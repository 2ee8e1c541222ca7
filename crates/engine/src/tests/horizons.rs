//! Clean-up: what is logged, what really goes, and who is given up for it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use wakeline_slots::Invalidation;
use wakeline_types::disk::{self, Disk, Space};

use super::*;

fn vacuum(engine: &TestEngine) {
    let client = engine.client();
    engine.checkpointer().vacuum(client.database().unwrap(), None, client.backend()).unwrap();
}

fn dead_versions(engine: &TestEngine) -> u64 {
    engine
        .checkpointer()
        .dead_versions(engine.admission().database_named("postgres").unwrap())
        .values()
        .sum()
}

#[test]
fn with_nothing_dead_a_vacuum_logs_nothing() {
    let (_directory, engine) = primary_with(1..=100);
    let end = engine.wal().tip();
    vacuum(&engine);
    assert_eq!(engine.wal().tip(), end);
}

#[test]
fn the_store_stops_growing_under_endless_updates() {
    let (directory, engine) = primary_with(1..=2000);
    let size = || {
        let files = directory.path().join(wakeline_store::DIRECTORY).read_dir().unwrap();
        files.filter_map(|file| file.ok()?.metadata().ok()).map(|it| it.len()).sum::<u64>()
    };
    let sizes = [(); 30].map(|()| {
        engine
            .client()
            .run(|transaction| update(transaction, |(key, value)| Some((key, value + 1))))
            .unwrap();
        assert_eq!(dead_versions(&engine), 2000);
        vacuum(&engine);
        assert_eq!(dead_versions(&engine), 0);
        size()
    });
    // The compactor may still be about to remove the files that the last vacuum left unused.
    wait_until("the store to be as small as after ten rounds", || {
        size() <= sizes[9] + sizes[9] / 10
    });
}

#[test]
fn a_passed_reader_holds_clean_up_but_not_replay_until_its_grace_is_over() {
    let ((_directory, engine), directory) = (primary_with(1..=3), TempDir::new().unwrap());
    let standby = engine.standby(directory.path());
    standby.config().update(|settings| settings.max_standby_streaming_delay = None);
    let client = standby.client();
    let reader = client
        .begin(TransactionOptions { isolation: Isolation::RepeatableRead, read_only: true })
        .unwrap();
    reader.begin_statement();
    engine.client().run(delete_all).unwrap();
    vacuum(&engine);
    standby.catch_up(&engine);
    standby.checkpointer().checkpoint(standby.client().backend()).unwrap();
    assert_eq!(
        (contents(&standby), read(&reader).unwrap(), dead_versions(&standby)),
        (vec![], zeros(1..=3), 3)
    );

    standby.config().update(|settings| settings.max_standby_streaming_delay = Some(Duration::ZERO));
    wait_until("the cancel", || client.backend().check().is_err());
    assert_eq!(read(&reader).unwrap_err().code, SqlState::SERIALIZATION_FAILURE);
    drop(reader);
    standby.checkpointer().checkpoint(client.backend()).unwrap();
    assert_eq!(dead_versions(&standby), 0);
}

/// A disk that holds nothing but the log.
struct SmallDisk(AtomicU64);

impl Disk for SmallDisk {
    fn space(&self, path: &Path) -> Result<Space> {
        let (total_bytes, used) =
            (self.0.load(Ordering::SeqCst), (disk::list_directory(path)?.len() as u64) << 20);
        Ok(Space { free_bytes: total_bytes.saturating_sub(used), total_bytes })
    }
}

#[test]
fn near_a_full_disk_the_slot_furthest_behind_goes_first_unless_that_is_off() {
    let (directory, engine) = primary_with(0..=0);
    drop(engine);
    let disk = Arc::new(SmallDisk(AtomicU64::new(20 << 20)));
    let settings = wakeline_settings::Settings { slot_disk_reserve: None, ..Default::default() };
    let engine = TestEngine::open_on(disk, directory.path(), settings, Role::Primary);
    for name in ["abandoned", "slow"] {
        engine.client().create_logical_slot(crate::NewSlot::local(name, "p")).unwrap();
        for _ in 0..10 {
            engine.client().run(|transaction| increment(transaction, 0)).unwrap();
            engine.log().switch_segment().unwrap();
        }
    }
    let reasons =
        || engine.slots().list().iter().map(|slot| slot.state.invalidation).collect::<Vec<_>>();
    engine.slot_keeper().round(&mut Default::default()).unwrap();
    assert_eq!(reasons(), [None, None]);

    engine.config().update(|settings| settings.slot_disk_reserve = Some(1 << 30));
    wait_until("room", || engine.wal().segments().space().unwrap().free_bytes >= 2 << 20);
    assert_eq!(reasons(), [Some(Invalidation::WalRemoved), None]);
}
