//! Arithmetic on log positions, and human-readable sizes.

use wakeline_types::{Lsn, Result};
use wakeline_value::{Numeric, Rounding, Value};

use super::{Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const POSITIONS: Section = &[
    ("-(pg_lsn, pg_lsn) -> numeric; pg_wal_lsn_diff(pg_lsn, pg_lsn) -> numeric",
     |v, _| ok(Numeric::from(i128::from(v[0].as_lsn()?.0) - i128::from(v[1].as_lsn()?.0)))),
    ("+(pg_lsn, numeric) -> pg_lsn", |v, _| moved(v[0].as_lsn()?, v[1].as_numeric()?)),
    ("+(numeric, pg_lsn) -> pg_lsn", |v, _| moved(v[1].as_lsn()?, v[0].as_numeric()?)),
    ("-(pg_lsn, numeric) -> pg_lsn", |v, _| moved(v[0].as_lsn()?, &v[1].as_numeric()?.negate())),
    ("pg_size_pretty(int8) -> text", |v, _| ok(pretty_size(v[0].as_int()?.into()))),
    ("pg_size_pretty(numeric) -> text", |v, _| {
        let size = v[0].as_numeric()?;
        match size.round(0, Rounding::TowardZero)?.to_integer() {
            Some(bytes) if bytes.unsigned_abs() >= SHOWN_MAX => ok(pretty_size(bytes)),
            Some(_) => ok(format!("{size} bytes")),
            None => {
                let petabytes = size.divide(&(1 << 50).into())?;
                ok(format!("{} PB", petabytes.round(0, Rounding::Nearest)?))
            }
        }
    }),
];

/// A size that reaches this number is shown in the next larger unit.
const SHOWN_MAX: u128 = 10 * 1024;

fn moved(lsn: Lsn, bytes: &Numeric) -> Result<Value> {
    let sum = Numeric::from(i128::from(lsn.0)).add(bytes)?.to_integer();
    let position = sum.and_then(|sum| u64::try_from(sum).ok());
    ok(Lsn(position.ok_or_else(|| invalid_parameter("pg_lsn out of range"))?))
}

fn pretty_size(bytes: i128) -> String {
    let sign = if bytes < 0 { "-" } else { "" };
    let mut shown = bytes.unsigned_abs();
    let mut unit = "bytes";
    for (power, larger) in (1..).zip(["kB", "MB", "GB", "TB", "PB"]) {
        if shown >= SHOWN_MAX {
            let halves = bytes.unsigned_abs() >> (10 * power - 1);
            shown = halves.div_ceil(2);
            unit = larger;
        }
    }
    format!("{sign}{shown} {unit}")
}
