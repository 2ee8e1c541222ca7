//! A subscription's position in its publisher's log, and whether a server can continue from it.
//!
//! The origin's progress gives the position, and the origin's catalog entry gives the cluster and
//! timeline. That entry is committed before anything from a new timeline is, and no worker accepts
//! a position from any other timeline. Code that relies on the entry or changes it locks the
//! origin.

use wakeline_catalog::{Object, OriginLog, View};
use wakeline_engine::{LockMode, Transaction};
use wakeline_settings::ConnInfo;
use wakeline_sql::origins::change_origin;
use wakeline_types::{Error, Lsn, Result, SqlState};

use crate::catalog::{change_subscribed_table, origin_name, subscribed_tables_of};
use crate::system_identity::{Divergence, SystemIdentity};
use crate::worker::Job;

/// The position that the origin has reached, if it has one.
pub(crate) fn logged_position(job: &Job) -> Option<Lsn> {
    job.engine().log().origin_progress(job.subscription.origin).map(|progress| progress.remote)
}

fn recorded_log(job: &Job, catalog: View<'_>) -> Option<OriginLog> {
    catalog.object(job.subscription.origin).and_then(Object::into_origin)?.log.clone()
}

/// Whether the position has been set by hand since the last stream began.
pub(crate) fn is_overridden(job: &Job) -> bool {
    recorded_log(job, job.engine().current_catalog()).is_some_and(|log| log.is_overridden)
}

/// Refuses a publisher whose log does not continue what has been applied or copied here.
///
/// A subscription that has not recorded a log has nothing to compare, and accepts any.
pub(crate) fn require_continuation(job: &Job, publisher: &SystemIdentity) -> Result<()> {
    let catalog = job.engine().current_catalog();
    let Some(log) = recorded_log(job, catalog).filter(|log| !log.is_overridden) else {
        return Ok(());
    };
    // A table's copy may be ahead of the origin.
    let entries = subscribed_tables_of(catalog, job.subscription.id);
    let copied = entries.iter().filter_map(|entry| entry.position).max();
    let Some(position) = logged_position(job).max(copied) else { return Ok(()) };
    let ours = SystemIdentity::from_stored(&log)?;
    if let Some(divergence) = ours.divergence(position, publisher) {
        return Err(refusal(job, divergence, (&ours, position), publisher));
    }
    // A copy of the cluster may be a test system, so follow it only if it is the only host named.
    if publisher.history.is_copy_of(&ours.history) && names_several_hosts(job)? {
        let message = "the publisher is a copy of the cluster that this subscription has followed";
        return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail("It was restored from a backup, or detached from its primary.")
            .hint("To follow the copy, make it the only host in the connection string."));
    }
    Ok(())
}

fn names_several_hosts(job: &Job) -> Result<bool> {
    Ok(ConnInfo::parse(&job.subscription.conninfo)?.with_service()?.servers()?.len() > 1)
}

fn refusal(
    job: &Job,
    divergence: Divergence,
    (ours, position): (&SystemIdentity, Lsn),
    publisher: &SystemIdentity,
) -> Error {
    let timeline = ours.timeline();
    let found = publisher.timeline();
    let (message, detail, shared) = match divergence {
        Divergence::OtherCluster => (
            format!(
                "the publisher is another cluster: its system identifier is {}, and this subscription has followed {}",
                publisher.system, ours.system
            ),
            "Positions in the log of one cluster mean nothing in another's.",
            Lsn::ZERO,
        ),
        Divergence::OlderTimeline { fork } => (
            format!(
                "the publisher is on timeline {found}, but this subscription has followed timeline {timeline}"
            ),
            "It is a primary that has been replaced, or a standby that has not yet followed the failover.",
            fork,
        ),
        Divergence::LostBranch { fork } => (
            format!(
                "this subscription is on a lost branch: it has reached {position} on timeline {timeline}, which the publisher's timeline {found} left at {fork}"
            ),
            "A failover or a restore has taken back commits that may have been applied here.",
            fork,
        ),
    };
    let restart = shared.min(logged_position(job).unwrap_or_default());
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).detail(detail).hint(format!(
        "Connect to the right server, or copy the tables again. To go on from this server with the rows as they are, {}",
        how_to_move(job, restart)
    ))
}

fn how_to_move(job: &Job, position: Lsn) -> String {
    let origin = origin_name(job.subscription.id);
    format!(
        "disable the subscription, call pg_replication_origin_advance('{origin}', '{position}'), and enable it."
    )
}

/// The position to stream from, given the slot's `confirmed` position. Refuses a slot that has
/// moved past changes which were never applied here.
pub(crate) fn starting_point(job: &Job, slot: &str, confirmed: Option<Lsn>) -> Result<Lsn> {
    match (logged_position(job), confirmed) {
        (Some(logged), Some(confirmed)) if confirmed > logged => {
            let message = format!(
                "replication slot \"{slot}\" is ahead of this subscription: there is a gap from {logged} to {confirmed}"
            );
            Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .detail("The slot was advanced, read by another or made anew, or this server has lost commits.")
                .hint(format!(
                    "Copy the tables again. To go on without those changes, {}",
                    how_to_move(job, confirmed)
                )))
        }
        (logged, _) => Ok(logged.or(confirmed).unwrap_or_default()),
    }
}

/// The error for a position beyond the publisher's log. PostgreSQL would otherwise silently skip
/// its transactions up to `start`.
pub(crate) fn ahead_of_publisher(start: Lsn, end: Lsn) -> Error {
    let message = format!("this subscription is at {start}, but the publisher's log ends at {end}");
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("It has lost commits that were applied here, or it is another cluster.")
        .hint("Copy the tables again, or set the position with pg_replication_origin_advance.")
}

/// Records that the positions from `start` on are in the log of `publisher`.
pub(crate) fn adopt(job: &Job, publisher: &SystemIdentity, start: Lsn) -> Result<()> {
    let id = job.subscription.origin;
    let log = publisher.to_stored();
    let before = recorded_log(job, job.engine().current_catalog());
    if before.as_ref() == Some(&log) {
        return Ok(());
    }
    let other = before.as_ref().map(SystemIdentity::from_stored).transpose()?;
    let other = other.filter(|other| other != publisher);
    job.update_catalog(|transaction| {
        transaction.lock_id(id, LockMode::AccessExclusive)?;
        // A copy may have been committed since the publisher was chosen.
        require_continuation(job, publisher)?;
        if let Some(other) = &other {
            forget_lost_positions(job, transaction, (other, publisher), start)?;
        }
        change_origin(transaction, id, |origin| {
            origin.log = Some(log);
            origin.marks_rows_after.get_or_insert(job.engine().positions().visible());
        })
    })?;
    if other.is_some() {
        let name = job.subscription.name.escape_debug();
        let timeline = publisher.timeline();
        tracing::info!("subscription \"{name}\" now follows timeline {timeline}, from {start}");
        job.shared().switch_timeline();
    }
    Ok(())
}

/// Resets the table positions that are not in the new log, as can happen after
/// `pg_replication_origin_advance`. Such a table would miss every transaction until the new log
/// reached its old position.
fn forget_lost_positions(
    job: &Job,
    transaction: &Transaction,
    (old, new): (&SystemIdentity, &SystemIdentity),
    start: Lsn,
) -> Result<()> {
    let entries = transaction.catalog(|all| subscribed_tables_of(all, job.subscription.id));
    for entry in entries {
        if entry.position.is_some_and(|position| old.divergence(position, new).is_some()) {
            change_subscribed_table(transaction, entry.id, |now| now.position = Some(start))?;
        }
    }
    Ok(())
}

/// Fails unless a sync worker's publisher has the same log as the apply worker's, because the two
/// workers compare their positions.
pub(crate) fn require_same_log(job: &Job, publisher: &SystemIdentity) -> Result<()> {
    if recorded_log(job, job.engine().current_catalog()) == Some(publisher.to_stored()) {
        return Ok(());
    }
    let message = "the publisher is not on the timeline that the apply worker follows";
    Err(Error::new(SqlState::CONNECTION_FAILURE, message))
}
