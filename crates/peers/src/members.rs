//! The members of a group, what a majority of them has, and how their list may change.
//!
//! The list is in the log, and a change takes effect as soon as it is appended. That is safe
//! because the voters change by one at a time: any majority of the old list and any majority of the
//! new one share a member.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use wakeline_types::world::Safeguard;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId, Timestamp};

use crate::{Address, NodeId};

/// Each commit waits for half of the voters, and each heartbeat goes to every member.
pub const MEMBERS_MAX: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    pub address: Address,
    /// A member that has joined gets its vote once it has caught up.
    pub is_voter: bool,
}

/// The members, in the order in which they joined. The list is empty in a cluster that is no group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Members(Vec<Member>);

/// Why the winner of an election stood.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ElectionCause {
    Startup,
    PrimaryGone,
    PrimarySilent,
    PrimaryResigned,
    MajorityLost,
    HigherPromise,
    Requested,
    Forced,
}

impl ElectionCause {
    pub fn describe(self) -> &'static str {
        match self {
            ElectionCause::Startup => "it started and found no primary",
            ElectionCause::PrimaryGone => "the primary refused connections",
            ElectionCause::PrimarySilent => "the primary fell silent",
            ElectionCause::PrimaryResigned => "the primary stepped down",
            ElectionCause::MajorityLost => "it had lost touch with the majority",
            ElectionCause::HigherPromise => "a member had promised a later timeline",
            ElectionCause::Requested => "an operator asked for it",
            ElectionCause::Forced => "an operator forced it, without a majority",
        }
    }
}

/// The election that made the current primary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ElectionRecord {
    pub winner: String,
    pub timeline: TimelineId,
    pub cause: ElectionCause,
    pub time: Timestamp,
}

fn refusal(message: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

impl FromIterator<Member> for Members {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Members {
        Members(members.into_iter().collect())
    }
}

impl Members {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.0.iter()
    }

    pub fn ids(&self) -> impl Iterator<Item = NodeId> {
        self.iter().map(|member| member.id)
    }

    pub fn voters(&self) -> impl Iterator<Item = NodeId> {
        self.iter().filter(|member| member.is_voter).map(|member| member.id)
    }

    pub fn get(&self, id: NodeId) -> Option<&Member> {
        self.iter().find(|member| member.id == id)
    }

    pub fn named(&self, name: &str) -> Option<&Member> {
        self.iter().find(|member| member.name.eq_ignore_ascii_case(name))
    }

    pub fn is_voter(&self, id: NodeId) -> bool {
        self.get(id).is_some_and(|member| member.is_voter)
    }

    /// Whether the primary needs another member to make a majority.
    pub fn has_several_voters(&self) -> bool {
        self.majority() > 1
    }

    fn majority(&self) -> usize {
        self.voters().count() / 2 + 1
    }

    fn count_voters(&self, nodes: &BTreeSet<NodeId>) -> usize {
        self.voters().filter(|voter| nodes.contains(voter)).count()
    }

    pub fn is_majority(&self, nodes: &BTreeSet<NodeId>) -> bool {
        self.count_voters(nodes) >= self.majority()
    }

    /// How many of the `healthy` voters can fail and still leave a majority.
    pub fn failures_tolerated(&self, healthy: &BTreeSet<NodeId>) -> usize {
        self.count_voters(healthy).saturating_sub(self.majority())
    }

    /// The furthest position that a majority has reached, given the position of each voter.
    pub fn reached_by_majority(&self, position_of: impl Fn(NodeId) -> Option<Lsn>) -> Lsn {
        let mut positions: Vec<_> = self.voters().filter_map(position_of).collect();
        positions.sort_unstable_by(|a, b| b.cmp(a));
        let needed = if Safeguard::Majority.stands() { self.majority() } else { 1 };
        positions.get(needed - 1).copied().unwrap_or_default()
    }

    /// How far no later primary can lack the log, given how far each voter has flushed it.
    ///
    /// Nothing counts until a majority has the primary's own first record, which ends at
    /// `first_record`. A member whose last record is of a later timeline than the inherited log
    /// could otherwise still win, and cut that log. Figure 8 of the Raft paper shows how.
    pub fn committed(&self, first_record: Lsn, flushed_by: impl Fn(NodeId) -> Option<Lsn>) -> Lsn {
        let reached = self.reached_by_majority(flushed_by);
        if reached >= first_record || !Safeguard::FirstRecord.stands() {
            reached
        } else {
            Lsn::ZERO
        }
    }

    /// This list with `joiner`, which has no vote yet. The joiner takes the place of a member of
    /// the same name that never got its vote and is not among the `connected`, so that a join which
    /// failed can be repeated.
    pub fn with(&self, joiner: Member, connected: &BTreeSet<NodeId>) -> Result<Members> {
        let is_abandoned = |member: &&Member| {
            !member.is_voter
                && !connected.contains(&member.id)
                && member.name.eq_ignore_ascii_case(&joiner.name)
        };
        let mut members: Members = self.iter().filter(|it| !is_abandoned(it)).cloned().collect();
        let replace = |name: &str| {
            format!("To replace that member, first run \"wakeline member remove {name}\".")
        };
        if let Some(Member { name, address, .. }) = members.named(&joiner.name) {
            let message = format!("the group already has a member named \"{name}\", at {address}");
            return Err(Error::new(SqlState::DUPLICATE_OBJECT, message)
                .hint(format!("Give this server another cluster_name. {}", replace(name))));
        }
        if let Some(Member { name, address, .. }) =
            members.iter().find(|it| it.address == joiner.address)
        {
            let message = format!("the member \"{name}\" already has the address {address}");
            return Err(Error::new(SqlState::DUPLICATE_OBJECT, message).hint(replace(name)));
        }
        let is_apart =
            |member: &&Member| member.address.is_loopback() != joiner.address.is_loopback();
        if let Some(Member { name, address, .. }) = members.iter().find(is_apart) {
            return Err(refusal(format!(
                "members at {} and at {address} (\"{name}\") could not all reach each other",
                joiner.address
            ))
            .detail("A loopback address leads to a server only from that server's own machine.")
            .hint(
                "Join through an address that every member can reach, or set advertised_address.",
            ));
        }
        if members.0.len() >= MEMBERS_MAX {
            let message = format!("a group can have at most {MEMBERS_MAX} members");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Start further servers with --follow."));
        }
        members.0.push(Member { is_voter: false, ..joiner });
        Ok(members)
    }

    /// This list without the member `name`. The `healthy` members must still make a majority.
    pub fn without(
        &self,
        name: &str,
        primary: NodeId,
        healthy: &BTreeSet<NodeId>,
    ) -> Result<Members> {
        let Some(leaver) = self.named(name) else {
            let message = format!("the group has no member named \"{name}\"");
            return Err(Error::new(SqlState::UNDEFINED_OBJECT, message)
                .hint("\"wakeline member list\" shows the names."));
        };
        if leaver.id == primary {
            return Err(refusal(format!("the member \"{name}\" is the primary"))
                .hint("Hand over to another member first, with \"wakeline switchover\"."));
        }
        let rest: Members = self.iter().filter(|member| member.id != leaver.id).cloned().collect();
        if !rest.is_majority(healthy) {
            return Err(refusal(format!("without \"{name}\", too few members would be running"))
                .detail("The group would stop taking writes.")
                .hint("First start or remove the members that are down."));
        }
        Ok(rest)
    }

    /// Gives a vote to the first member that lacks one and `has_caught_up`.
    pub fn add_voter(&mut self, has_caught_up: impl Fn(NodeId) -> bool) {
        let next = self.0.iter_mut().find(|member| !member.is_voter && has_caught_up(member.id));
        if let Some(member) = next {
            member.is_voter = true;
        }
    }

    /// Gives a member a new address, unless another member has it.
    pub fn relocate(&mut self, id: NodeId, address: &Address) {
        if self.iter().any(|member| member.address == *address) {
            return;
        }
        if let Some(member) = self.0.iter_mut().find(|member| member.id == id) {
            member.address.clone_from(address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(name: char) -> Member {
        let address = Address { host: name.to_ascii_lowercase().to_string(), port: 5432 };
        let id = NodeId(name.to_ascii_lowercase() as u64);
        Member { id, name: address.host.clone(), address, is_voter: name.is_ascii_uppercase() }
    }

    /// A capital letter is a voter.
    fn list(names: &str) -> Members {
        names.chars().map(member).collect()
    }

    fn ids(names: &str) -> BTreeSet<NodeId> {
        list(names).ids().collect()
    }

    #[test]
    fn only_voters_make_a_majority_and_two_of_them_can_lose_none() {
        assert!(list("ABCd").is_majority(&ids("ac")) && !list("ABCd").is_majority(&ids("ad")));
        let tolerated = |names, healthy| list(names).failures_tolerated(&ids(healthy));
        assert_eq!(
            [tolerated("AB", "ab"), tolerated("ABC", "abc"), tolerated("ABC", "ab")],
            [0, 1, 0]
        );
        assert_eq!(tolerated("ABCDE", "abcde"), 2);
    }

    #[test]
    fn inherited_log_is_committed_only_together_with_the_first_record_of_the_timeline() {
        let committed = |b| {
            let flushed =
                [('a', 120), ('b', b), ('d', 120)].map(|(name, at)| (member(name).id, Lsn(at)));
            let flushed_by = |id| flushed.iter().find(|it| it.0 == id).map(|it| it.1);
            list("ABCd").committed(Lsn(110), flushed_by).0
        };
        assert_eq!([100, 110, 120].map(committed), [0, 110, 120]);
    }

    #[test]
    fn a_name_is_free_again_only_if_its_join_was_never_finished() {
        let again = Member { id: NodeId(1), ..member('b') };
        let code = |names, connected| {
            list(names).with(again.clone(), &ids(connected)).err().map(|it| it.code)
        };
        assert_eq!(code("Ab", "a"), None);
        assert_eq!(code("Ab", "ab"), Some(SqlState::DUPLICATE_OBJECT));
        assert_eq!(code("AB", "a"), Some(SqlState::DUPLICATE_OBJECT));
    }

    #[test]
    fn a_removal_must_leave_a_primary_and_a_running_majority() {
        let remove = |name, healthy| list("ABC").without(name, member('a').id, &ids(healthy));
        assert_eq!(remove("c", "ab"), Ok(list("AB")));
        assert!(remove("b", "ab").is_err() && remove("a", "abc").is_err());
    }
}
