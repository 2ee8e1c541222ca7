//! A resume token as text: `POSITION:TIMELINE:BRANCH`.

use std::fmt;
use std::str::FromStr;

use wakeline_proto::ResumeToken;
use wakeline_types::Lsn;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Token(pub ResumeToken);

impl Token {
    pub fn position(self) -> Lsn {
        Lsn(self.0.position)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{:x}", self.position(), self.0.timeline, self.0.branch)
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Token, Self::Err> {
        let parse = || {
            let [position, timeline, branch] = text.split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(Token(ResumeToken {
                position: position.parse::<Lsn>().ok()?.nonzero()?.0,
                timeline: timeline.parse().ok().filter(|timeline| *timeline > 0)?,
                branch: u64::from_str_radix(branch, 16).ok()?,
            }))
        };
        parse().ok_or("give the \"resume\" field of a line, such as 0/10004F8:1:0")
    }
}
