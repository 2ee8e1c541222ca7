//! `wakeline restore`: rebuilds a node from an archive.

use std::path::PathBuf;

use clap::Args;
use wakeline_types::Timestamp;

use crate::failure::{Failure, Outcome, note};
use crate::progress::Progress;
use crate::{moment, signals};

#[derive(Args)]
#[command(after_help = "\
Examples:
  wakeline restore -D data --from file:///var/archive && wakeline start -D data
  wakeline restore -D before --from s3://backups/shop --to '2030-12-31 23:59:59+00'

It needs no running server. S3's credentials come from AWS_ACCESS_KEY_ID and
AWS_SECRET_ACCESS_KEY. The result starts as the primary of a cluster of its own, and does
not write to the archive that it came from. Its subscriptions start disabled.")]
pub struct Arguments {
    /// Where to put the node. It must be empty or absent
    #[arg(short = 'D', long = "pgdata", value_name = "DIR")]
    directory: PathBuf,
    /// The archive, as archive_url names it
    #[arg(long, value_name = "URL")]
    from: String,
    /// Leave out what was committed after this time, such as '10 minutes ago' [default: nothing]
    #[arg(long, value_name = "TIME", value_parser = moment::parse)]
    to: Option<Timestamp>,
    /// Print nothing but errors and warnings
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(Arguments { directory, from, to, quiet }: Arguments) -> Outcome {
    // The URL is not parsed by clap, whose error would quote any password in it.
    let archive = from.parse().map_err(Failure::Usage)?;
    signals::on_stop(&[], || {
        note("\nInterrupted. The same command discards what was fetched, and begins again.");
        std::process::exit(Failure::Interrupted.status().into());
    })?;
    let mut progress = Progress::new("fetching the", quiet);
    let mut report = |part, done_bytes, total_bytes| progress.show(part, done_bytes, total_bytes);
    let restored = wakeline_node::restore(&directory, &archive, to, &mut report)?;
    progress.clear();
    for warning in &restored.warnings {
        note(format_args!("WARNING: {warning}"));
    }
    if !quiet {
        let (directory, time) = (directory.display(), moment::show(restored.last_commit_time));
        note(format_args!(
            "Restored the log up to {}. Its last commit is of {time}.",
            restored.end
        ));
        note(format_args!(
            "Next: wakeline start -D '{directory}', and give it an archive_url of its own."
        ));
    }
    Ok(())
}
