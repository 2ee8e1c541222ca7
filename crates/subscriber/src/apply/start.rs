//! How the apply worker finds a publisher that it can follow, and opens its stream.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use wakeline_catalog::{Streaming, TwoPhaseState};
use wakeline_types::{Error, Result, SqlState};

use super::Apply;
use crate::client::Client;
use crate::members::table_named;
use crate::publisher::{Publisher, Reader, identify};
use crate::target::NEEDS_TEXT;
use crate::worker::{Job, sole};
use crate::{resume, sequences};

/// Returns without an error only if it should be started afresh.
pub(crate) fn run(job: &Job) -> Result<()> {
    let (subscription, board) = (&job.subscription, job.board());
    let _origin = job.team.subscriber.use_origin(subscription.origin, job.backend())?;
    let slot = slot_name(job)?;
    let continues = |client: &mut Client| {
        let (lineage, end) = identify(client)?;
        resume::require_continuation(job, &lineage).map(|()| (lineage, end))
    };
    let (mut publisher, (lineage, end)) =
        Publisher::connect_where(subscription, &subscription.name, job.backend(), continues)?;
    let start = resume::starting_point(job, slot, publisher.confirmed(slot)?)?;
    if start > end && !publisher.client.is_wakeline() && !publisher.is_standby()? {
        return Err(resume::ahead_of_publisher(start, end));
    }
    let mut apply = Apply::new(job, publisher.manners(), start)?;
    apply.synchrony.is_awaited = publisher.has_synchronous_standbys()?;

    let options = &subscription.options;
    if options.sequences {
        let transaction = Rc::new(job.begin()?);
        sequences::catch_up(&mut *apply.applier.sql, &transaction, options, &mut publisher)?;
        sole(transaction).commit(job.level)?;
    }
    look_for_missing_tables(job, &mut publisher)?;

    let binary = options.binary && !board.needs_text.load(Ordering::Acquire);
    let streaming = options.streaming != Streaming::Off
        && !board.needs_whole_transactions.load(Ordering::Acquire);
    let (server, settings) = (publisher.client.server().clone(), job.engine().config().current());
    let reader = Reader::Apply { binary, streaming };
    let mut stream = publisher.stream(reader, slot, (lineage.timeline(), start), &settings)?;
    let (name, host, port) = (subscription.name.escape_debug(), server.host(), server.port());
    tracing::info!("subscription \"{name}\" is streaming from {host}:{port} at {start}");

    match apply.follow(&lineage, &mut stream) {
        Err(error) if binary && error.routine == Some(NEEDS_TEXT) => {
            tracing::info!(
                "subscription \"{name}\" goes on in text, since a column's type differs"
            );
            board.needs_text.store(true, Ordering::Release);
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

/// The changes that showed a table may have been passed over and acknowledged just before a crash,
/// and no more need ever come.
fn look_for_missing_tables(job: &Job, publisher: &mut Publisher) -> Result<()> {
    let (options, database) = (&job.subscription.options, job.subscription.database);
    if options.create_tables && !options.ddl && options.two_phase != TwoPhaseState::Enabled {
        let (tables, catalog) = (publisher.tables()?, job.engine().current_catalog());
        if tables
            .iter()
            .any(|(schema, name)| table_named(catalog, database, schema, name).is_none())
        {
            job.board().raise(&job.board().lacks_table);
        }
    }
    Ok(())
}
