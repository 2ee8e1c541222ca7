use wakeline_proto::{Commit, Heartbeat};

use super::*;

fn new_printer(end: Option<Lsn>) -> Printer<Vec<u8>> {
    Printer::new(Lines { out: Vec::new(), file: None }, Beginning::default(), end)
}

fn at(position: u64, kind: Kind) -> Event {
    Event { position, event: Some(kind) }
}

fn token(position: u64) -> Option<ResumeToken> {
    Some(ResumeToken { position, timeline: 1, ..ResumeToken::default() })
}

/// A begin, a table, two inserts and a commit.
fn transaction(commit_position: u64) -> Vec<Event> {
    let insert = || at(0, Kind::Insert(RowChange::default()));
    vec![
        at(0, Kind::Begin(Begin { commit_position, ..Begin::default() })),
        at(0, Kind::Table(Table::default())),
        insert(),
        insert(),
        at(
            commit_position,
            Kind::Commit(Commit { resume: token(commit_position), ..Commit::default() }),
        ),
    ]
}

fn heartbeat(position: u64) -> Vec<Event> {
    vec![at(
        position,
        Kind::Heartbeat(Heartbeat { resume: token(position), reply_requested: false }),
    )]
}

#[test]
fn a_break_at_any_event_changes_nothing_in_the_output() {
    let mut unbroken = new_printer(None);
    unbroken.print(transaction(20)).unwrap();
    for received in 0..5 {
        let mut printer = new_printer(None);
        printer.print(heartbeat(10)).unwrap();
        let progress = printer.print(transaction(20)[..received].to_vec()).unwrap();
        assert_eq!((progress.written, printer.resume()), (Lsn::ZERO, token(10).map(Token)));
        assert_eq!(printer.print(transaction(20)).unwrap().written, Lsn(20));
        assert_eq!(printer.lines.out, unbroken.lines.out);
    }
}

#[test]
fn a_transaction_that_is_not_sent_again_is_an_error() {
    for instead in [transaction(30), heartbeat(20)] {
        let mut printer = new_printer(None);
        printer.print(transaction(20)[..3].to_vec()).unwrap();
        printer.resume();
        assert!(printer.print(instead).is_err());
    }
}

#[test]
fn a_heartbeat_is_acknowledged_only_once_it_has_been_printed() {
    let mut printer = new_printer(None);
    printer.print(transaction(20)).unwrap();
    assert_eq!(printer.print(heartbeat(30)).unwrap().written, Lsn(20));
    assert_eq!(printer.print(heartbeat(0x200000)).unwrap().written, Lsn(0x200000));
    assert!(printer.lines.out.ends_with(b"\"resume\":\"0/200000:1:0\"}\n"));
}

#[test]
fn nothing_past_the_end_is_printed_or_acknowledged() {
    let mut printer = new_printer(Some(Lsn(25)));
    let progress = printer.print([transaction(20), transaction(30), heartbeat(40)].concat());
    let expected = Progress { written: Lsn(20), reply_requested: false, finished: true };
    assert_eq!(progress.unwrap(), expected);
    assert_eq!(printer.lines.out.iter().filter(|byte| **byte == b'\n').count(), 4);
}
