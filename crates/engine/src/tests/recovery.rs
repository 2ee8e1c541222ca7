//! Restarts and standbys: the log must rebuild exactly what was committed.

use super::*;

/// Enough rows for several chunks and a spill.
const MANY: i64 = 100_000;

#[test]
fn a_transaction_open_across_a_checkpoint_is_recovered_less_its_rollbacks() {
    let ((directory, engine), standby_directory) = (primary_with(0..=0), TempDir::new().unwrap());
    let (client, abandoned_client) = (engine.client(), engine.client());
    let (large, abandoned) = (
        begin(&client, Isolation::ReadCommitted),
        begin(&abandoned_client, Isolation::ReadCommitted),
    );
    insert(&abandoned, -MANY..0).unwrap();
    insert(&large, 1..=MANY).unwrap();
    let savepoint = large.savepoint();
    for _ in 0..2 {
        delete_all(&large).unwrap();
        large.roll_back_to(&savepoint);
    }
    engine.checkpointer().checkpoint(client.backend()).unwrap();
    let standby = engine.standby(standby_directory.path());
    insert(&large, [MANY + 1]).unwrap();
    commit(large);

    let wanted = zeros(0..=MANY + 1);
    standby.catch_up(&engine);
    assert!(contents(&engine) == wanted && contents(&standby) == wanted);
    crate::lifecycle::stop_threads(&engine);
    drop((abandoned, abandoned_client, client, engine));
    let engine = TestEngine::primary(directory.path());
    assert!(contents(&engine) == wanted);
    assert!(engine.log().state().open.is_empty(), "the start-up record aborts what was open");
}

#[test]
fn a_sequence_skips_values_at_a_crash_and_none_at_a_clean_stop() {
    use wakeline_catalog::Sequence;
    let (directory, mut engine) = primary_with(0..=0);
    let create = |transaction: &Transaction| {
        let (id, counter, database) =
            (transaction.new_id()?, transaction.new_id()?, transaction.database());
        let sequence = std::sync::Arc::new(Sequence {
            cache: None,
            id,
            database,
            schema: "public".into(),
            name: "s".into(),
            owner: wakeline_catalog::SUPERUSER_ID,
            acl: None,
            series: wakeline_catalog::Series {
                start: 1,
                increment: 1,
                minimum: 1,
                maximum: i64::MAX,
                cycle: false,
            },
            counter,
            ty: Type::Int8,
        });
        transaction.create(wakeline_catalog::Object::Sequence(sequence.clone())).map(|()| sequence)
    };
    let sequence = engine.client().run(create).unwrap();
    let mut values = Vec::new();
    for clean in [true, false, true] {
        values.push(engine.client().run(|transaction| transaction.next_value(&sequence)).unwrap());
        if clean {
            engine.last_checkpoint();
        }
        drop(engine);
        engine = TestEngine::primary(directory.path());
    }
    assert_eq!(values, [1, 2, 35]);
}

#[test]
fn a_standby_restarts_from_its_own_checkpoint_and_refuses_writes() {
    let ((_directory, engine), directory) = (primary_with(1..=3), TempDir::new().unwrap());
    let standby = engine.standby(directory.path());
    engine.client().run(|transaction| increment(transaction, 1)).unwrap();
    engine.log().switch_segment().unwrap();
    standby.catch_up(&engine);
    standby.checkpointer().checkpoint(standby.client().backend()).unwrap();
    assert_eq!(standby.wal().segments().oldest(), engine.wal().flushed());
    drop(standby);

    let standby = TestEngine::open(directory.path(), Role::Standby);
    engine.client().run(|transaction| increment(transaction, 2)).unwrap();
    standby.catch_up(&engine);
    assert_eq!(contents(&standby), [(1, 1), (2, 1), (3, 0)]);
    let refusal = standby.client().run(|transaction| insert(transaction, [9])).unwrap_err();
    assert_eq!(refusal.code, SqlState::READ_ONLY_SQL_TRANSACTION);
}

#[test]
fn a_store_that_is_ahead_of_its_log_is_refused() {
    let (directory, engine) = primary_with(1..=3);
    engine.last_checkpoint();
    let segments = engine.wal().segments();
    let segment = segments.directory().join(segments.file_name(engine.wal().flushed()));
    let config = engine.config().clone();
    drop(engine);
    std::fs::write(&segment, vec![0; 1 << 20]).unwrap();
    let disk = std::sync::Arc::new(wakeline_types::disk::OsDisk);
    let opened = crate::Opening::new(disk, directory.path(), config, Role::Primary);
    assert_eq!(opened.err().map(|error| error.code), Some(SqlState::DATA_CORRUPTED));
}
