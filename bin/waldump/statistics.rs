//! `--stats`: what the log is made of.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use wakeline_types::{Lsn, Oid};
use wakeline_wal::{Change, Header, Kind};

use super::names::{Names, space_of};
use crate::sql::{Layout, Table, number_column, text_column};

#[derive(Default)]
pub struct Statistics {
    /// From the first record's start to the last one's end.
    span: Option<(Lsn, Lsn)>,
    records: BTreeMap<u8, (Kind, Tally)>,
    /// The key is the space that was written, or `None` for changes to anything but rows.
    changes: HashMap<Option<Oid>, Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    count: u64,
    bytes: u64,
}

impl Tally {
    fn add(&mut self, count: u64, bytes: u64) {
        self.count += count;
        self.bytes += bytes;
    }
}

impl Statistics {
    pub fn add_record(&mut self, kind: Kind, header: &Header) {
        self.span = Some((self.span.map_or(header.start, |(start, _)| start), header.end()));
        let (_, tally) = self.records.entry(kind as u8).or_insert((kind, Tally::default()));
        tally.add(1, header.end().bytes_since(header.start));
    }

    pub fn add_change(&mut self, change: &Change<'_>, bytes: u64) {
        self.changes.entry(space_of(change)).or_default().add(1, bytes);
    }

    pub fn print(&self, names: &Names, out: &mut impl Write) -> io::Result<()> {
        let Some((start, end)) = self.span else { return Ok(()) };
        writeln!(out, "From {start} to {end}:\n")?;
        let records = self.records.values().map(|(kind, tally)| (format!("{kind:?}"), *tally));
        print_tallies("record", records.collect(), out)?;
        // A table that was truncated has had several spaces.
        let mut by_name = BTreeMap::<_, Tally>::new();
        for (space, tally) in &self.changes {
            let name = space.map_or("(not rows)".into(), |space| names.of(space));
            by_name.entry(name).or_default().add(tally.count, tally.bytes);
        }
        print_tallies("changes of", by_name.into_iter().collect(), out)
    }
}

/// Prints a table, with the largest tally first.
fn print_tallies(
    subject: &str,
    mut tallies: Vec<(String, Tally)>,
    out: &mut impl Write,
) -> io::Result<()> {
    tallies.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.bytes));
    let total_bytes: u64 = tallies.iter().map(|(_, tally)| tally.bytes).sum();
    let figures = ["count", "bytes", "%"].map(number_column);
    let columns = std::iter::once(text_column(subject)).chain(figures).collect();
    let mut table = Table::begin(columns, Layout { aligned: true, headings: true }, out)?;
    for (name, Tally { count, bytes }) in tallies {
        let share = format!("{:.1}", 100.0 * bytes as f64 / total_bytes as f64);
        table.add([name, count.to_string(), bytes.to_string(), share].map(Some).into(), out)?;
    }
    table.end(out)
}
