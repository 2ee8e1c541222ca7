//! `wakeline sql`: enough of a SQL client to use the server without installing psql.

mod script;
mod shell;
mod table;

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, StdoutLock, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{ArgAction, Args};
use wakeline_pgclient::{Connection, Reply};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, IoContext};

use self::script::{Script, Statement};
pub use self::table::{Layout, Table, number_column, text_column};
use crate::connect::connect_patiently;
use crate::failure::{Failure, Outcome, describe, note};
use crate::signals::Interrupt;
use crate::target::Target;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline sql -p 5433
  wakeline sql -p 5433 -c 'CREATE TABLE t (id int PRIMARY KEY)' -c 'INSERT INTO t VALUES (1)'
  wakeline sql -p 5433 -At -c 'SELECT count(*) FROM t'
  wakeline sql -d 'host=localhost port=5433 dbname=shop' -f schema.sql

With neither -c nor -f it reads standard input, and stops at the first error. On a terminal it
is a shell, with line editing and a history. Ctrl-C cancels the running statement."
)]
pub struct Arguments {
    /// Run this SQL; may be repeated. The statements of one -c are one transaction
    #[arg(short, long = "command", value_name = "SQL", allow_hyphen_values = true)]
    commands: Vec<String>,
    /// Run this file's statements one by one ('-' is standard input)
    #[arg(short, long, conflicts_with = "commands")]
    file: Option<PathBuf>,
    /// Separate columns with | instead of aligning them, and print each row as it arrives
    #[arg(short = 'A', long)]
    no_align: bool,
    /// Leave out column names and row counts
    #[arg(short, long)]
    tuples_only: bool,
    /// Leave out command tags, such as INSERT 0 1
    #[arg(short, long)]
    quiet: bool,
    /// How long to wait for a server that is absent or still starting
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    wait: u32,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

/// Scripts are read and results are printed as UTF-8, so another encoding would be garbled.
fn require_utf8(info: &ConnInfo) -> Result<(), Error> {
    let Some(encoding) = info.get("client_encoding") else { return Ok(()) };
    match encoding.replace(['-', '_'], "").to_ascii_lowercase().as_str() {
        // The last two ask for no conversion.
        "utf8" | "unicode" | "auto" | "sqlascii" => Ok(()),
        _ => Err(Error::unsupported(format_args!("client_encoding={encoding} in this client"))
            .hint("Unset PGCLIENTENCODING or leave the option out, and use UTF-8. Or use psql.")),
    }
}

pub fn run(arguments: Arguments) -> Outcome {
    let info = arguments.target.resolve("wakeline sql").map_err(Failure::Usage)?;
    require_utf8(&info).map_err(Failure::Usage)?;
    let path = arguments.file.as_deref().filter(|path| *path != Path::new("-"));
    let file = path.map(|path| File::open(path).on("open file", path)).transpose()?;
    let client = connect_patiently(&info, Duration::from_secs(arguments.wait.into()))?;
    let mut session = Session {
        interrupt: Interrupt::cancelling(client.canceller())?,
        client,
        output: BufWriter::new(io::stdout().lock()),
        layout: Layout { aligned: !arguments.no_align, headings: !arguments.tuples_only },
        quiet: arguments.quiet,
    };
    match Option::zip(path, file) {
        Some((path, file)) => session.run_script(BufReader::new(file), path),
        None if !arguments.commands.is_empty() => {
            arguments.commands.iter().try_for_each(|text| session.run(text, None))
        }
        None if io::stdin().is_terminal() => shell::converse(&mut session, info.database()),
        None => session.run_script(io::stdin().lock(), Path::new("standard input")),
    }
}

struct Session {
    client: Connection,
    output: BufWriter<StdoutLock<'static>>,
    layout: Layout,
    quiet: bool,
    interrupt: Interrupt,
}

impl Session {
    fn run_script(&mut self, mut input: impl BufRead, source: &Path) -> Outcome {
        let mut script = Script::new(source);
        while let Some(Statement { text, first_line }) = script.read_statement(&mut input)? {
            self.run(&text, Some((source, first_line)))?;
        }
        Ok(())
    }

    /// `origin` is the file and the line at which `text` begins.
    fn run(&mut self, text: &str, origin: Option<(&Path, usize)>) -> Outcome {
        let (outcome, interrupted) = self.interrupt.clone().during(|| self.exchange(text, origin));
        self.output.flush().map_err(Failure::output)?;
        match outcome {
            Ok(()) | Err(Failure::Reported) if interrupted => Err(Failure::Interrupted),
            outcome => outcome,
        }
    }

    fn exchange(&mut self, text: &str, origin: Option<(&Path, usize)>) -> Outcome {
        self.client.send_query(text)?;
        let mut table = None;
        let mut outcome = Ok(());
        while let Some(reply) = self.client.next_reply()? {
            if let Reply::Failed(_) = reply {
                outcome = Err(Failure::Reported);
            }
            self.print(reply, &mut table, text, origin).map_err(Failure::output)?;
        }
        outcome
    }

    fn print(
        &mut self,
        reply: Reply,
        table: &mut Option<Table>,
        text: &str,
        origin: Option<(&Path, usize)>,
    ) -> io::Result<()> {
        let output = &mut self.output;
        match reply {
            Reply::Columns(columns) => *table = Some(Table::begin(columns, self.layout, output)?),
            Reply::Row(row) => {
                if let Some(table) = table {
                    table.add(row.0, output)?;
                }
            }
            Reply::Complete(tag) => {
                let had_rows = table.take().map(|table| table.end(output)).transpose()?.is_some();
                let wrote = ["INSERT", "UPDATE", "DELETE"].iter().any(|verb| tag.starts_with(verb));
                if !self.quiet && (wrote || !had_rows) {
                    writeln!(output, "{tag}")?;
                }
            }
            Reply::Notice(report) | Reply::Failed(report) => {
                output.flush()?;
                note(describe(&report, locate(&report, text, origin)));
            }
        }
        Ok(())
    }
}

/// Shows the line at fault with a caret under it, and names the file.
fn locate(error: &Error, text: &str, origin: Option<(&Path, usize)>) -> Option<String> {
    const CONTEXT_CHARACTERS: usize = 40;
    let Some(position) = error.position else {
        return origin.map(|(source, line)| format!("AT:  {}, line {line}", source.display()));
    };
    let index = (position as usize).saturating_sub(1);
    let offset = text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset);
    let (before, after) = text.split_at(offset);
    let line = origin.map_or(1, |(_, first)| first) + before.matches('\n').count();
    let before: Vec<char> = before.rsplit('\n').next()?.chars().collect();
    let before = String::from_iter(&before[before.len().saturating_sub(CONTEXT_CHARACTERS)..]);
    let after = after.chars().take_while(|next| !"\r\n".contains(*next)).take(CONTEXT_CHARACTERS);
    let lead = match origin {
        Some((source, _)) => format!("AT:  {}, line {line}: {before}", source.display()),
        None => format!("LINE {line}: {before}"),
    };
    let [lead, after] = [lead, after.collect()].map(|part| part.replace('\t', " "));
    Some(format!("{lead}{after}\n{}^", " ".repeat(table::width(&lead))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caret_stands_under_the_fault() {
        let error = Error::unsupported("it").position(15);
        let shown = locate(&error, "SELECT 1,\n'é' 日 x\r\n;", None).unwrap();
        assert_eq!(shown, "LINE 2: 'é' 日 x\n            ^");
        let shown = locate(&error, "", Some((Path::new("f"), 7))).unwrap();
        assert!(shown.starts_with("AT:  f, line 7"));
    }
}
