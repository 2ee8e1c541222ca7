//! The rules, as stories about the primary `a` and its standbys `b` to `e`.

use wakeline_timeline::{ForkKind, History};
use wakeline_types::{Lsn, TimelineId};

use crate::*;

fn id(name: char) -> NodeId {
    NodeId(name as u64)
}

fn address(name: char) -> Address {
    Address { host: name.to_string(), port: 5432 }
}

/// What the primary `a` logs when `connected` are connected. A capital has flushed the last roster.
fn revise(logged: Option<&Roster>, setting: &str, connected: &str, slots: &str) -> Roster {
    let identity = |name: char| {
        let name = name.to_ascii_lowercase();
        let slot = Some(name.to_string());
        StandbyIdentity { id: id(name), address: address(name), slot, upstream: address('a') }
    };
    let identities: Vec<_> = connected.chars().map(identity).collect();
    let connected: Vec<_> = (connected.chars().zip(&identities))
        .map(|(letter, identity)| ConnectedStandby {
            identity,
            name: &identity.address.host,
            has_roster: letter.is_ascii_uppercase(),
            is_streaming: true,
        })
        .collect();
    let seen = Observation {
        timeline: TimelineId::FIRST,
        id: id('a'),
        name: "a",
        advertised: None,
        synchronous_standby_names: setting,
        connected: &connected,
        slot_exists: &|slot| slots.contains(slot),
        may_change_voters: true,
        election: None,
    };
    Roster::revise(logged, &seen).or(logged.cloned()).unwrap()
}

fn roster(setting: &str, standbys: &str) -> Roster {
    revise(Some(&revise(None, "", standbys, standbys)), setting, standbys, standbys)
}

fn standby(name: char, end: u64, roster: &Roster) -> PeerState {
    PeerState {
        id: id(name),
        name: name.to_string(),
        contact: Contact { host: None, port: 5432 },
        role: PeerRole::Standby,
        history: History::first(),
        end: Lsn(end),
        promise: None,
        roster: Some(roster.clone()),
        login_options: String::new(),
    }
}

fn forked(kind: ForkKind, at: u64) -> History {
    History::first().forked(TimelineId(2), Lsn(at), kind.reason(at))
}

fn judge(candidate: &PeerState, peers: &[&PeerState]) -> Result<Mandate, String> {
    let answer = |state: &&PeerState| Answer {
        address: address(state.id.0 as u8 as char),
        promises: state.would_promise(candidate),
        state: PeerState::clone(state),
    };
    let answers: Vec<_> = peers.iter().map(answer).collect();
    judge_promotion(candidate, &answers).map_err(|error| error.message.clone())
}

fn admitted(roster: &Roster) -> String {
    let admitted = roster.standbys.iter().filter(|it| it.admission == Admission::Admitted);
    admitted.map(|standby| standby.name.as_str()).collect()
}

#[test]
fn promises_must_leave_the_primary_too_few_standbys_and_be_a_majority() {
    for (setting, listed, promisers, is_enough) in [
        ("b", "bc", "b", true),
        ("b", "bc", "c", false),
        ("b, c", "bc", "b", false),
        ("ANY 1 (b, c)", "bc", "bc", true),
        ("ANY 1 (a, B, c, c)", "bc", "bc", true),
        ("ANY 1 (b, c)", "b", "b", false),
        ("ANY 1 (b, c)", "b", "bc", true),
        ("ANY 2 (b, c)", "bc", "b", false),
        ("ANY 2 (b, c, d)", "bcd", "bd", true),
        ("ANY 3 (b, c, d, e)", "bcde", "bc", false),
        ("ANY 3 (b, c, d, e)", "bcde", "bcd", true),
        ("*", "bc", "b", false),
        ("*", "bc", "bc", true),
        ("*", "", "b", false),
        ("ANY 2 (b, *)", "bcd", "cd", true),
        ("a", "b", "b", false),
    ] {
        let roster = roster(setting, listed);
        let states: Vec<_> = promisers.chars().map(|name| standby(name, 10, &roster)).collect();
        let count = roster.count_promises(&states.iter().collect::<Vec<_>>()).unwrap();
        assert_eq!(count.is_enough(), is_enough, "{promisers} of {listed} under {setting}");
    }
}

#[test]
fn standbys_that_share_a_name_must_all_promise() {
    let mut roster = roster("ANY 2 (b, d)", "bcd");
    roster.standbys[1].name = "b".into();
    let [b, c, d] = ['b', 'c', 'd'].map(|name| standby(name, 10, &roster));
    assert_eq!(
        judge(&b, &[&d]),
        Err("cannot promote: there is no promise from b at c:5432".into())
    );
    assert_eq!(judge(&b, &[&c]), Ok(Mandate::Quorum));
}

#[test]
fn under_the_wildcard_a_new_standby_counts_once_the_earlier_ones_know_it() {
    let first = revise(None, "*", "b", "b");
    assert_eq!(admitted(&first), "b");
    let joined = revise(Some(&first), "*", "Bcd", "bcd");
    assert_eq!(admitted(&joined), "b", "b has flushed only the roster before theirs");
    assert_eq!(revise(Some(&joined), "*", "CD", "bcd"), joined, "b is away");
    assert_eq!(admitted(&revise(Some(&joined), "*", "Bcd", "bcd")), "bc");
    assert_eq!(admitted(&revise(Some(&joined), "*", "cd", "cd")), "c", "b's slot is dropped");
}

#[test]
fn a_setting_that_only_the_old_primary_knows_must_be_satisfied_too() {
    let old = roster("b", "bc");
    let mut a = standby('a', 30, &revise(Some(&old), "c", "bc", "bc"));
    a.role = PeerRole::Primary;
    let b = standby('b', 10, &old);
    assert_eq!(judge(&b, &[]), Ok(Mandate::Quorum));
    assert_eq!(
        judge(&b, &[&a]),
        Err("cannot promote: there is no promise from c at c:5432".into())
    );
}

#[test]
fn a_second_promotion_is_refused_wherever_the_first_has_left_a_trace() {
    let roster = roster("", "bcd");
    let [mut b, mut c, mut d] = ['b', 'c', 'd'].map(|name| standby(name, 10, &roster));
    assert_eq!(judge(&c, &[&b, &d]), Ok(Mandate::Unopposed));
    assert_eq!(judge(&c, &[&d]), Ok(Mandate::Uncertain));

    b.role = PeerRole::Candidate;
    assert!(judge(&c, &[&b]).unwrap_err().contains("is in a promotion"));
    let promise = Promise { timeline: TimelineId(2), address: address('b'), candidate: Some(b.id) };
    d.promise = Some(promise.clone());
    assert!(judge(&c, &[&d]).unwrap_err().contains("d:5432 has promised timeline 2 to b:5432"));
    assert!(!promise.is_taken_back(&b));

    b.role = PeerRole::Primary;
    b.history = forked(ForkKind::Failover, 10);
    assert!(judge(&c, &[&b]).unwrap_err().contains("is already the primary"));
    assert!(!promise.is_taken_back(&b));
    c.promise = Some(Promise::to_primary(TimelineId(2), address('b')));
    assert!(judge(&c, &[]).unwrap_err().contains("timeline 2 has begun"));
}

#[test]
fn only_the_candidate_takes_a_promise_back() {
    let roster = roster("", "bc");
    let candidate = Some(id('b'));
    let promise = Promise { timeline: TimelineId(2), address: address('b'), candidate };
    assert!(promise.is_taken_back(&standby('b', 10, &roster)));
    assert!(!promise.is_taken_back(&standby('c', 10, &roster)));
}

#[test]
fn logs_are_compared_by_the_timeline_of_their_last_record() {
    let roster = roster("", "bcd");
    let mut c = standby('c', 20, &roster);
    c.history = forked(ForkKind::Failover, 20);
    assert!(c.last_record() < standby('d', 30, &roster).last_record());
    c.end = Lsn(21);
    assert!(c.last_record() > standby('d', 30, &roster).last_record());
    assert_eq!(judge(&standby('b', 20, &roster), &[&c]), Ok(Mandate::Uncertain));
    assert!(judge(&standby('b', 25, &roster), &[&c]).unwrap_err().contains("this log parts"));
}

#[test]
fn a_newer_timeline_is_a_successor_unless_it_is_a_copy() {
    let mut b = standby('b', 20, &roster("", "b"));
    let successor = |b: &PeerState| b.successor_of(&History::first(), &address('b'));
    assert_eq!(successor(&b), None);
    b.history = forked(ForkKind::Copy, 10);
    assert_eq!(successor(&b), None);
    b.history = forked(ForkKind::Failover, 10);
    assert_eq!(successor(&b).map(|it| it.address), Some(address('b')));
    b.promise = Some(Promise::to_primary(TimelineId(3), address('c')));
    assert_eq!(successor(&b).map(|it| it.address), Some(address('c')));
}

#[test]
fn a_proof_holds_only_for_its_key_its_conversation_and_its_place() {
    let (key, caller, callee) = (ClusterKey::random(), Nonce::random(), Nonce::random());
    let message: &[&[u8]] = &[b"ab", b"c"];
    let proof = Session::new(key, caller, callee).prove(Speaker::Caller, message);
    let holds =
        |session: &mut Session, speaker, parts| session.verify(speaker, parts, &proof).is_ok();
    let same = || Session::new(key, caller, callee);

    let mut session = same();
    assert!(holds(&mut session, Speaker::Caller, message));
    assert!(!holds(&mut session, Speaker::Caller, message), "replayed");
    assert!(!holds(&mut same(), Speaker::Callee, message), "sent back");
    assert!(!holds(&mut same(), Speaker::Caller, &[b"a", b"bc"]), "changed");
    assert!(!holds(&mut Session::new(key, caller, Nonce::random()), Speaker::Caller, message));
    assert!(!holds(
        &mut Session::new(ClusterKey::random(), caller, callee),
        Speaker::Caller,
        message
    ));
}

#[test]
fn a_node_that_has_only_heard_of_a_timeline_promises_to_a_candidate_that_has_reached_it() {
    let roster = roster("", "bc");
    let mut b = standby('b', 10, &roster);
    b.promise = Some(Promise::to_primary(TimelineId(2), address('d')));
    let mut c = standby('c', 20, &roster);
    assert!(!b.would_promise(&c));
    c.history = forked(ForkKind::Failover, 10);
    assert!(b.would_promise(&c));
}
