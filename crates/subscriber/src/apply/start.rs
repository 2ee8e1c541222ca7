//! How the apply worker finds a publisher that it can follow, and opens its stream.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use wakeline_catalog::{Streaming, TwoPhaseState};
use wakeline_types::{Error, Result, SqlState};

use super::{Apply, Progress};
use crate::catalog::table_named;
use crate::client::Client;
use crate::publisher::{Publisher, Reader, identify};
use crate::target::NEEDS_TEXT;
use crate::worker::{Job, into_owned};
use crate::{relay, resume, sequences};

/// Runs the apply worker. Returns `Ok` only if the worker should be restarted.
pub(crate) fn run(job: &Job) -> Result<()> {
    let outcome = connect_and_follow(job);
    if job.subscription.options.relay && outcome.is_err() {
        job.shared().lock().relay.lag = None;
        job.engine().comparisons().set_source_down(true);
    }
    outcome
}

fn connect_and_follow(job: &Job) -> Result<()> {
    let subscription = &job.subscription;
    let shared = job.shared();
    let _origin = job.env.subscriber.active_origins.acquire(subscription.origin, job.backend())?;
    let slot = slot_name(job)?;
    let continues = |client: &mut Client| {
        let (identity, end) = identify(client)?;
        resume::require_continuation(job, &identity).map(|()| (identity, end))
    };
    let (mut publisher, (identity, end)) =
        Publisher::connect_where(subscription, &subscription.name, job.backend(), continues)?;
    let start = resume::starting_point(job, slot, publisher.confirmed(slot)?)?;
    if start > end && !publisher.client.is_wakeline() && !publisher.is_standby()? {
        return Err(resume::ahead_of_publisher(start, end));
    }
    let mut progress = Progress::new(job, publisher.quirks(), start);
    progress.sync_rep.is_awaited = publisher.has_synchronous_standbys()?;
    let name = subscription.name.escape_debug();
    let server = publisher.client.server().clone();
    let (host, port) = (server.host(), server.port());
    let options = &subscription.options;
    if options.relay {
        tracing::info!("the relay reads its source {host}:{port} from {start}");
        return relay::take_in(job, publisher, slot, &identity, progress);
    }

    let mut apply = Apply::new(job, publisher.quirks())?;
    if options.sequences {
        let transaction = Rc::new(job.begin()?);
        sequences::catch_up(&mut *apply.applier.sql, &transaction, options, &mut publisher)?;
        into_owned(transaction).commit(job.level)?;
    }
    look_for_missing_tables(job, &mut publisher)?;

    let binary = options.binary && !shared.needs_text.load(Ordering::Acquire);
    let streaming = options.streaming != Streaming::Off
        && !shared.needs_whole_transactions.load(Ordering::Acquire);
    let settings = job.engine().config().current();
    let reader = Reader::Apply { binary, streaming };
    let mut stream = publisher.stream(reader, slot, (identity.timeline(), start), &settings)?;
    tracing::info!("subscription \"{name}\" is streaming from {host}:{port} at {start}");

    match apply.follow(progress, &identity, &mut stream) {
        Err(error) if binary && error.routine == Some(NEEDS_TEXT) => {
            tracing::info!(
                "subscription \"{name}\" goes on in text, since a column's type differs"
            );
            shared.needs_text.store(true, Ordering::Release);
            Ok(())
        }
        outcome => outcome,
    }
}

pub(crate) fn slot_name(job: &Job) -> Result<&str> {
    job.subscription.options.slot_name.as_deref().ok_or_else(|| {
        Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "the subscription has no slot")
    })
}

/// Checks at start-up for published tables that are missing here. The changes that revealed a table
/// may have been skipped and acknowledged just before a crash, and no more may ever come.
fn look_for_missing_tables(job: &Job, publisher: &mut Publisher) -> Result<()> {
    let options = &job.subscription.options;
    let database = job.subscription.database;
    if options.create_tables && !options.ddl && options.two_phase != TwoPhaseState::Enabled {
        let tables = publisher.tables()?;
        let catalog = job.engine().current_catalog();
        if tables
            .iter()
            .any(|(schema, name)| table_named(catalog, database, schema, name).is_none())
        {
            job.shared().set_flag(&job.shared().lacks_table);
        }
    }
    Ok(())
}
