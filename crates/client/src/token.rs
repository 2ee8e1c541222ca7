//! A resume token, and its text form.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};
use wakeline_proto::ResumeToken;
use wakeline_types::Lsn;

/// A place in the stream that is valid on every node of a cluster. Store it as text, which is
/// `POSITION:TIMELINE:BRANCH`, and within a snapshot has `:PLACE` after that.
#[derive(Clone, Debug, PartialEq)]
pub struct Token(pub(crate) ResumeToken);

impl Token {
    pub fn position(&self) -> Lsn {
        Lsn(self.0.position)
    }

    pub fn is_in_snapshot(&self) -> bool {
        !self.0.snapshot.is_empty()
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{:x}", self.position(), self.0.timeline, self.0.branch)?;
        if self.is_in_snapshot() {
            f.write_str(":")?;
        }
        self.0.snapshot.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl Serialize for Token {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Token, Self::Err> {
        let parse = || {
            let (position, timeline, branch, place) = match text.split(':').collect::<Vec<_>>()[..]
            {
                [position, timeline, branch] => (position, timeline, branch, ""),
                [_, _, _, ""] => return None,
                [position, timeline, branch, place] => (position, timeline, branch, place),
                _ => return None,
            };
            let byte = |at| u8::from_str_radix(place.get(at..at + 2)?, 16).ok();
            Some(Token(ResumeToken {
                position: position.parse::<Lsn>().ok()?.nonzero()?.0,
                timeline: timeline.parse().ok().filter(|timeline| *timeline > 0)?,
                branch: u64::from_str_radix(branch, 16).ok()?,
                snapshot: (0..place.len()).step_by(2).map(byte).collect::<Option<_>>()?,
            }))
        };
        parse().ok_or("give the \"resume\" field of a line, such as 0/10004F8:1:0")
    }
}
