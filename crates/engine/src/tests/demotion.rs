//! Failover slots on a primary that is ceasing to be one.

use std::time::Duration;

use wakeline_types::SqlState;
use wakeline_value::Type;

use crate::NewSlot;
use crate::testing::{TestEngine, wait_until};

fn failover(name: &str) -> NewSlot<'_> {
    NewSlot { failover: true, ..NewSlot::local(name, "test_decoding") }
}

#[test]
fn a_slot_that_can_no_longer_be_logged_is_not_made() {
    let directory = tempfile::tempdir().unwrap();
    let engine = TestEngine::primary(directory.path());
    engine.config().update(|settings| settings.synchronous_standby_names = "absent".into());
    engine.sync_rep().apply_settings();
    let (writer, creator) = (engine.client(), engine.client());
    std::thread::scope(|scope| {
        // The demotion waits for this commit, and so for its standby.
        scope.spawn(|| writer.create_table("t", &[("id", Type::Int4)]).unwrap_err());
        wait_until("the commit", || writer.backend().activity().waiting.is_some());
        scope.spawn(|| engine.demote(Duration::from_millis(300)));
        wait_until("the demotion", || engine.role().permit().is_none());
        creator.create_logical_slot(failover("late")).unwrap_err();
    });
    assert!(engine.slots().list().is_empty());
}

#[test]
fn a_drop_that_has_waited_through_a_demotion_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let engine = TestEngine::primary(directory.path());
    let (reader, dropper) = (engine.client(), engine.client());
    reader.create_logical_slot(failover("busy")).unwrap();
    let in_use = reader.use_slot("busy", true).unwrap();
    std::thread::scope(|scope| {
        let dropping = scope.spawn(|| dropper.drop_slot("busy", true));
        wait_until("the drop", || dropper.backend().activity().waiting.is_some());
        engine.demote(Duration::ZERO);
        drop(in_use);
        assert_eq!(dropping.join().unwrap().unwrap_err().code, SqlState::CANNOT_CONNECT_NOW);
    });
    assert!(engine.slots().get("busy").is_ok());
}
