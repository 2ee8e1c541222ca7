//! The time zone abbreviations that PostgreSQL knows by default, and their meanings.

use self::Definition::{Place, Standard, Summer};

#[derive(Clone, Copy)]
pub(super) enum Definition {
    /// Standard time, this many seconds ahead of UTC.
    Standard(i32),
    /// Daylight saving time, this many seconds ahead of UTC.
    Summer(i32),
    /// The offset has changed over the years, so it is looked up in the history of this zone.
    Place(&'static str),
}

/// Looks up an abbreviation that is in lower case.
pub(super) fn find(abbreviation: &str) -> Option<Definition> {
    let place = DEFINITIONS.binary_search_by_key(&abbreviation, |(name, _)| name).ok()?;
    Some(DEFINITIONS[place].1)
}

/// Sorted by name.
#[rustfmt::skip]
const DEFINITIONS: &[(&str, Definition)] = &[
    ("acdt", Summer(37800)), ("acsst", Summer(37800)), ("acst", Standard(34200)),
    ("act", Standard(-18000)), ("acwst", Standard(31500)), ("adt", Summer(-10800)),
    ("aedt", Summer(39600)), ("aesst", Summer(39600)), ("aest", Standard(36000)),
    ("aft", Standard(16200)), ("akdt", Summer(-28800)), ("akst", Standard(-32400)),
    ("almst", Summer(25200)), ("almt", Standard(21600)), ("amst", Place("Asia/Yerevan")),
    ("amt", Standard(-14400)), ("anast", Place("Asia/Anadyr")), ("anat", Place("Asia/Anadyr")),
    ("arst", Place("America/Argentina/Buenos_Aires")),
    ("art", Place("America/Argentina/Buenos_Aires")), ("ast", Standard(-14400)),
    ("awsst", Summer(32400)), ("awst", Standard(28800)), ("azost", Summer(0)),
    ("azot", Standard(-3600)), ("azst", Place("Asia/Baku")), ("azt", Place("Asia/Baku")),
    ("bdst", Summer(7200)), ("bdt", Standard(21600)), ("bnt", Standard(28800)),
    ("bort", Standard(28800)), ("bot", Standard(-14400)), ("bra", Standard(-10800)),
    ("brst", Summer(-7200)), ("brt", Standard(-10800)), ("bst", Summer(3600)),
    ("btt", Standard(21600)), ("cadt", Summer(37800)), ("cast", Standard(34200)),
    ("cct", Standard(28800)), ("cdt", Summer(-18000)), ("cest", Summer(7200)),
    ("cet", Standard(3600)), ("cetdst", Summer(7200)), ("chadt", Summer(49500)),
    ("chast", Standard(45900)), ("chut", Standard(36000)), ("ckt", Place("Pacific/Rarotonga")),
    ("clst", Summer(-10800)), ("clt", Place("America/Santiago")), ("cot", Standard(-18000)),
    ("cst", Standard(-21600)), ("cxt", Standard(25200)), ("davt", Place("Antarctica/Davis")),
    ("ddut", Standard(36000)), ("easst", Place("Pacific/Easter")),
    ("east", Place("Pacific/Easter")), ("eat", Standard(10800)), ("edt", Summer(-14400)),
    ("eest", Summer(10800)), ("eet", Standard(7200)), ("eetdst", Summer(10800)),
    ("egst", Summer(0)), ("egt", Standard(-3600)), ("est", Standard(-18000)),
    ("fet", Standard(10800)), ("fjst", Summer(46800)), ("fjt", Standard(43200)),
    ("fkst", Place("Atlantic/Stanley")), ("fkt", Place("Atlantic/Stanley")),
    ("fnst", Summer(-3600)), ("fnt", Standard(-7200)), ("galt", Standard(-21600)),
    ("gamt", Standard(-32400)), ("gest", Place("Asia/Tbilisi")), ("get", Place("Asia/Tbilisi")),
    ("gft", Standard(-10800)), ("gilt", Standard(43200)), ("gmt", Standard(0)),
    ("gyt", Place("America/Guyana")), ("hkt", Standard(28800)), ("hst", Standard(-36000)),
    ("ict", Standard(25200)), ("idt", Summer(10800)), ("iot", Place("Indian/Chagos")),
    ("irkst", Place("Asia/Irkutsk")), ("irkt", Place("Asia/Irkutsk")), ("irt", Standard(12600)),
    ("ist", Standard(7200)), ("jayt", Standard(32400)), ("jst", Standard(32400)),
    ("kdt", Summer(36000)), ("kgst", Summer(21600)), ("kgt", Place("Asia/Bishkek")),
    ("kost", Place("Pacific/Kosrae")), ("krast", Place("Asia/Krasnoyarsk")),
    ("krat", Place("Asia/Krasnoyarsk")), ("kst", Standard(32400)),
    ("lhdt", Place("Australia/Lord_Howe")), ("lhst", Standard(37800)), ("ligt", Standard(36000)),
    ("lint", Place("Pacific/Kiritimati")), ("lkt", Place("Asia/Colombo")),
    ("magst", Place("Asia/Magadan")), ("magt", Place("Asia/Magadan")), ("mart", Standard(-34200)),
    ("mawt", Place("Antarctica/Mawson")), ("mdt", Summer(-21600)), ("mest", Summer(7200)),
    ("mesz", Summer(7200)), ("met", Standard(3600)), ("metdst", Summer(7200)),
    ("mez", Standard(3600)), ("mht", Standard(43200)), ("mmt", Standard(23400)),
    ("mpt", Standard(36000)), ("msd", Summer(14400)), ("msk", Place("Europe/Moscow")),
    ("mst", Standard(-25200)), ("must", Summer(18000)), ("mut", Standard(14400)),
    ("mvt", Standard(18000)), ("myt", Standard(28800)), ("ndt", Summer(-9000)),
    ("nft", Standard(-12600)), ("novst", Place("Asia/Novosibirsk")),
    ("novt", Place("Asia/Novosibirsk")), ("npt", Standard(20700)), ("nst", Standard(-12600)),
    ("nut", Place("Pacific/Niue")), ("nzdt", Summer(46800)), ("nzst", Standard(43200)),
    ("nzt", Standard(43200)), ("omsst", Place("Asia/Omsk")), ("omst", Place("Asia/Omsk")),
    ("pdt", Summer(-25200)), ("pet", Standard(-18000)), ("petst", Place("Asia/Kamchatka")),
    ("pett", Place("Asia/Kamchatka")), ("pgt", Standard(36000)), ("pht", Standard(28800)),
    ("pkst", Summer(21600)), ("pkt", Standard(18000)), ("pmdt", Summer(-7200)),
    ("pmst", Standard(-10800)), ("pont", Standard(39600)), ("pst", Standard(-28800)),
    ("pwt", Standard(32400)), ("pyst", Summer(-10800)), ("pyt", Place("America/Asuncion")),
    ("ret", Standard(14400)), ("sadt", Summer(37800)), ("sast", Standard(7200)),
    ("sct", Standard(14400)), ("sgt", Place("Asia/Singapore")), ("taht", Standard(-36000)),
    ("tft", Standard(18000)), ("tjt", Standard(18000)), ("tkt", Place("Pacific/Fakaofo")),
    ("tmt", Place("Asia/Ashgabat")), ("tot", Standard(46800)), ("trut", Standard(36000)),
    ("tvt", Standard(43200)), ("uct", Standard(0)), ("ulast", Summer(32400)),
    ("ulat", Place("Asia/Ulaanbaatar")), ("ut", Standard(0)), ("utc", Standard(0)),
    ("uyst", Summer(-7200)), ("uyt", Standard(-10800)), ("uzst", Summer(21600)),
    ("uzt", Standard(18000)), ("vet", Place("America/Caracas")),
    ("vlast", Place("Asia/Vladivostok")), ("vlat", Place("Asia/Vladivostok")),
    ("volt", Place("Europe/Volgograd")), ("vut", Standard(39600)), ("wadt", Summer(28800)),
    ("wakt", Standard(43200)), ("wast", Standard(25200)), ("wat", Standard(3600)),
    ("wdt", Summer(32400)), ("wet", Standard(0)), ("wetdst", Summer(3600)),
    ("wft", Standard(43200)), ("wgst", Summer(-7200)), ("wgt", Standard(-10800)),
    ("xjt", Standard(21600)), ("yakst", Place("Asia/Yakutsk")), ("yakt", Place("Asia/Yakutsk")),
    ("yapt", Standard(36000)), ("yekst", Summer(21600)), ("yekt", Place("Asia/Yekaterinburg")),
    ("z", Standard(0)), ("zulu", Standard(0)),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Zone;

    #[test]
    fn every_abbreviation_is_found_and_names_a_zone_that_exists() {
        for (name, definition) in DEFINITIONS {
            assert!(find(name).is_some(), "{name}");
            if let Place(place) = definition {
                assert!(Zone::named(place).is_some(), "{place}");
            }
        }
    }
}
