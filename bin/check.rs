//! `wakeline check`: looks for damage in a stopped server's data directory, or in an archive.

use std::path::PathBuf;

use clap::Args;
use wakeline_settings::ArchiveUrl;
use wakeline_types::{Error, Inspection};

use crate::failure::{Failure, Outcome, say};
use crate::progress::Progress;

#[derive(Args)]
#[command(after_help = "\
Reads the control file, the whole store, the slots, the history files, all the log that
recovery or a slot needs, and a backup's manifest. Of an archive, it reads every backup and
all the log. It changes nothing.

Examples:
  wakeline check -D primary
  pg_basebackup -p 5433 -U postgres -D backup && wakeline check -D backup
  wakeline check --archive s3://backups/shop

Exit status: 0 no damage, 4 damage found, 1 could not check (as when a server is running there).")]
pub struct Arguments {
    /// The data directory of a stopped server, or an unpacked base backup
    #[arg(short = 'D', long = "pgdata", value_name = "DIR", env = "PGDATA")]
    #[arg(required_unless_present = "archive")]
    directory: Option<PathBuf>,
    /// Check this archive instead, named as in archive_url
    #[arg(long, visible_alias = "from", value_name = "URL")]
    archive: Option<String>,
    /// Print nothing but damage
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(Arguments { directory, archive, quiet }: Arguments) -> Outcome {
    let archive =
        archive.map(|url| url.parse::<ArchiveUrl>()).transpose().map_err(Failure::Usage)?;
    let directory = directory.unwrap_or_default();
    let progress = Progress::new("checking the", quiet);
    let mut report = Report { quiet, progress, findings: 0, output: Ok(()) };
    let (checked, subject, advice) = match archive {
        Some(url) => (
            wakeline_repository::check(&url, &mut report),
            url.to_string(),
            "Put back what is named above, or give the primary a new archive_url.",
        ),
        None => (
            wakeline_node::check(&directory, &mut report),
            directory.display().to_string(),
            "Restore it from a backup, or from a standby.",
        ),
    };
    report.progress.clear();
    checked?;
    report.remark(match report.findings {
        0 => format!("No damage found in \"{subject}\"."),
        _ => format!("\"{subject}\" is damaged. {advice}"),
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
