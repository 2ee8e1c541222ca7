//! A timeline's ancestry, and its `.history` file.

use serde::{Deserialize, Serialize};
use wakeline_types::world::Safeguard;
use wakeline_types::{Error, Lsn, Result, TimelineId};

use crate::{ForkKind, ForkReason, SegmentName, SegmentNo, SegmentSize};

/// One line of a history file: `parent` ended at `position`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fork {
    pub parent: TimelineId,
    pub position: Lsn,
    pub reason: ForkReason,
}

impl Fork {
    pub fn kind(&self) -> ForkKind {
        self.reason.kind()
    }
}

/// How a node's log compares with the log of the upstream that it would follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogMatch {
    /// The node's log lies on the upstream's history, so the node can follow it.
    Follows,
    /// The logs diverge at this position. The node must discard its log from there on.
    Parted(Lsn),
    /// The node is on a later timeline, so the upstream is out of date.
    Newer,
}

/// A timeline and the forks that led to it, oldest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "HistoryFile", try_from = "HistoryFile")]
pub struct History {
    timeline: TimelineId,
    forks: Vec<Fork>,
}

/// The serialized form of a [`History`]. It is the text of the history file, so that deserializing
/// validates it.
#[derive(Serialize, Deserialize)]
struct HistoryFile {
    timeline: TimelineId,
    text: String,
}

impl From<History> for HistoryFile {
    fn from(history: History) -> HistoryFile {
        HistoryFile { timeline: history.timeline, text: history.to_string() }
    }
}

impl TryFrom<HistoryFile> for History {
    type Error = Error;

    fn try_from(file: HistoryFile) -> Result<History> {
        History::parse(file.timeline, &file.text)
    }
}

pub fn history_file_name(timeline: TimelineId) -> String {
    format!("{:08X}.history", timeline.0)
}

impl History {
    pub fn first() -> History {
        History { timeline: TimelineId::FIRST, forks: Vec::new() }
    }

    /// The timeline whose history file has this name.
    pub fn timeline_of_file(name: &str) -> Option<TimelineId> {
        let timeline = TimelineId(u32::from_str_radix(name.strip_suffix(".history")?, 16).ok()?);
        (history_file_name(timeline) == name).then_some(timeline)
    }

    pub fn parse(timeline: TimelineId, text: &str) -> Result<History> {
        let mut forks: Vec<Fork> = Vec::new();
        for (index, line) in text.lines().map(str::trim).enumerate() {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let follows = |fork: &Fork| {
                let last = forks.last();
                fork.parent < timeline
                    && last.is_none_or(|last| {
                        last.parent < fork.parent && last.position <= fork.position
                    })
            };
            let Some(fork) = parse_fork(line).filter(follows) else {
                let file = history_file_name(timeline);
                let message = format!("invalid line {} in history file \"{file}\"", index + 1);
                return Err(Error::corrupt(message)
                    .hint("Each line holds a timeline, a tab and a position, both increasing."));
            };
            forks.push(fork);
        }
        if forks.first().map_or(timeline, |first| first.parent) != TimelineId::FIRST {
            let file = history_file_name(timeline);
            return Err(Error::corrupt(format!(
                "history file \"{file}\" does not begin with timeline 1"
            )));
        }
        Ok(History { timeline, forks })
    }

    pub fn timeline(&self) -> TimelineId {
        self.timeline
    }

    pub fn forks(&self) -> &[Fork] {
        &self.forks
    }

    /// The history of a new `timeline` that forks from the current timeline at `position`.
    pub fn forked(&self, timeline: TimelineId, position: Lsn, reason: ForkReason) -> History {
        let fork = Fork { parent: self.timeline, position, reason };
        History { timeline, forks: self.forks.iter().cloned().chain([fork]).collect() }
    }

    /// The history of `timeline`, if that is the current timeline or one of its ancestors.
    pub fn ancestor(&self, timeline: TimelineId) -> Option<History> {
        let depth = self.forks.iter().position(|fork| fork.parent == timeline);
        let depth = depth.or((timeline == self.timeline).then_some(self.forks.len()))?;
        Some(History { timeline, forks: self.forks[..depth].to_vec() })
    }

    /// The fork that ends `timeline`, if that is an ancestor.
    pub fn end_of(&self, timeline: TimelineId) -> Option<&Fork> {
        self.forks.iter().find(|fork| fork.parent == timeline)
    }

    /// The fork at which a reader that had entered the earlier `timeline` must stop next. An election
    /// can cut a whole timeline, so that may be no ancestor. Its nearest ancestor then counts.
    pub fn fork_after(&self, timeline: TimelineId) -> Option<&Fork> {
        self.forks.iter().rfind(|fork| fork.parent <= timeline).filter(|_| timeline < self.timeline)
    }

    /// The history of the timeline that follows the ancestor `timeline`.
    pub fn successor(&self, timeline: TimelineId) -> Option<History> {
        let depth = self.forks.iter().position(|fork| fork.parent == timeline)? + 1;
        self.ancestor(self.forks.get(depth).map_or(self.timeline, |next| next.parent))
    }

    /// The timeline that wrote the byte at `position`.
    pub fn timeline_at(&self, position: Lsn) -> TimelineId {
        self.forks
            .iter()
            .find(|fork| fork.position > position)
            .map_or(self.timeline, |fork| fork.parent)
    }

    /// The random id of the fork that began this timeline, or 0 if there is none. It distinguishes
    /// timelines that have the same number.
    pub fn branch_id(&self) -> u64 {
        self.forks.last().and_then(|fork| fork.reason.id()).unwrap_or(0)
    }

    /// Compares a log that has this history and ends at `end` with the history of an `upstream`.
    /// This plays the part of Raft's log matching check.
    pub fn compare(&self, end: Lsn, upstream: &History) -> LogMatch {
        if upstream.timeline < self.timeline {
            return LogMatch::Newer;
        }
        // Find the last timeline that the two histories share, and where each of them leaves it.
        let shared = (0..=self.forks.len()).take_while(|depth| {
            let timeline = self.forks.get(*depth).map_or(self.timeline, |fork| fork.parent);
            self.ancestor(timeline) == upstream.ancestor(timeline)
        });
        let depth = shared.last().unwrap_or(0);
        let leaves = |history: &History| history.forks.get(depth).map(|fork| fork.position);
        match (leaves(self), leaves(upstream)) {
            (None, None) => LogMatch::Follows,
            (None, Some(fork)) if end <= fork => LogMatch::Follows,
            (ours, theirs) => LogMatch::Parted(ours.into_iter().chain(theirs).fold(end, Lsn::min)),
        }
    }

    /// Whether this history has a [`ForkKind::Copy`] fork after the forks that it shares with
    /// `other`.
    pub fn is_copy_of(&self, other: &History) -> bool {
        let shared =
            self.forks.iter().zip(&other.forks).take_while(|(one, two)| one == two).count();
        self.forks[shared..].iter().any(|fork| fork.kind() == ForkKind::Copy)
            && Safeguard::CopyApart.stands()
    }

    /// Whether the two histories belong to separate clusters, because one is a copy of the other.
    pub fn is_apart_from(&self, other: &History) -> bool {
        self.is_copy_of(other) || other.is_copy_of(self)
    }

    /// Whether a primary on `other` must step down in favour of a primary on this history.
    ///
    /// The higher timeline wins. Two nodes that could not reach each other may have chosen the same
    /// number. Then the node that was promoted with more log wins, and the random ids break a tie.
    pub fn supersedes(&self, other: &History) -> bool {
        let rank = |history: &History| {
            let fork = history.forks.last().map(|fork| fork.position);
            (history.timeline, fork, history.branch_id())
        };
        !self.is_apart_from(other) && rank(self) > rank(other)
    }

    /// The forks that a consumer has yet to pass, oldest first. The consumer has read nothing from
    /// a timeline after `timeline`, and has acknowledged nothing after `confirmed`.
    pub fn forks_ahead(&self, timeline: TimelineId, confirmed: Lsn) -> impl Iterator<Item = &Fork> {
        self.forks.iter().filter(move |fork| fork.parent >= timeline && fork.position >= confirmed)
    }

    /// The file that holds `segment`.
    pub fn file_of(&self, segment: SegmentNo, size: SegmentSize) -> SegmentName {
        let later_fork = self.forks.iter().find(|fork| size.segment_of(fork.position) > segment);
        SegmentName { timeline: later_fork.map_or(self.timeline, |fork| fork.parent), segment }
    }
}

/// Formats the history as the text of its history file.
impl std::fmt::Display for History {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for fork in &self.forks {
            writeln!(f, "{}\t{}\t{}", fork.parent, fork.position, fork.reason)?;
        }
        Ok(())
    }
}

fn parse_fork(line: &str) -> Option<Fork> {
    let mut fields = line.splitn(3, '\t');
    Some(Fork {
        parent: TimelineId(fields.next()?.parse().ok()?),
        position: fields.next()?.parse().ok()?,
        reason: ForkReason::parse(fields.next().unwrap_or_default()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_comes_from_the_newest_timeline_that_begins_in_or_before_it() {
        let text = "1\t0/3001F00\tone\n\n2\t0/3002000\ttwo\n3\t0/5000000\ton a boundary\n";
        let history = History::parse(TimelineId(5), text).unwrap();
        let size = SegmentSize::from_megabytes(16).unwrap();
        let timelines = [2, 3, 4, 5].map(|n| history.file_of(SegmentNo(n), size).timeline.0);
        assert_eq!(timelines, [1, 3, 3, 5]);
    }

    #[test]
    fn a_reader_of_a_timeline_that_was_cut_still_has_a_fork_to_pass() {
        let history = History::parse(TimelineId(6), "1\t0/10\tone\n2\t0/20\ttwo\n4\t0/30\tfour\n");
        let history = history.unwrap();
        let stops = [1, 3, 5, 6].map(|it| Some(history.fork_after(TimelineId(it))?.position.0));
        assert_eq!(stops, [Some(0x10), Some(0x20), Some(0x30), None]);
    }

    #[test]
    fn logs_part_at_the_first_fork_that_they_do_not_share() {
        let fork = |from: &History, timeline, at, id| {
            from.forked(TimelineId(timeline), Lsn(at), ForkKind::Failover.reason(id))
        };
        let first = History::first();
        let (second, twin) = (fork(&first, 2, 100, 7), fork(&first, 2, 100, 8));
        let third = fork(&second, 4, 200, 9);
        assert_eq!(History::parse(TimelineId(4), &third.to_string()).unwrap(), third);
        assert_eq!((third.successor(TimelineId(1)), third.branch_id()), (Some(second.clone()), 9));
        assert_eq!(first.compare(Lsn(100), &third), LogMatch::Follows);
        assert_eq!(first.compare(Lsn(101), &third), LogMatch::Parted(Lsn(100)));
        assert_eq!(second.compare(Lsn(250), &third), LogMatch::Parted(Lsn(200)));
        assert_eq!(second.compare(Lsn(250), &second), LogMatch::Follows);
        assert_eq!(
            twin.compare(Lsn(150), &second),
            LogMatch::Parted(Lsn(100)),
            "same number, other promotion"
        );
        assert_eq!(fork(&first, 2, 50, 1).compare(Lsn(60), &third), LogMatch::Parted(Lsn(50)));
        assert_eq!(third.compare(Lsn(250), &second), LogMatch::Newer);
    }

    #[test]
    fn of_two_primaries_exactly_one_gives_way_unless_one_is_a_copy() {
        let first = History::first();
        let fork = |timeline, at, kind: ForkKind, id| {
            first.forked(TimelineId(timeline), Lsn(at), kind.reason(id))
        };
        let ascending = [
            first.clone(),
            fork(2, 100, ForkKind::Lossless, 9),
            fork(2, 200, ForkKind::Failover, 1),
            fork(2, 200, ForkKind::Failover, 2),
            fork(3, 50, ForkKind::Failover, 3),
        ];
        let copy = fork(4, 300, ForkKind::Copy, 4);
        for (rank, one) in ascending.iter().enumerate() {
            for (other_rank, other) in ascending.iter().enumerate() {
                assert_eq!(one.supersedes(other), rank > other_rank);
            }
            assert!(!copy.supersedes(one) && !one.supersedes(&copy));
        }
        assert!(
            copy.forked(TimelineId(5), Lsn(400), ForkKind::Failover.reason(5)).supersedes(&copy)
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        for text in ["1\t0/20\tx\n1\t0/30\tx", "1\t0/20\tx\n2\t0/10\tx", "\nnonsense", "#\n3\t0/1"]
        {
            assert!(History::parse(TimelineId(3), text).unwrap_err().message.contains("line 2"));
        }
    }
}
