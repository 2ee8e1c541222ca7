//! The words of dates and times, other than the names of zones.

use crate::calendar::{MONTHS, WEEKDAYS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Word {
    /// January is 1.
    Month(i32),
    Weekday,
    Morning,
    Afternoon,
    BeforeChrist,
    AnnoDomini,
    /// `DST`, which adds an hour to the offset before it.
    SummerTime,
    Label(Label),
    Special(Special),
    /// `allballs`, which is midnight in UTC.
    Midnight,
    /// `now`, `today`, `tomorrow` or `yesterday`.
    Relative,
    /// `at` or `on`, which mean nothing.
    Filler,
}

/// A word that says what the next number is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label {
    /// The `T` of ISO 8601.
    Time,
    JulianDay,
    /// A unit such as `h`. It is a known word, but is valid only in an interval.
    Unit,
}

/// A word that is a whole timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Special {
    Epoch,
    Infinity,
    NegativeInfinity,
}

/// Looks up a word that is in lower case.
pub(crate) fn find(word: &str) -> Option<Word> {
    Some(match word {
        "t" => Word::Label(Label::Time),
        "j" | "jd" | "julian" => Word::Label(Label::JulianDay),
        "y" | "m" | "d" | "h" | "mm" | "s" | "dow" | "doy" | "isodow" | "isoyear" => {
            Word::Label(Label::Unit)
        }
        "am" => Word::Morning,
        "pm" => Word::Afternoon,
        "bc" => Word::BeforeChrist,
        "ad" => Word::AnnoDomini,
        "dst" => Word::SummerTime,
        "at" | "on" => Word::Filler,
        "epoch" => Word::Special(Special::Epoch),
        "infinity" | "+infinity" => Word::Special(Special::Infinity),
        "-infinity" => Word::Special(Special::NegativeInfinity),
        "allballs" => Word::Midnight,
        "now" | "today" | "tomorrow" | "yesterday" => Word::Relative,
        "sept" => Word::Month(9),
        "tues" | "weds" | "thur" | "thurs" => Word::Weekday,
        _ if place_among(&WEEKDAYS, word).is_some() => Word::Weekday,
        _ => Word::Month(place_among(&MONTHS, word)? as i32 + 1),
    })
}

/// The index of `word` in `names`. A name may be given in full, or by its first three letters.
fn place_among(names: &[&str], word: &str) -> Option<usize> {
    let is_meant =
        |name: &&str| word.eq_ignore_ascii_case(name) || word.eq_ignore_ascii_case(&name[..3]);
    names.iter().position(is_meant)
}
