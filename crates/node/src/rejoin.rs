//! Mending a standby whose log may go past its upstream's fork, before its engine opens.

use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_backup::rejoin::{Lost, Rejoin};
use wakeline_peers::Address;
use wakeline_settings::{Config, ConnInfo};
use wakeline_timeline::{History, Kinship};
use wakeline_types::{Error, Lsn, Result, SqlState, world};
use wakeline_wal::Author;
use wakeline_walreceiver::{BackupDownload, Found, Lineage, find_upstream};

use crate::directory::{DataDirectory, PARTED, WAS_PRIMARY, give_slot_name, unusable};
use crate::identity::Identity;
use crate::signals::Signals;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Each try at a backup costs the upstream a checkpoint.
const PAUSE_AFTER_BACKUP: Duration = Duration::from_secs(5);

/// Returns once the log lies on the upstream's history, or there is no upstream to compare with.
pub(crate) fn mend(
    directory: &DataDirectory,
    config: &Config,
    identity: &Identity,
    runtime: &Handle,
    signals: &Signals,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    let (was_primary, parted) = (directory.has(WAS_PRIMARY), directory.has(PARTED));
    if !(was_primary || parted) || config.current().primary_conninfo.is_empty() {
        return Ok(());
    }
    if was_primary {
        give_slot_name(config)?;
        config.reload().iter().for_each(|problem| tracing::warn!("{problem}"));
    }
    let author = if parted { Author::Upstream } else { Author::ThisNode };
    let node = Rejoin::open(&directory.path, author)?;
    let mut waiting = Waiting { config, signals, pause: FIRST_PAUSE, last_reason: String::new() };
    loop {
        let settings = config.current();
        if settings.primary_conninfo.is_empty() {
            return Ok(());
        }
        let (upstream, parting) = match compare(&node, &settings.primary_conninfo, runtime) {
            Ok(compared) => compared,
            Err(cause) => {
                waiting.pause("waiting to compare histories with the upstream server", &cause);
                continue;
            }
        };
        if was_primary {
            // Their standbys have gone, and what they hold would be held on the new primary too.
            node.drop_physical_slots()?;
        }
        let position = parting.unwrap_or(node.end());
        if parting.is_some() {
            report(&node.save_lost(position)?, position);
        }
        let timeline = upstream.lineage.history.timeline();
        if parting.is_some() {
            // The cut can take the log back to a timeline whose primary must not be followed again.
            identity.note_timeline(timeline, &Address::of(&upstream.target))?;
        }
        let Some(obstacle) = obstacle(&node, position, &upstream)? else {
            if parting.is_some() {
                node.cut(position, &upstream.lineage.history)?;
                tracing::info!(
                    "rejoined: cut the log at {position}, to follow timeline {timeline}"
                );
            }
            break;
        };
        tracing::info!("taking a base backup, because {obstacle}");
        let downloaded = node.download(|into| {
            let slot = &settings.primary_slot_name;
            let mut download = BackupDownload::start(runtime, &upstream.target, slot, progress)?;
            let unpacked = wakeline_backup::unpack(&mut download, into);
            download.finish(unpacked)
        });
        match downloaded {
            Err(cause) if may_pass(&cause) => {
                waiting.pause = PAUSE_AFTER_BACKUP;
                waiting.pause("the base backup failed, and will be tried again", &cause);
            }
            Err(cause) => return Err(cause),
            Ok(()) => {
                let aside = node.replace(position)?;
                let aside = aside.display();
                tracing::info!("rejoined on timeline {timeline}; the old data is in \"{aside}\"");
                break;
            }
        }
    }
    directory.clear(WAS_PRIMARY)?;
    directory.clear(PARTED)
}

/// Finds an upstream that this node can follow, and where the two logs part, if they do.
fn compare(node: &Rejoin, conninfo: &str, runtime: &Handle) -> Result<(Found, Option<Lsn>)> {
    let ours = Lineage { system: node.system(), history: History::clone(&node.history()) };
    let upstream = find_upstream(runtime, &ConnInfo::parse(conninfo)?, Some(&ours))?;
    let (theirs, end) = (&upstream.lineage.history, node.end());
    let behind = |how: String| {
        Err(unusable(how).hint("Promote that server, or name the primary in primary_conninfo."))
    };
    match ours.history.compare(end, theirs) {
        Kinship::Newer => behind(format!(
            "it is on timeline {}, and this server on timeline {}",
            theirs.timeline(),
            ours.history.timeline()
        )),
        // It may yet be promoted, with a fork before the end of this log.
        Kinship::Follows if *theirs == ours.history && upstream.flushed < end => {
            behind(format!("it has not been promoted, and lacks this server's log up to {end}"))
        }
        Kinship::Follows => Ok((upstream, None)),
        Kinship::Parted(position) => {
            ours.require_no_copy(&upstream.lineage, position)?;
            Ok((upstream, Some(position)))
        }
    }
}

/// Why the node cannot simply stream from `position`.
fn obstacle(node: &Rejoin, position: Lsn, upstream: &Found) -> Result<Option<String>> {
    Ok(if !node.can_cut(position)? {
        Some(format!("a checkpoint has covered the log after {position}"))
    } else {
        (upstream.oldest > position)
            .then(|| format!("the upstream server no longer has the log at {position}"))
    })
}

fn report(lost: &Lost, position: Lsn) {
    let parted = format!("this server's log parted from its upstream's at {position}");
    let Some(file) = &lost.file else {
        return tracing::info!("{parted}; nothing committed after that");
    };
    let (count, file) = (lost.transactions, file.display());
    let plural = if count == 1 { "" } else { "s" };
    let gaps = if lost.incomplete { ", which has gaps where the log had been removed" } else { "" };
    tracing::warn!("{parted}; saved {count} lost transaction{plural} in \"{file}\"{gaps}");
}

/// Whether the fault is of the connection or the upstream's state, and so may be gone later.
fn may_pass(cause: &Error) -> bool {
    [
        SqlState::CONNECTION_FAILURE,
        SqlState::UNABLE_TO_CONNECT,
        SqlState::ADMIN_SHUTDOWN,
        SqlState::CANNOT_CONNECT_NOW,
        SqlState::TOO_MANY_CONNECTIONS,
    ]
    .contains(&cause.code)
}

/// Backs off between tries, and logs each reason once.
struct Waiting<'a> {
    config: &'a Config,
    signals: &'a Signals,
    pause: Duration,
    last_reason: String,
}

impl Waiting<'_> {
    /// A reload cuts it short.
    fn pause(&mut self, what: &str, cause: &Error) {
        if self.last_reason != cause.message {
            tracing::warn!("{what}: {cause}");
            self.last_reason.clone_from(&cause.message);
        }
        let deadline = world::now() + self.pause;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        while world::now() < deadline {
            if self.signals.try_reload() {
                tracing::info!("reloading the configuration");
                self.config.reload().iter().for_each(|problem| tracing::warn!("{problem}"));
                self.pause = FIRST_PAUSE;
                return;
            }
            world::sleep(FIRST_PAUSE);
        }
    }
}
