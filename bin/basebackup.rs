//! `wakeline basebackup`: copies a running server's data directory.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use indicatif::HumanBytes;
use wakeline_node::BackupUse;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, SqlState};

use crate::connect::connect;
use crate::failure::{Failure, Outcome, note};
use crate::progress::Progress;
use crate::runtime::new_runtime;
use crate::signals;
use crate::target::Target;

#[derive(Args)]
#[command(
    disable_help_flag = true,
    after_help = "\
Examples:
  wakeline basebackup -p 5433 -D backup && wakeline check -D backup
  wakeline basebackup -d postgresql://feed@db1:5433 -D standby -R --slot standby1

The copy has all the log that it needs: `wakeline start -D DIR` runs it. For a tar file, a
manifest or a limit on the rate, use pg_basebackup."
)]
pub struct Arguments {
    /// Where to put the copy. It must be empty or absent
    #[arg(short = 'D', long = "pgdata", value_name = "DIR")]
    directory: PathBuf,
    /// Make the copy a standby of the server, with a physical slot there
    #[arg(short = 'R', long, visible_alias = "write-recovery-conf")]
    standby: bool,
    /// The name of that slot, which is made unless it exists [default: standby_ and eight digits]
    #[arg(short = 'S', long, value_name = "NAME", requires = "standby")]
    slot: Option<String>,
    /// Print nothing but errors
    #[arg(short, long)]
    quiet: bool,
    /// Print help
    #[arg(long, action = ArgAction::Help)]
    help: Option<bool>,
    #[command(flatten)]
    target: Target,
}

pub fn run(arguments: Arguments) -> Outcome {
    let Arguments { directory, standby, slot, quiet, target, .. } = arguments;
    let mut hosts = target.resolve("").map_err(Failure::Usage)?;
    let purpose = match standby {
        true => BackupUse::standby(hosts.clone(), slot).map_err(Failure::Usage)?,
        false => BackupUse::Copy,
    };
    signals::on_stop(&[], || {
        note("\nInterrupted. The same command discards what was copied, and begins again.");
        std::process::exit(Failure::Interrupted.status().into());
    })?;
    hosts.set("replication", "true")?;
    let source = choose_source(&hosts, &purpose)?;

    let mut progress = Progress::new("copying the", quiet);
    let mut copied_bytes = 0;
    let mut report = |done_bytes, total_bytes| {
        copied_bytes = done_bytes;
        progress.show("base backup", done_bytes, total_bytes);
    };
    let runtime = new_runtime()?;
    wakeline_node::base_backup(&directory, runtime.handle(), &source, &purpose, &mut report)?;
    if !quiet {
        let size = HumanBytes(copied_bytes);
        let directory = directory.display();
        note(format_args!("Copied {size} to \"{directory}\"."));
        if let BackupUse::Standby { slot, .. } = purpose {
            note(format_args!("It has the slot {slot} there. Drop that when you retire it."));
        }
    }
    Ok(())
}

/// Picks the server to copy. It also refuses a `--slot` that names a logical slot, because the backup
/// would take that for the standby's own slot.
fn choose_source(hosts: &ConnInfo, purpose: &BackupUse) -> Outcome<ConnInfo> {
    let mut client = connect(hosts)?;
    if let BackupUse::Standby { slot, .. } = purpose {
        client.query(&format!("READ_REPLICATION_SLOT \"{slot}\"")).map_err(
            |error| match error.code {
                SqlState::FEATURE_NOT_SUPPORTED => {
                    Error::new(SqlState::DUPLICATE_OBJECT, format!("\"{slot}\" is a logical slot"))
                        .hint("A standby needs a physical one. Give --slot another name.")
                }
                _ => error,
            },
        )?;
    }
    Ok(client.server().clone())
}
