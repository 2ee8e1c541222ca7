//! Rewinding a standby whose log may go past its upstream's fork, before its engine opens.

use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_backup::rejoin::{Lost, Rejoin};
use wakeline_peers::Address;
use wakeline_settings::{Config, ConnInfo};
use wakeline_timeline::{History, LogMatch};
use wakeline_types::{Backoff, Error, Lsn, Result, RetryClass, world};
use wakeline_wal::Author;
use wakeline_walreceiver::{BackupDownload, Found, SystemIdentity, find_upstream};

use crate::directory::{DataDirectory, PARTED, WAS_PRIMARY, give_slot_name, unusable};
use crate::identity::Identity;
use crate::reload::reload_settings;
use crate::signals::Signals;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const BACKOFF: Backoff = Backoff::new(FIRST_PAUSE, 2.0);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a former primary waits for its successor before it opens without a comparison.
const WAIT_FOR_SUCCESSOR: Duration = Duration::from_secs(3);
/// Each try at a backup costs the upstream a checkpoint.
const PAUSE_AFTER_BACKUP: Duration = Duration::from_secs(5);

/// Returns once the log lies on the upstream's history, or there is no upstream to compare with.
pub(crate) fn rewind_if_needed(
    directory: &DataDirectory,
    config: &Config,
    identity: &Identity,
    runtime: &Handle,
    signals: &Signals,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<()> {
    // A member never applies log that could part, until a majority has it. So it need not ask first.
    let membership = identity.membership();
    let was_primary = directory.has(WAS_PRIMARY) && membership.is_none();
    let parted = directory.has(PARTED);
    if !(was_primary || parted) || config.current().primary_conninfo.is_empty() {
        return Ok(());
    }
    if was_primary {
        give_slot_name(config)?;
        reload_settings(config);
    }
    let author = if parted { Author::Upstream } else { Author::ThisNode };
    let node = Rejoin::open(&directory.path, author)?;
    let mut waiting = Waiting { config, signals, backoff: BACKOFF, last_reason: String::new() };
    // A former primary that knows of its successor can no longer be mistaken for the primary.
    let knows_successor = !parted && identity.lowest_timeline() > node.history().timeline();
    let patience_ends = world::now() + WAIT_FOR_SUCCESSOR;
    loop {
        let settings = config.current();
        if settings.primary_conninfo.is_empty() {
            return Ok(());
        }
        let hosts =
            ConnInfo::parse(&settings.primary_conninfo).and_then(|hosts| match &membership {
                Some(membership) => membership.key.sign(hosts),
                None => Ok(hosts),
            });
        let (upstream, parting) = match hosts.and_then(|hosts| compare(&node, &hosts, runtime)) {
            Ok(compared) => compared,
            // A member is needed for its vote, and hears of the next leader once it runs.
            Err(cause) if membership.is_some() => {
                tracing::warn!("starting as a member, with no leader to compare with: {cause}");
                return directory.clear(PARTED);
            }
            Err(cause) if knows_successor && world::now() >= patience_ends => {
                // The successor may be dead, and a promotion may need this node's promise. The
                // receiver compares the histories later, and restarts the node if they part.
                tracing::warn!("starting as a standby, with no upstream to compare with: {cause}");
                return node.drop_physical_slots();
            }
            Err(cause) => {
                waiting.back_off("waiting to compare histories with the upstream server", &cause);
                continue;
            }
        };
        if directory.has(WAS_PRIMARY) {
            // The standbys of these slots have gone. Their horizons would be passed on to the new
            // primary, and hold back its clean-up.
            node.drop_physical_slots()?;
        }
        if membership.is_some() && !is_promised_leader(identity, &upstream) {
            return directory.clear(PARTED);
        }
        let position = parting.unwrap_or(node.end());
        if parting.is_some() {
            report(&node.save_lost(position)?, position);
        }
        let timeline = upstream.lineage.history.timeline();
        if parting.is_some() && membership.is_none() {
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
                let what = "the base backup failed, and will be tried again";
                waiting.pause(PAUSE_AFTER_BACKUP, what, &cause);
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

/// A member gives up log only for the leader that it has promised to. Any other node's history may
/// be that of a lost election.
fn is_promised_leader(identity: &Identity, upstream: &Found) -> bool {
    upstream.lineage.history.timeline() == identity.lowest_timeline()
}

/// Finds an upstream that this node can follow, and where the two logs part, if they do.
fn compare(node: &Rejoin, hosts: &ConnInfo, runtime: &Handle) -> Result<(Found, Option<Lsn>)> {
    let ours = SystemIdentity { system: node.system(), history: History::clone(&node.history()) };
    let upstream = find_upstream(runtime, hosts, Some(&ours))?;
    let theirs = &upstream.lineage.history;
    let end = node.end();
    let behind = |how: String| {
        Err(unusable(how).hint("Promote that server, or name the primary in primary_conninfo."))
    };
    match ours.history.compare(end, theirs) {
        LogMatch::Newer => behind(format!(
            "it is on timeline {}, and this server on timeline {}",
            theirs.timeline(),
            ours.history.timeline()
        )),
        // The upstream may yet be promoted, with a fork before the end of this log.
        LogMatch::Follows if *theirs == ours.history && upstream.flushed < end => {
            behind(format!("it has not been promoted, and lacks this server's log up to {end}"))
        }
        LogMatch::Follows => Ok((upstream, None)),
        LogMatch::Parted(position) => {
            ours.require_no_copy(&upstream.lineage, position)?;
            Ok((upstream, Some(position)))
        }
    }
}

/// Why the node cannot simply stream from `position`.
fn obstacle(node: &Rejoin, position: Lsn, upstream: &Found) -> Result<Option<String>> {
    Ok(if !node.can_cut(position) {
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
    let count = lost.transactions;
    let file = file.display();
    let plural = if count == 1 { "" } else { "s" };
    let gaps = if lost.incomplete { ", which has gaps where the log had been removed" } else { "" };
    tracing::warn!("{parted}; saved {count} lost transaction{plural} in \"{file}\"{gaps}");
}

/// Whether the fault is of the connection or the upstream's state, and so may be gone later.
fn may_pass(cause: &Error) -> bool {
    use RetryClass::{OutcomeUnknown, Overloaded, Unavailable};
    // A leader that loses its majority during a backup cannot say whether its log will stand.
    matches!(cause.code.retry_class(), Unavailable | Overloaded | OutcomeUnknown)
}

/// Pauses between tries, and logs each reason once.
struct Waiting<'a> {
    config: &'a Config,
    signals: &'a Signals,
    backoff: Backoff,
    last_reason: String,
}

impl Waiting<'_> {
    fn back_off(&mut self, what: &str, cause: &Error) {
        let length = self.backoff.next_pause(LONGEST_PAUSE);
        self.pause(length, what, cause);
    }

    /// A reload cuts the pause short, since it may have corrected `primary_conninfo`.
    fn pause(&mut self, length: Duration, what: &str, cause: &Error) {
        if self.last_reason != cause.message {
            tracing::warn!("{what}: {cause}");
            self.last_reason.clone_from(&cause.message);
        }
        let deadline = world::now() + length;
        while world::now() < deadline {
            if self.signals.try_reload() {
                tracing::info!("reloading the configuration");
                reload_settings(self.config);
                self.backoff.reset();
                return;
            }
            world::sleep(FIRST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use wakeline_types::SqlState;

    use super::*;

    #[test]
    fn a_rejoin_outlasts_a_leader_that_loses_its_majority_but_not_damage() {
        assert!(may_pass(&Error::new(SqlState::TRANSACTION_RESOLUTION_UNKNOWN, "no majority")));
        assert!(!may_pass(&Error::corrupt("a wrong checksum")));
    }
}
