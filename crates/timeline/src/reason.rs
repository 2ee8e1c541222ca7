//! Why a timeline began. A history file holds this as the text at the end of each line.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkKind {
    /// A standby was promoted, and consumers may have received commits that the standby did not
    /// have.
    Failover,
    /// A standby was promoted, and it had every commit that any consumer could have received.
    Lossless,
    /// A copy of the data directory became a separate cluster. The original may still be running.
    Copy,
}

impl ForkKind {
    const ALL: [ForkKind; 3] = [ForkKind::Failover, ForkKind::Lossless, ForkKind::Copy];

    /// The random `id` distinguishes a fork from any other with the same timeline and position.
    pub fn reason(self, id: u64) -> ForkReason {
        ForkReason::Wakeline { kind: self, id }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ForkReason {
    Wakeline {
        kind: ForkKind,
        id: u64,
    },
    /// Another program, such as PostgreSQL, wrote this text.
    Foreign(String),
}

impl ForkReason {
    /// Reads the text of a history file. A reason is Wakeline's only if it would be written back
    /// letter for letter, so a history file never changes by being read and written.
    pub(crate) fn parse(text: &str) -> ForkReason {
        let id = text.rsplit_once(' ').and_then(|(_, id)| u64::from_str_radix(id, 16).ok());
        let mut candidates =
            id.into_iter().flat_map(|id| ForkKind::ALL.map(|kind| kind.reason(id)));
        let ours = candidates.find(|reason| reason.to_string() == text);
        ours.unwrap_or_else(|| ForkReason::Foreign(text.to_owned()))
    }

    /// Another program's fork counts as a failover, since it may have lost commits.
    pub fn kind(&self) -> ForkKind {
        match self {
            ForkReason::Wakeline { kind, .. } => *kind,
            ForkReason::Foreign(_) => ForkKind::Failover,
        }
    }

    pub fn id(&self) -> Option<u64> {
        match self {
            ForkReason::Wakeline { id, .. } => Some(*id),
            ForkReason::Foreign(_) => None,
        }
    }
}

impl fmt::Display for ForkReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, id) = match self {
            ForkReason::Wakeline { kind, id } => (kind, id),
            ForkReason::Foreign(text) => return f.write_str(text),
        };
        let words = match kind {
            ForkKind::Failover => "promoted",
            ForkKind::Lossless => "promoted with all that was released",
            ForkKind::Copy => "copied",
        };
        write!(f, "{words}, id {id:016x}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_written_back_as_it_was_read_and_only_an_exact_one_is_trusted() {
        let cases = [
            (
                "promoted with all that was released, id 00000000000000ff",
                ForkKind::Lossless,
                Some(255),
            ),
            ("copied, id 0000000000000001", ForkKind::Copy, Some(1)),
            ("promoted, id 0000000000000002", ForkKind::Failover, Some(2)),
            ("promoted with all that was released, id FF", ForkKind::Failover, None),
            ("no recovery target specified", ForkKind::Failover, None),
            ("", ForkKind::Failover, None),
        ];
        for (text, kind, id) in cases {
            let reason = ForkReason::parse(text);
            assert_eq!((reason.kind(), reason.id(), reason.to_string().as_str()), (kind, id, text));
        }
    }
}
