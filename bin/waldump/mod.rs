//! `wakeline waldump`: the log's records in words, from a server or from a data directory.

mod describe;
mod directory;
mod log_stream;
mod names;
mod server;
mod statistics;

use std::collections::HashSet;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::{ArgAction, Args};
use wakeline_types::{Error, Lsn, SqlState, Xid};
use wakeline_wal::{Change, Changes, Header, Kind, Record};

use self::names::{Names, TableFilter};
use self::statistics::Statistics;
use crate::failure::{Failure, Outcome, note};
use crate::progress::Progress;
use crate::target::Target;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline waldump -p 5433 --start 0/10004F8 --limit 20
  wakeline waldump -p 5433 --table shop.orders --follow
  wakeline waldump -d postgresql://feed@db1:5433 --stats
  wakeline waldump -D primary --xid 12

It prints a line for each record, and under it one for each of its changes, whether or not their
transaction commits. For committed rows with their values, use `wakeline stream`."
)]
pub struct Arguments {
    /// Read a stopped server's data directory, or a base backup, instead of asking a server
    #[arg(short = 'D', long = "pgdata", value_name = "DIR", conflicts_with_all = ["Target", "follow"])]
    directory: Option<PathBuf>,
    /// Begin with the first record at or after this position [default: the oldest; with --follow, the end]
    #[arg(short, long, value_name = "LSN")]
    start: Option<Lsn>,
    /// Stop before the first record that begins at or after this position
    #[arg(short, long, value_name = "LSN")]
    end: Option<Lsn>,
    /// Stop after this many records
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    limit: Option<u64>,
    /// Only this transaction's records
    #[arg(short, long)]
    xid: Option<u64>,
    /// Only the changes of TABLE or SCHEMA.TABLE, in any database, or of a space's number. May be repeated
    #[arg(short, long = "table", value_name = "NAME")]
    tables: Vec<TableFilter>,
    /// Wait for more at the end of the log, until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    /// Print only the counts and sizes, by kind of record and by table
    #[arg(short = 'z', long)]
    stats: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

pub fn run(arguments: Arguments) -> Outcome {
    let Arguments { directory, start, end, limit, xid, tables, follow, stats, target, .. } =
        arguments;
    if let Some((start, end)) = start.zip(end).filter(|(start, end)| start > end) {
        let message = format!("--start {start} is after --end {end}");
        return Err(Failure::Usage(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)));
    }
    let mut dump = Dump {
        start,
        end: end.unwrap_or(Lsn::MAX),
        records_left: limit.unwrap_or(u64::MAX),
        xid: xid.map(Xid),
        tables,
        open: HashSet::new(),
        nameless_changes: 0,
        names: Names::default(),
        statistics: stats.then(Statistics::default),
        // A bar is not drawn where it would get between the lines.
        progress: Progress::new("reading the", follow || (!stats && io::stdout().is_terminal())),
        out: BufWriter::new(io::stdout().lock()),
    };
    let outcome = match directory {
        Some(directory) => directory::read(&directory, &mut dump),
        None => {
            let hosts = target.resolve("wakeline waldump").map_err(Failure::Usage)?;
            server::read(hosts, follow, &mut dump)
        }
    };
    // The records and statistics from before a failure are printed too.
    let printed = dump.finish();
    outcome.and(printed).and_then(|()| dump.explain_omissions())
}

/// Takes the records of either source, and prints or counts those that are wanted.
struct Dump {
    start: Option<Lsn>,
    end: Lsn,
    records_left: u64,
    xid: Option<Xid>,
    tables: Vec<TableFilter>,
    /// The transactions that have changed one of `tables`, and whose ends are therefore wanted.
    open: HashSet<Xid>,
    /// How many changes were left out because their table's name is unknown.
    nameless_changes: u64,
    names: Names,
    statistics: Option<Statistics>,
    progress: Progress,
    out: BufWriter<StdoutLock<'static>>,
}

impl Dump {
    /// Where to begin in a log that reaches from `oldest` to `end`.
    fn start_within(&self, oldest: Lsn, end: Lsn, default: Lsn) -> Outcome<Lsn> {
        let start = self.start.unwrap_or(default);
        if (oldest..=end).contains(&start) {
            return Ok(start);
        }
        let message = format!("the log does not reach {start}");
        Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
            .hint(format!("Give a --start from {oldest} to {end}."))
            .into())
    }

    fn take(&mut self, header: &Header, record: &Record, body: &[u8]) -> Outcome<ControlFlow<()>> {
        if header.start >= self.end {
            return Ok(ControlFlow::Break(()));
        }
        let xid = describe::xid_of(record);
        let has_changes =
            matches!(record, Record::Commit(_) | Record::Chunk(_) | Record::Message { .. });
        let changes = || Changes::new(header.payload_start(), if has_changes { body } else { &[] });
        let of_wanted_xid = self.xid.is_none() || self.xid == xid;
        // Learn from all the changes before printing any, because a CREATE DATABASE or a TRUNCATE
        // uses names that the same record defines.
        let mut of_wanted_table = self.tables.is_empty();
        for change in changes() {
            let (_, change) = change?;
            self.names.learn_from(&change)?;
            if of_wanted_xid && !self.tables.is_empty() {
                let is_wanted = self.wants(&change);
                of_wanted_table |= is_wanted;
                self.nameless_changes += u64::from(!is_wanted && self.names.lacks(&change));
            }
        }
        if of_wanted_xid && (self.follows_up(record, of_wanted_table) || of_wanted_table) {
            self.show(header, record, body, changes())?;
            self.records_left -= 1;
        }
        Ok(if self.records_left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }

    fn wants(&self, change: &Change<'_>) -> bool {
        self.tables.is_empty() || self.tables.iter().any(|it| it.matches(change, &self.names))
    }

    /// Whether `record` prepares, rolls back or ends a transaction whose changes were shown.
    fn follows_up(&mut self, record: &Record, of_wanted_table: bool) -> bool {
        match (record, describe::xid_of(record)) {
            (Record::Chunk(_), Some(xid)) if of_wanted_table && !self.tables.is_empty() => {
                self.open.insert(xid)
            }
            (Record::Chunk(_), _) | (_, None) => false,
            (Record::Prepare(_) | Record::Rollback { .. }, Some(xid)) => self.open.contains(&xid),
            (_, Some(xid)) => self.open.remove(&xid),
        }
    }

    fn show(
        &mut self,
        header: &Header,
        record: &Record,
        body: &[u8],
        changes: Changes<'_>,
    ) -> Outcome {
        let kind = Kind::of(header)?;
        match &mut self.statistics {
            Some(statistics) => statistics.add_record(kind, header),
            None => {
                let start = header.start;
                let bytes = header.end().bytes_since(header.start);
                let details = describe::record(record, body, &self.names);
                let line = format!("{start} {kind:?} bytes={bytes} {details}");
                writeln!(self.out, "{}", line.trim_end()).map_err(Failure::output)?;
            }
        }
        let mut changes = changes.peekable();
        while let Some(change) = changes.next() {
            let (position, change) = change?;
            if !self.wants(&change) {
                continue;
            }
            match &mut self.statistics {
                Some(statistics) => {
                    let next = changes.peek().and_then(|next| next.as_ref().ok());
                    let end = next.map_or(header.payload_start() + body.len() as u64, |it| it.0);
                    statistics.add_change(&change, end.bytes_since(position));
                }
                None => {
                    let details = describe::change(&change, &self.names)?;
                    writeln!(self.out, "  {position} {details}").map_err(Failure::output)?;
                }
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> Outcome {
        self.out.flush().map_err(Failure::output)
    }

    fn finish(&mut self) -> Outcome {
        self.progress.clear();
        if let Some(statistics) = &self.statistics {
            statistics.print(&self.names, &mut self.out).map_err(Failure::output)?;
        }
        self.flush()
    }

    fn unknown_table(&self) -> Option<&TableFilter> {
        self.tables.iter().find(|table| !table.is_known(&self.names))
    }

    /// Says why `--table` may have matched less than it should.
    fn explain_omissions(&self) -> Outcome {
        if let Some(table) = self.unknown_table() {
            let message = format!("neither the catalog nor this log has a table {table}");
            let error = Error::new(SqlState::UNDEFINED_TABLE, message);
            return Err(error.hint("With --stats alone, the log's tables are listed.").into());
        }
        if self.nameless_changes > 0 {
            note(format_args!(
                "Left out {} changes of tables whose names are unknown: they were dropped, \
                 truncated or rewritten since. --stats alone lists their spaces.",
                self.nameless_changes
            ));
        }
        Ok(())
    }
}
