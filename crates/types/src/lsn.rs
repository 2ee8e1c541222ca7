//! Positions in the log.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, SqlState};

/// A byte's address in the log, written `16/B374D848`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lsn(pub u64);

impl Lsn {
    /// Stands for "no position". No record is there, because the log begins in segment 1.
    pub const ZERO: Lsn = Lsn(0);
    pub const MAX: Lsn = Lsn(u64::MAX);

    /// The number of bytes from `earlier` to this position, or 0 if `earlier` is not before it.
    pub fn bytes_since(self, earlier: Lsn) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub fn back(self, bytes: u64) -> Lsn {
        Lsn(self.0.saturating_sub(bytes))
    }

    /// Converts `0/0`, which the protocols use for "no position", to `None`.
    pub fn nonzero(self) -> Option<Lsn> {
        (self != Lsn::ZERO).then_some(self)
    }
}

impl Add<u64> for Lsn {
    type Output = Lsn;

    fn add(self, bytes: u64) -> Lsn {
        Lsn(self.0.saturating_add(bytes))
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Lsn, Error> {
        let half = |digits: &str| {
            let valid = digits.len() <= 8 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
            u64::from_str_radix(digits, 16).ok().filter(|_| valid)
        };
        let parsed =
            text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
        parsed.map(Lsn).ok_or_else(|| {
            let message = format!("invalid input syntax for type pg_lsn: \"{text}\"");
            Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
                .hint("A position is two hexadecimal numbers, such as 0/16B3748.")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_form_round_trips_and_bad_forms_are_refused() {
        assert_eq!("16/b374D848".parse::<Lsn>().unwrap().to_string(), "16/B374D848");
        assert_eq!("0/00000000".parse::<Lsn>().unwrap(), Lsn::ZERO);
        for bad in ["", "1", "/1", "1/", "+1/2", "1/2/3", "123456789/0", " 1/2"] {
            assert!(bad.parse::<Lsn>().is_err(), "{bad}");
        }
    }
}
