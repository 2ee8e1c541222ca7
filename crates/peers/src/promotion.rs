//! Whether a standby may become the primary, given what its peers have answered.
//!
//! A candidate asks this twice. The first time it counts the peers that would promise, so that a
//! promotion which cannot succeed disturbs nobody. The second time it counts those that have
//! promised, after it has fetched the log of the furthest.

use wakeline_timeline::LogMatch;
use wakeline_types::world::Safeguard;
use wakeline_types::{Error, Result, SqlState, TimelineId};

use crate::{Address, PeerRole, PeerState, PromiseCount, Roster};

const FORCE: &str =
    "To go on regardless, run \"wakeline promote --force\", which can lose commits.";

/// What one peer has said to a candidate.
#[derive(Clone, Debug)]
pub struct Answer {
    pub address: Address,
    pub state: PeerState,
    /// Whether it has promised, or in the first count, whether it would.
    pub promises: bool,
}

/// What a candidate that may go on knows of the commits which consumers have been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mandate {
    /// It has taken the quorum away, and so has every commit that was released.
    Quorum,
    /// Commits wait for no standby. All the other standbys have promised, so none was promoted.
    Unopposed,
    /// A consumer may have commits that it lacks.
    Uncertain,
}

/// The promiser with the most log, if that is more than the `candidate` has.
pub fn furthest<'a>(candidate: &PeerState, answers: &'a [Answer]) -> Option<&'a Answer> {
    let promisers = answers.iter().filter(|answer| answer.promises);
    let ahead = promisers.filter(|answer| answer.state.last_record() > candidate.last_record());
    ahead.max_by_key(|answer| answer.state.last_record()).filter(|_| Safeguard::Fetch.stands())
}

/// The highest timeline that anyone is on, or has promised to a node other than the `candidate`.
pub fn highest_timeline(candidate: &PeerState, answers: &[Answer]) -> TimelineId {
    let taken = |state: &PeerState| {
        let promise = state.promise.as_ref().filter(|it| it.candidate != Some(candidate.id));
        state.history.timeline().max(promise.map_or(TimelineId::FIRST, |it| it.timeline))
    };
    answers.iter().map(|answer| taken(&answer.state)).fold(taken(candidate), TimelineId::max)
}

/// The refusal is 55000, and says what the operator can do.
pub fn judge_promotion(candidate: &PeerState, answers: &[Answer]) -> Result<Mandate> {
    require_no_group(candidate, answers)?;
    require_no_rival(candidate, answers)?;
    require_newest_log(candidate, answers)?;

    let promising = answers.iter().filter(|answer| answer.promises).map(|answer| &answer.state);
    let promisers: Vec<_> = promising.chain([candidate]).collect();
    let rosters = promisers.iter().filter_map(|state| state.roster.as_ref());
    let Some(roster) = rosters.max_by_key(|roster| roster.version()) else {
        return Ok(Mandate::Unopposed);
    };
    // A peer that gives no promise, such as the old primary, may know of a later setting. The log
    // before that change is not fetched, so both settings must be satisfied.
    let others = answers.iter().filter_map(|answer| answer.state.roster.as_ref());
    let later = others.filter(|other| other.version() > roster.version());
    let mut has_all_released = true;
    for roster in [roster].into_iter().chain(later) {
        let count = roster.count_promises(&promisers);
        if let Some(count) = count.as_ref().filter(|count| !count.is_enough())
            && Safeguard::PromiseCount.stands()
        {
            return Err(too_few_promises(roster, count));
        }
        has_all_released &= count.is_some_and(|count| !count.lacks_unlisted);
    }
    if roster.quorum().is_some() {
        return Ok(if has_all_released { Mandate::Quorum } else { Mandate::Uncertain });
    }
    // With no quorum there is no majority to win, so one promise to another candidate is enough.
    for answer in answers.iter().filter(|answer| !answer.promises) {
        require_unpromised(&answer.state, &answer.address.to_string(), candidate)?;
    }
    let all_promised =
        roster.direct_standbys().all(|standby| promisers.iter().any(|peer| peer.id == standby.id));
    Ok(if all_promised { Mandate::Unopposed } else { Mandate::Uncertain })
}

/// Whether a candidate with no source of log is a restored backup rather than a member of the
/// cluster. Its roster names other nodes but not itself, and no standby can bring it up to date.
/// Such a node must not depose a primary that may be far ahead of it.
pub fn is_stray_copy(candidate: &PeerState, answers: &[Answer]) -> bool {
    let Some(roster) = &candidate.roster else { return false };
    let listed: Vec<_> = roster.addresses().map(|(id, _)| id).collect();
    !listed.is_empty()
        && !listed.contains(&candidate.id)
        && roster.primary.id != candidate.id
        && !answers.iter().any(|answer| answer.promises)
}

/// The warning for a promotion that deposes a running primary which has more log.
pub fn commits_left_behind(candidate: &PeerState, answers: &[Answer]) -> Option<String> {
    let is_ahead = |state: &PeerState| state.role == PeerRole::Primary && state.end > candidate.end;
    let Answer { address, state, .. } = answers.iter().find(|answer| is_ahead(&answer.state))?;
    Some(format!(
        "{address} was still the primary, with {} bytes more log; it saves any commits there in \
         its \"lost\" directory. Use \"wakeline switchover\" to move a running primary",
        state.end.bytes_since(candidate.end)
    ))
}

fn refusal(reason: String) -> Error {
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, format!("cannot promote: {reason}"))
}

fn require_no_group(candidate: &PeerState, answers: &[Answer]) -> Result<()> {
    if candidate.is_in_group() || answers.iter().any(|answer| answer.state.is_in_group()) {
        return Err(refusal("this server is in a group, and has not been elected".into()).hint(
            "Promote a voter instead. For a cluster of its own, use --detach. If a majority of the \
             members is gone for good, use --force.",
        ));
    }
    Ok(())
}

/// Whether a node of a group may be forced to be the primary without a majority. That is refused
/// where an election is possible, or where another survivor would lose less.
pub fn judge_forcing(candidate: &PeerState, answers: &[Answer]) -> Result<()> {
    let Some(roster) = &candidate.roster else { return Ok(()) };
    let states = answers.iter().map(|answer| &answer.state).chain([candidate]);
    if roster.members.is_majority(&states.map(|state| state.id).collect()) {
        return Err(refusal("a majority of the members is running".into())
            .hint("They elect a primary by themselves. To move it, use \"wakeline switchover\"."));
    }
    let is_ahead = |answer: &&Answer| answer.state.last_record() > candidate.last_record();
    match answers.iter().filter(is_ahead).max_by_key(|answer| answer.state.last_record()) {
        Some(Answer { address, .. }) => {
            Err(refusal(format!("{address} has more log")).hint("Force that server instead."))
        }
        None => Ok(()),
    }
}

fn require_no_rival(candidate: &PeerState, answers: &[Answer]) -> Result<()> {
    for Answer { address, state, .. } in answers {
        if state.role == PeerRole::Candidate {
            return Err(refusal(format!("{address} is in a promotion or a switchover"))
                .hint("Wait for that to end, and look which server is the primary then."));
        }
        if state.role == PeerRole::Primary && state.history.supersedes(&candidate.history) {
            let timeline = state.history.timeline();
            return Err(refusal(format!(
                "{address} is already the primary, on timeline {timeline}"
            ))
            .hint(format!("Point this server's primary_conninfo at it. {FORCE}")));
        }
    }
    require_unpromised(candidate, "this server", candidate)
}

/// Fails if `node` is bound to a candidate other than this one.
fn require_unpromised(node: &PeerState, node_name: &str, candidate: &PeerState) -> Result<()> {
    let promise = node.outstanding_promise();
    match promise.filter(|it| it.candidate.is_some_and(|holder| holder != candidate.id)) {
        None => Ok(()),
        Some(promise) => Err(refusal(format!(
            "{node_name} has promised timeline {} to {}",
            promise.timeline, promise.address
        ))
        .detail("That server may have become the primary.")
        .hint(format!("Start it, and it will finish its promotion or give it up. {FORCE}"))),
    }
}

/// Fails unless the candidate has, or can fetch, the log of the newest timeline that has begun.
fn require_newest_log(candidate: &PeerState, answers: &[Answer]) -> Result<()> {
    let reached = match furthest(candidate, answers) {
        // The quorum of a timeline is known only from that timeline's roster.
        None => candidate.roster.as_ref().map_or(candidate.last_record().0, |it| it.timeline),
        Some(Answer { address, state, .. }) => {
            if candidate.history.compare(candidate.end, &state.history) != LogMatch::Follows {
                return Err(refusal(format!("{address} has newer log, from which this log parts"))
                    .hint(format!("Promote that server instead. {FORCE}")));
            }
            state.last_record().0
        }
    };
    let states = answers.iter().map(|answer| &answer.state).chain([candidate]);
    let newest = states.map(PeerState::newest_timeline).fold(reached, TimelineId::max);
    if newest > reached {
        return Err(refusal(format!("timeline {newest} has begun, and its log is not here"))
            .detail("No standby that answered has it either, so its commits would be lost.")
            .hint(format!("Start the server that was promoted before, and follow it. {FORCE}")));
    }
    Ok(())
}

fn too_few_promises(roster: &Roster, count: &PromiseCount) -> Error {
    let PromiseCount { needed, promised, missing, .. } = count;
    refusal(format!("there is no promise from {}", missing.join("; ")))
        .detail(format!(
            "The primary has synchronous_standby_names = '{}'. Unless {needed} of those standbys \
             promise to stop confirming its commits, an acknowledged commit could be lost. The \
             promises here count for {promised}.",
            roster.synchronous_standby_names
        ))
        .hint(format!("Start what is missing, and promote again. {FORCE}"))
}
