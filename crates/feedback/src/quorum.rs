//! Which standbys are synchronous, and how far they have all got.

use wakeline_settings::SynchronousStandbys;
use wakeline_types::{Lsn, Pid};

use crate::{SenderState, SenderStatus};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SyncState {
    Async,
    Potential,
    Sync,
    Quorum,
}

impl SyncState {
    pub fn as_str(self) -> &'static str {
        match self {
            SyncState::Async => "async",
            SyncState::Potential => "potential",
            SyncState::Sync => "sync",
            SyncState::Quorum => "quorum",
        }
    }
}

/// How far the quorum has got, for each level that a commit can wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reached {
    pub written: Lsn,
    pub flushed: Lsn,
    pub replayed: Lsn,
}

pub struct Quorum<'a> {
    wanted: &'a SynchronousStandbys,
    /// The senders whose confirmations currently count.
    members: Vec<&'a SenderStatus>,
}

impl<'a> Quorum<'a> {
    /// Picks the members. A sender that is still catching up is skipped, or commits would wait for
    /// its whole backlog.
    pub fn new(wanted: &'a SynchronousStandbys, senders: &'a [SenderStatus]) -> Quorum<'a> {
        let streaming = senders.iter().filter(|sender| {
            matches!(sender.state, SenderState::Streaming | SenderState::Stopping)
        });
        let mut ranked: Vec<_> =
            streaming.filter_map(|sender| Some((priority(wanted, sender)?, sender))).collect();
        ranked.sort_by_key(|(priority, _)| *priority);
        ranked.truncate(if wanted.any { usize::MAX } else { wanted.count });
        Quorum { wanted, members: ranked.into_iter().map(|(_, sender)| sender).collect() }
    }

    pub fn includes(&self, pid: Pid) -> bool {
        self.members.iter().any(|member| member.backend.pid == pid)
    }

    /// The members that are logical consumers.
    pub fn logical_members(&self) -> impl Iterator<Item = Pid> {
        self.members.iter().filter(|member| member.logical).map(|member| member.backend.pid)
    }

    pub fn has_physical_member(&self) -> bool {
        self.members.iter().any(|member| !member.logical)
    }

    /// Whether no commit can be confirmed without this member, even after it has disconnected.
    pub fn depends_on(&self, pid: Pid) -> bool {
        self.includes(pid)
            && !self.wanted.allows_substitutes()
            && self.logical_members().count() == 0
    }

    /// The members that every commit needs, on a primary called `own_name`. One setting is often used on all
    /// the nodes, and so names the primary too.
    pub fn indispensable(&self, own_name: &str) -> impl Iterator<Item = &'a SenderStatus> {
        let standbys = self.wanted.names.len() - usize::from(self.wanted.lists(own_name));
        let needs_all = standbys <= self.wanted.count && !self.wanted.has_wildcard();
        self.members.iter().copied().filter(move |_| needs_all)
    }

    /// The sender's `sync_priority` and `sync_state`, as in `pg_stat_replication`.
    pub fn priority_and_state(&self, sender: &SenderStatus) -> (usize, SyncState) {
        match priority(self.wanted, sender) {
            None => (0, SyncState::Async),
            Some(priority) if !self.includes(sender.backend.pid) => {
                (priority, SyncState::Potential)
            }
            Some(priority) => {
                (priority, if self.wanted.any { SyncState::Quorum } else { SyncState::Sync })
            }
        }
    }

    fn reached_by(&self, count: usize, position: impl Fn(&SenderStatus) -> Option<Lsn>) -> Lsn {
        // Cap each reported position at what was sent. A standby cannot have more, whatever it
        // reports.
        let mut positions: Vec<_> =
            self.members.iter().map(|member| position(member).min(member.sent)).collect();
        positions.sort_unstable_by(|a, b| b.cmp(a));
        positions.get(count - 1).copied().flatten().unwrap_or_default()
    }

    pub fn reached(&self) -> Reached {
        let count = self.wanted.count;
        Reached {
            written: self
                .reached_by(count, |member| member.positions.written.max(member.positions.flushed)),
            flushed: self.reached_by(count, |member| member.positions.flushed),
            replayed: self.reached_by(count, |member| member.positions.replayed),
        }
    }

    /// How far consumers may read. A logical member cannot be promoted, so only physical members
    /// count. The log must be on as many of them as a commit needs, and on at least one.
    pub fn released(&self) -> Lsn {
        let count = self.wanted.count.saturating_sub(self.logical_members().count()).max(1);
        self.reached_by(count, |member| member.positions.flushed.filter(|_| !member.logical))
    }
}

/// A sender's priority. A sender that reports no flushed position, such as a backup, has none,
/// because commits cannot wait for it.
fn priority(wanted: &SynchronousStandbys, sender: &SenderStatus) -> Option<usize> {
    sender.positions.flushed.and(wanted.priority(&sender.application_name, sender.admitted))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use wakeline_types::{Backend, BackendKind};

    use super::*;
    use crate::Senders;

    /// Standbys `a` to `c` have flushed to 10, 30 and 20, and the consumer `d` to 40.
    fn senders() -> Vec<SenderStatus> {
        let list = Arc::<Senders>::default();
        let entries = [("a", 10), ("b", 30), ("c", 20), ("d", 40)].map(|(name, flushed)| {
            let entry = list.register(&Backend::new(Pid(flushed as i32), BackendKind::Walsender));
            entry.update(|status| {
                status.application_name = name.to_owned();
                status.logical = name == "d";
                status.admitted = !status.logical;
                status.state = SenderState::Streaming;
                status.sent = Some(Lsn(99));
                status.positions.flushed = Some(Lsn(flushed));
            });
            entry
        });
        let senders = list.list();
        drop(entries);
        senders
    }

    #[test]
    fn a_standby_is_indispensable_only_if_no_other_may_take_its_place() {
        let cases =
            [("a", "a"), ("a, b", ""), ("own, b", "b"), ("ANY 2 (a, c)", "ac"), ("ANY 1 (*)", "")];
        for (names, expected) in cases {
            let (wanted, senders) = (SynchronousStandbys::parse(names).unwrap(), senders());
            let quorum = Quorum::new(&wanted, &senders);
            let found: String =
                quorum.indispensable("own").map(|it| &*it.application_name).collect();
            assert_eq!(found, expected, "{names}");
        }
    }

    #[test]
    fn commits_wait_for_the_named_and_only_standbys_release() {
        let cases = [
            ("absent, c, a", 20, 20),
            ("FIRST 2 (b, a, c)", 10, 10),
            ("ANY 2 (a, b, c)", 20, 20),
            ("ANY 3 (a, b, absent)", 0, 0),
            ("ANY 1 (*)", 30, 30),
            ("ANY 1 (a, d)", 40, 10),
        ];
        for (names, flushed, released) in cases {
            let wanted = SynchronousStandbys::parse(names).unwrap();
            let senders = senders();
            let quorum = Quorum::new(&wanted, &senders);
            assert_eq!(
                (quorum.reached().flushed.0, quorum.released().0),
                (flushed, released),
                "{names}"
            );
        }
    }
}
