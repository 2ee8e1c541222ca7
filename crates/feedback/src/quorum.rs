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
    /// Those whose word counts now.
    members: Vec<&'a SenderStatus>,
}

impl<'a> Quorum<'a> {
    /// One that is still catching up is passed over, or commits would wait for all its backlog.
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

    /// The members that are consumers.
    pub fn logical_members(&self) -> impl Iterator<Item = Pid> {
        self.members.iter().filter(|member| member.logical).map(|member| member.backend.pid)
    }

    pub fn has_physical_member(&self) -> bool {
        self.members.iter().any(|member| !member.logical)
    }

    /// Whether nothing is confirmed without this member, even after it has lost its connection.
    pub fn depends_on(&self, pid: Pid) -> bool {
        self.includes(pid)
            && !self.wanted.allows_substitutes()
            && self.logical_members().count() == 0
    }

    /// `sync_priority` and `sync_state`.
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

    fn enough_have(&self, count: usize, position: impl Fn(&SenderStatus) -> Option<Lsn>) -> Lsn {
        // No standby has what it was never sent, whatever it says.
        let mut positions: Vec<_> =
            self.members.iter().map(|member| position(member).min(member.sent)).collect();
        positions.sort_unstable_by(|a, b| b.cmp(a));
        positions.get(count - 1).copied().flatten().unwrap_or_default()
    }

    pub fn reached(&self) -> Reached {
        let count = self.wanted.count;
        Reached {
            written: self.enough_have(count, |member| {
                member.positions.written.max(member.positions.flushed)
            }),
            flushed: self.enough_have(count, |member| member.positions.flushed),
            replayed: self.enough_have(count, |member| member.positions.replayed),
        }
    }

    /// What may go to consumers. A logical member cannot be promoted, so its word releases nothing:
    /// as many physical members must have it as a commit needs, and one at least.
    pub fn released(&self) -> Lsn {
        let count = self.wanted.count.saturating_sub(self.logical_members().count()).max(1);
        self.enough_have(count, |member| member.positions.flushed.filter(|_| !member.logical))
    }
}

/// One that reports no flushed position, such as a backup, cannot be waited for.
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
                (status.application_name, status.logical) = (name.to_owned(), name == "d");
                status.admitted = !status.logical;
                (status.state, status.sent, status.positions.flushed) =
                    (SenderState::Streaming, Some(Lsn(99)), Some(Lsn(flushed)));
            });
            entry
        });
        let senders = list.list();
        drop(entries);
        senders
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
            let (wanted, senders) = (SynchronousStandbys::parse(names).unwrap(), senders());
            let quorum = Quorum::new(&wanted, &senders);
            assert_eq!(
                (quorum.reached().flushed.0, quorum.released().0),
                (flushed, released),
                "{names}"
            );
        }
    }
}
