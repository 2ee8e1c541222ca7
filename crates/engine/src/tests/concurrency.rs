//! What a transaction does when another is in its way.

use std::thread::{Scope, ScopedJoinHandle};

use super::*;

/// Starts `work` in a transaction of its own, and returns once it waits for a lock.
fn blocked<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    engine: &TestEngine,
    work: impl FnOnce(&Transaction) -> Result<T> + Send + 'scope,
) -> ScopedJoinHandle<'scope, Result<T>> {
    let client = engine.client();
    let backend = client.backend().clone();
    let thread = scope.spawn(move || client.run(work));
    wait_until("a lock wait", || {
        thread.is_finished()
            || backend.activity().waiting.is_some_and(|event| event.class == "Lock")
    });
    assert!(!thread.is_finished(), "it did not wait");
    thread
}

/// Runs `second` against the rows that `first` has changed but not yet committed.
fn race<T: Send>(
    engine: &TestEngine,
    first: impl FnOnce(&Transaction),
    second: impl FnOnce(&Transaction) -> Result<T> + Send,
) -> Result<T> {
    let client = engine.client();
    let holder = begin(&client, Isolation::ReadCommitted);
    first(&holder);
    std::thread::scope(|scope| {
        let waiter = blocked(scope, engine, second);
        commit(holder);
        waiter.join().unwrap()
    })
}

#[test]
fn concurrent_increments_are_all_kept() {
    let (_directory, engine) = primary_with(1..=2);
    std::thread::scope(|scope| {
        for key in [1, 2, 1, 2, 1, 2] {
            let client = engine.client();
            scope.spawn(move || {
                (0..100)
                    .for_each(|_| assert_eq!(client.run(|each| increment(each, key)).unwrap(), 1))
            });
        }
    });
    assert_eq!(contents(&engine), [(1, 300), (2, 300)]);
}

#[test]
fn a_waiting_update_follows_a_change_of_key_and_never_guesses_past_two() {
    let (_directory, engine) = primary_with(1..=1);
    let shift = |first: &Transaction| {
        assert_eq!(update(first, |(key, value)| Some((key + 10, value))), Ok(1))
    };
    let bump = |second: &Transaction| update(second, |(key, value)| Some((key, value + 1)));
    assert_eq!(race(&engine, shift, bump), Ok(1));
    let shift_twice_and_refill = |first: &Transaction| {
        (0..2).for_each(|_| shift(first));
        insert(first, [21]).unwrap();
    };
    assert_eq!(
        race(&engine, shift_twice_and_refill, bump).unwrap_err().code,
        SqlState::SERIALIZATION_FAILURE
    );
    assert_eq!(contents(&engine), [(21, 0), (31, 1)]);
}

#[test]
fn a_snapshot_from_before_a_rewrite_is_refused_rather_than_shown_an_empty_table() {
    let (_directory, engine) = primary_with(1..=3);
    let client = engine.client();
    let reader = begin(&client, Isolation::RepeatableRead);
    let rewrite = |other: &Transaction| {
        let table = open_table(other, "t", LockMode::AccessExclusive)?;
        other.rewrite(&table, (*table).clone(), |_| Ok(()))
    };
    engine.client().run(rewrite).unwrap();
    assert_eq!(read(&reader).unwrap_err().code, SqlState::SERIALIZATION_FAILURE);
}

#[test]
fn a_later_commit_that_waits_for_less_shows_an_earlier_one_but_does_not_answer_it() {
    let (_directory, engine) = primary_with(0..=0);
    engine.config().update(|settings| settings.synchronous_standby_names = "absent".into());
    engine.sync_rep().apply_settings();
    let (client, hasty_client) = (engine.client(), engine.client());
    let backend = client.backend().clone();
    let patient = std::thread::spawn(move || client.run(|transaction| insert(transaction, [1])));
    wait_until("the wait", || {
        backend.activity().waiting.is_some_and(|event| event.name == "SyncRep")
    });
    hasty_client.run(|empty| empty.xid()).unwrap();
    assert_eq!(contents(&engine), zeros([0]));
    let hasty = begin(&hasty_client, Isolation::ReadCommitted);
    insert(&hasty, [2]).unwrap();
    hasty.commit(SynchronousCommit::Off).unwrap();
    assert_eq!(contents(&engine), zeros(0..=2));
    backend.cancel();
    assert_eq!(patient.join().unwrap().unwrap_err().code, SqlState::TRANSACTION_RESOLUTION_UNKNOWN);
}

#[test]
fn a_waiting_update_leaves_alone_another_row_that_took_the_key() {
    let (_directory, engine) = primary_with(1..=1);
    let replace =
        |first: &Transaction| delete_all(first).and_then(|()| insert(first, [1])).unwrap();
    assert_eq!(race(&engine, replace, |second| increment(second, 1)), Ok(0));
    assert_eq!(contents(&engine), [(1, 0)]);
}

#[test]
fn a_lock_on_a_spilled_row_still_holds() {
    let (_directory, engine) = primary_with(0..=0);
    let scattered = (1..100_000).map(|n| n * 7919 % 100_003);
    let outcome =
        race(&engine, |first| insert(first, scattered).unwrap(), |second| insert(second, [7919]));
    assert_eq!(outcome.unwrap_err().code, SqlState::UNIQUE_VIOLATION);
    assert_eq!(contents(&engine).len(), 100_000);
}

#[test]
fn repeatable_read_keeps_its_snapshot_and_refuses_a_lost_update() {
    let (_directory, engine) = primary_with(1..=1);
    let client = engine.client();
    let reader = begin(&client, Isolation::RepeatableRead);
    engine.client().run(|other| increment(other, 1)).unwrap();
    engine.checkpointer().vacuum(reader.database(), None, client.backend()).unwrap();
    assert_eq!(read(&reader).unwrap(), [(1, 0)]);
    assert_eq!(increment(&reader, 1).unwrap_err().code, SqlState::SERIALIZATION_FAILURE);
}

#[test]
fn a_deadlock_fails_the_transaction_that_closes_it() {
    let (_directory, engine) = primary_with(1..=2);
    let client = engine.client();
    let closer = begin(&client, Isolation::ReadCommitted);
    increment(&closer, 1).unwrap();
    std::thread::scope(|scope| {
        let other =
            blocked(scope, &engine, |other| increment(other, 2).and_then(|_| increment(other, 1)));
        assert_eq!(increment(&closer, 2).unwrap_err().code, SqlState::DEADLOCK_DETECTED);
        drop(closer);
        other.join().unwrap().unwrap();
    });
    assert_eq!(contents(&engine), [(1, 1), (2, 1)]);
}

#[test]
fn a_cycle_that_only_the_queue_makes_is_no_deadlock() {
    let (_directory, engine) = primary_with(1..=1);
    engine.client().create_table("u", &[("k", Type::Int8)]).unwrap();
    let client = engine.client();
    let first = begin(&client, Isolation::ReadCommitted);
    read(&first).unwrap();
    std::thread::scope(|scope| {
        let ddl = blocked(scope, &engine, |ddl| open_table(ddl, "t", LockMode::AccessExclusive));
        let queued = blocked(scope, &engine, |each| {
            open_table(each, "u", LockMode::AccessExclusive).and_then(|_| read(each))
        });
        open_table(&first, "u", LockMode::AccessShare).unwrap();
        commit(first);
        assert!(queued.join().unwrap().is_ok() && ddl.join().unwrap().is_ok());
    });
}

#[test]
fn rolling_back_to_a_savepoint_frees_its_rows() {
    let (_directory, engine) = primary_with(1..=1);
    let client = engine.client();
    let holder = begin(&client, Isolation::ReadCommitted);
    let savepoint = holder.savepoint();
    increment(&holder, 1).unwrap();
    std::thread::scope(|scope| {
        let waiter = blocked(scope, &engine, |waiter| increment(waiter, 1));
        holder.roll_back_to(&savepoint);
        assert_eq!(waiter.join().unwrap(), Ok(1));
    });
    commit(holder);
    assert_eq!(contents(&engine), [(1, 1)]);
}

#[test]
fn a_reader_that_waited_for_a_rewrite_sees_its_rows() {
    let (_directory, engine) = primary_with(1..=3);
    let rewrite = |first: &Transaction| {
        let table = open_table(first, "t", LockMode::AccessExclusive).unwrap();
        first
            .rewrite(
                &table,
                wakeline_catalog::Table { primary_key: None, ..(*table).clone() },
                |_| Ok(()),
            )
            .unwrap();
    };
    assert_eq!(race(&engine, rewrite, read).unwrap(), zeros(1..=3));
}
