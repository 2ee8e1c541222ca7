//! `wakeline check`: looks for damage in a stopped server's data directory.

use std::path::PathBuf;

use clap::Args;
use wakeline_types::{Error, Inspection};

use crate::failure::{Failure, Outcome, say};
use crate::progress::Progress;

#[derive(Args)]
#[command(after_help = "\
Reads the control file, the whole store, the slots, the history files, all the log that
recovery or a slot needs, and a backup's manifest. It changes nothing.

Examples:
  wakeline check -D primary
  pg_basebackup -p 5433 -U postgres -D backup && wakeline check -D backup

Exit status: 0 no damage, 4 damage found, 1 could not check (as when a server is running there).")]
pub struct Arguments {
    /// The data directory of a stopped server, or an unpacked base backup
    #[arg(short = 'D', long = "pgdata", value_name = "DIR", env = "PGDATA")]
    directory: PathBuf,
    /// Print nothing but damage
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(Arguments { directory, quiet }: Arguments) -> Outcome {
    let progress = Progress::new("checking the", quiet);
    let mut report = Report { quiet, progress, findings: 0, output: Ok(()) };
    let checked = wakeline_node::check(&directory, &mut report);
    report.progress.clear();
    checked?;
    let directory = directory.display();
    report.remark(match report.findings {
        0 => format!("No damage found in \"{directory}\"."),
        _ => format!("\"{directory}\" is damaged. Restore it from a backup, or from a standby."),
    });
    if report.findings > 0 { Err(Failure::Damaged) } else { report.output }
}

struct Report {
    quiet: bool,
    progress: Progress,
    findings: u64,
    output: Outcome,
}

impl Report {
    fn print(&mut self, line: String) {
        if self.output.is_ok() {
            self.progress.clear();
            self.output = say(line);
        }
    }
}

impl Inspection for Report {
    fn damage(&mut self, damage: Error) {
        self.findings += 1;
        let detail = damage.detail.as_ref().map(|it| format!(". {it}")).unwrap_or_default();
        self.print(format!("DAMAGE: {}{detail}", damage.message));
    }

    fn remark(&mut self, remark: String) {
        if !self.quiet {
            self.print(remark);
        }
    }

    fn progress(&mut self, part: &'static str, done_bytes: u64, total_bytes: u64) {
        self.progress.show(part, done_bytes, total_bytes);
    }
}
