//! The part of a report that describes a group: its members, and how many failures it can take.

use std::collections::BTreeSet;

use wakeline_peers::{ElectionRecord, Member, NodeId};

use crate::concerns::concern;
use crate::report::{Address, Concern, Election, Failover, Group, GroupMember, Held, Level, Loss};
use crate::survey::{Survey, unix};
use crate::words::count;

/// What a member knows from heartbeats.
#[derive(Clone, Debug, Default)]
pub struct Heartbeats {
    pub leader: Option<NodeId>,
    /// The members that the leader has heard from lately, itself included.
    pub healthy: BTreeSet<NodeId>,
}

/// `heartbeats` is `None` on a node that only follows the group, and so cannot tell who is healthy.
pub(crate) fn describe(survey: &Survey, heartbeats: Option<Heartbeats>) -> Option<Group> {
    let roster = survey.engine.roster();
    let members = Some(roster.members()).filter(|members| !members.is_empty())?;
    let logged = roster.applied()?;
    let primary = heartbeats.as_ref().map_or(Some(logged.roster.primary.id), |it| it.leader);
    let mut healthy = heartbeats.map(|heartbeats| heartbeats.healthy);
    if let Some(healthy) = healthy.as_mut().filter(|_| !survey.engine.in_recovery()) {
        // A member that answers heartbeats and takes no log confirms no commit.
        let connected = roster.connected_standbys();
        healthy.retain(|member| Some(*member) == primary || connected.contains(member));
    }
    let member = |member: &Member| GroupMember {
        name: member.name.clone(),
        address: Address { host: member.address.host.clone(), port: member.address.port },
        primary: Some(member.id) == primary,
        voter: member.is_voter,
        healthy: healthy.as_ref().filter(|_| primary.is_some()).map(|it| it.contains(&member.id)),
    };
    let election = |ElectionRecord { winner, timeline, cause, time }| Election {
        winner,
        timeline: timeline.0,
        cause: cause.describe().to_owned(),
        time: unix(time),
    };
    Some(Group {
        members: members.iter().map(member).collect(),
        failures_tolerated: healthy.as_ref().map(|healthy| members.failures_tolerated(healthy)),
        last_election: logged.roster.last_election.clone().map(election),
    })
}

impl Group {
    pub fn has_primary(&self) -> bool {
        self.members.iter().any(|member| member.primary)
    }

    /// The group's state, in a sentence or two.
    pub fn summary(&self) -> String {
        let voters =
            count(self.members.iter().filter(|member| member.voter).count() as u64, "voter");
        match self.failures_tolerated {
            _ if !self.has_primary() => format!(
                "The group has no primary. It elects one as soon as a majority of its {voters} can \
                 reach each other."
            ),
            None => format!("This server follows a group of {voters}, which elects its primary."),
            Some(0) => format!(
                "The group of {voters} can take no more failures: the next one stops its writes."
            ),
            Some(failures) => format!(
                "The group of {voters} can take {}, and would lose no acknowledged commit.",
                count(failures as u64, "more failure")
            ),
        }
    }
}

pub(crate) fn judge_failover(group: &Group) -> Failover {
    let loss = match group.failures_tolerated {
        Some(1..) => Loss::Nothing,
        Some(0) if group.has_primary() => Loss::NoStandby,
        _ => Loss::Unknown,
    };
    Failover { loss, candidate: None, summary: group.summary() }
}

/// A member that is away is reported by the primary alone, so that a cluster's status has it once.
pub(crate) fn concerns(group: &Group, is_primary: bool) -> Vec<Concern> {
    if !group.has_primary() {
        let problem = "This member hears from no primary.".to_owned();
        let advice = "Start the other members. If a majority is gone for good, run \"wakeline \
                      promote --force\" on the one with the most log.";
        return vec![concern(Level::Warning, &[Held::Release], problem, advice)];
    }
    let away = group.members.iter().filter(|member| is_primary && member.healthy == Some(false));
    let describe = |GroupMember { name, address, voter, .. }: &GroupMember| {
        let level = if *voter { Level::Warning } else { Level::Note };
        let advice = format!(
            "Bring it back. If it is gone for good, run \"wakeline member remove {name}\"."
        );
        concern(level, &[], format!("The member \"{name}\" at {address} is away."), advice)
    };
    away.map(describe).collect()
}
