use wakeline_proto::Commit;

use super::*;

fn read(tracker: &mut Tracker, events: &[proto::Event]) -> Result<Batch> {
    let mut batch = Batch::default();
    tracker.read(events.to_vec(), &mut batch).map(|()| batch)
}

fn at(position: u64, kind: Kind) -> proto::Event {
    proto::Event { position, event: Some(kind) }
}

fn token(position: u64) -> Option<ResumeToken> {
    Some(ResumeToken { position, timeline: 1, ..ResumeToken::default() })
}

/// A begin, a table, two inserts and a commit.
fn transaction(commit_position: u64) -> Vec<proto::Event> {
    let insert = || at(0, Kind::Insert(proto::RowChange::default()));
    let commit = Commit { resume: token(commit_position), ..Commit::default() };
    vec![
        at(0, Kind::Begin(Begin { commit_position, ..Begin::default() })),
        at(0, Kind::Table(proto::Table::default())),
        insert(),
        insert(),
        at(commit_position, Kind::Commit(commit)),
    ]
}

fn heartbeat(position: u64) -> Vec<proto::Event> {
    let heartbeat = Heartbeat { resume: token(position), reply_requested: false };
    vec![at(position, Kind::Heartbeat(heartbeat))]
}

#[test]
fn a_break_at_any_event_changes_nothing_that_is_delivered() {
    let unbroken = read(&mut Tracker::default(), &transaction(20)).unwrap();
    for received in 0..5 {
        let mut tracker = Tracker::default();
        read(&mut tracker, &heartbeat(10)).unwrap();
        let before = read(&mut tracker, &transaction(20)[..received]).unwrap();
        assert_eq!((before.position, tracker.restart()), (Lsn::ZERO, token(10).map(Token)));
        let after = read(&mut tracker, &transaction(20)).unwrap();
        assert_eq!(after.position, Lsn(20));
        assert_eq!([before.events, after.events].concat(), unbroken.events);
    }
}

#[test]
fn a_transaction_that_is_not_sent_again_is_an_error() {
    for instead in [transaction(30), heartbeat(20)] {
        let mut tracker = Tracker::default();
        read(&mut tracker, &transaction(20)[..3]).unwrap();
        tracker.restart();
        assert!(read(&mut tracker, &instead).is_err());
    }
}

#[test]
fn a_heartbeat_is_acknowledged_only_once_it_has_been_delivered() {
    let mut tracker = Tracker::default();
    read(&mut tracker, &transaction(20)).unwrap();
    assert_eq!(read(&mut tracker, &heartbeat(30)).unwrap().position, Lsn(20));
    let batch = read(&mut tracker, &heartbeat(0x200000)).unwrap();
    assert_eq!(batch.position, Lsn(0x200000));
    assert_eq!(batch.events[0].resume, token(0x200000).map(Token));
}

#[test]
fn nothing_past_the_end_is_delivered_or_acknowledged() {
    let mut tracker = Tracker::new(&Options { end: Some(Lsn(25)), ..Options::default() });
    let events = [transaction(20), transaction(30), heartbeat(40)].concat();
    let batch = read(&mut tracker, &events).unwrap();
    assert_eq!((batch.position, batch.events.len()), (Lsn(20), 4));
    assert!(tracker.has_ended());
}
