//! A timeline's ancestry, and its `.history` file.

use wakeline_types::{Error, Lsn, Result, TimelineId};

use crate::{SegmentName, SegmentNo, SegmentSize};

/// One line of a history file: `parent` ended at `position`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fork {
    pub parent: TimelineId,
    pub position: Lsn,
    pub reason: String,
}

/// A timeline and the forks that led to it, oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History {
    timeline: TimelineId,
    forks: Vec<Fork>,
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
            forks.push(parse_fork(line).filter(follows).ok_or_else(|| {
                let file = history_file_name(timeline);
                Error::corrupt(format!("invalid line {} in history file \"{file}\"", index + 1))
                    .hint("Each line holds a timeline, a tab and a position, both increasing.")
            })?);
        }
        Ok(History { timeline, forks })
    }

    pub fn timeline(&self) -> TimelineId {
        self.timeline
    }

    /// The file that holds `segment`.
    pub fn file_of(&self, segment: SegmentNo, size: SegmentSize) -> SegmentName {
        let later_fork = self.forks.iter().find(|fork| size.segment_of(fork.position) > segment);
        SegmentName { timeline: later_fork.map_or(self.timeline, |fork| fork.parent), segment }
    }
}

fn parse_fork(line: &str) -> Option<Fork> {
    let mut fields = line.splitn(3, '\t');
    Some(Fork {
        parent: TimelineId(fields.next()?.parse().ok()?),
        position: fields.next()?.parse().ok()?,
        reason: fields.next().unwrap_or_default().to_owned(),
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
    fn a_bad_line_is_named() {
        for text in ["1\t0/20\tx\n1\t0/30\tx", "1\t0/20\tx\n2\t0/10\tx", "\nnonsense", "#\n3\t0/1"]
        {
            assert!(History::parse(TimelineId(3), text).unwrap_err().message.contains("line 2"));
        }
    }
}
