//! Formats sizes and durations for people.

use std::fmt;

use crate::report::Lag;

/// Formats a size in the units that settings take, so a kB is 1,024 bytes.
pub fn size(bytes: u64) -> String {
    let mut amount = bytes as f64;
    let mut unit = "B";
    for larger in ["kB", "MB", "GB", "TB"] {
        if amount >= 1024.0 {
            amount /= 1024.0;
            unit = larger;
        }
    }
    let decimals = usize::from(unit != "B" && amount < 10.0);
    format!("{amount:.decimals$} {unit}")
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..=0.0 => "0 s".to_owned(),
        ..1.0 => format!("{:.0} ms", (seconds * 1000.0).max(1.0)),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.0} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

impl fmt::Display for Lag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&size(self.bytes))?;
        self.seconds.map_or(Ok(()), |seconds| write!(f, ", {}", duration(seconds)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_gets_the_unit_that_suits_it() {
        assert_eq!([0, 1023, 1536, 20 << 20].map(size), ["0 B", "1023 B", "1.5 kB", "20 MB"]);
        assert_eq!(
            [0.0, 1e-6, 90.0, 600.0, 1e6].map(duration),
            ["0 s", "1 ms", "90 s", "10 min", "12 days"]
        );
    }
}
