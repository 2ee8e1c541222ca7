//! `wakeline check`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use wakeline_types::{Error, Inspection};

use crate::failure::{Failure, Outcome, note, say};

/// Progress is looked at once in this many bytes.
const STEP_BYTES: u64 = 1 << 20;
/// How often it is told in words, where no bar can be drawn.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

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
    const TEMPLATE: &str = "checking the {msg} {wide_bar} {bytes}/{total_bytes} {eta}";
    let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::new(0).with_style(style) };
    let mut report =
        Report { quiet, bar, shown: ("", 0), told: Instant::now(), findings: 0, output: Ok(()) };
    let checked = wakeline_node::check(&directory, &mut report);
    report.bar.finish_and_clear();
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
    bar: ProgressBar,
    /// The part and the step that progress last showed, and when it was last told in words.
    shown: (&'static str, u64),
    told: Instant,
    findings: u64,
    output: Outcome,
}

impl Report {
    fn print(&mut self, line: String) {
        if self.output.is_ok() {
            self.output = self.bar.suspend(|| say(line));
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
        let step = (part, done_bytes / STEP_BYTES);
        if self.quiet || std::mem::replace(&mut self.shown, step) == step {
            return;
        }
        if self.bar.is_hidden() && self.told.elapsed() >= LINE_INTERVAL {
            self.told = Instant::now();
            let (done, total) = (HumanBytes(done_bytes), HumanBytes(total_bytes));
            note(format_args!("checking the {part}: {done} of {total}"));
        }
        if done_bytes < self.bar.position() {
            self.bar.reset();
        }
        self.bar.set_message(part);
        self.bar.set_length(total_bytes);
        self.bar.set_position(done_bytes);
    }
}
