//! Subscriptions, their tables and their workers, and replication origins.

use std::sync::Arc;

use wakeline_catalog::{CopyState, Streaming, Subscription, SyncState, TwoPhaseState};
use wakeline_types::Result;
use wakeline_value::Value::Null;

use super::{Entry, array, oid, pid, row};
use crate::context::Context;
use crate::execute::Row;
use crate::subscriptions::Conflict;

/// Collects the `rows` of each subscription. As in PostgreSQL, that covers every database.
fn for_each(context: &Context, rows: impl Fn(&Subscription) -> Vec<Row>) -> Result<Vec<Row>> {
    Ok(context
        .transaction()?
        .catalog(|catalog| catalog.subscriptions())
        .iter()
        .map(Arc::as_ref)
        .flat_map(rows)
        .collect())
}

#[rustfmt::skip]
pub const SUBSCRIPTIONS: Entry = (
    "pg_subscription",
    "oid oid, subdbid oid, subskiplsn pg_lsn, subname name, subowner oid, subenabled bool,
     subbinary bool, substream char, subtwophasestate char, subdisableonerr bool,
     subpasswordrequired bool, subrunasowner bool, subfailover bool, subconninfo text,
     subslotname name, subsynccommit text, subpublications _text, suborigin text,
     subcreatetables bool, subddl bool, subsequences bool",
    |context| for_each(context, |each| {
        let options = &each.options;
        let streaming = match options.streaming {
            Streaming::Off => "f",
            Streaming::On => "t",
            Streaming::Parallel => "p",
        };
        let two_phase = match options.two_phase {
            TwoPhaseState::Disabled => "d",
            TwoPhaseState::Pending => "p",
            TwoPhaseState::Enabled => "e",
        };
        let level = options.synchronous_commit.as_deref().unwrap_or("off");
        let publications = array(each.publications.iter().map(String::as_str));
        vec![row![
            oid(each.id), oid(each.database), each.skip.unwrap_or_default(), each.name.as_str(),
            oid(each.owner), each.enabled,
            options.binary, streaming, two_phase, options.disable_on_error,
            !options.password_optional, options.run_as_owner, options.failover == Some(true),
            context.authority().superuser.then_some(each.conninfo.as_str()),
            options.slot_name.as_deref(), level, publications,
            if options.local_only { "none" } else { "any" },
            options.create_tables, options.ddl, options.sequences,
        ]]
    }),
);

pub const TABLES: Entry = (
    "pg_subscription_rel",
    "srsubid oid, srrelid oid, srsubstate char, srsublsn pg_lsn",
    |context| {
        let transaction = context.transaction()?;
        let all = transaction
            .catalog(|catalog| catalog.subscribed_tables())
            .into_iter()
            .map(|(entry, _)| entry);
        let here = all.filter(|entry| entry.database == transaction.database());
        let mut rows: Vec<_> = here
            .map(|it| row![oid(it.subscription), oid(it.table), it.state.letter(), it.position])
            .collect();
        let mirrors = transaction.catalog(|catalog| {
            catalog.relay_in(transaction.database()).map(|relay| catalog.mirrors(relay.id))
        });
        for table in mirrors.iter().flatten().filter(|table| table.is_streamed()) {
            let Some(mirror) = &table.mirror else { continue };
            let is_current = mirror.state == CopyState::Current;
            let state = if is_current { SyncState::Ready } else { SyncState::Copying };
            rows.push(row![oid(mirror.subscription), oid(table.id), state.letter(), Null]);
        }
        Ok(rows)
    },
);

#[rustfmt::skip]
pub const WORKERS: Entry = (
    "pg_stat_subscription",
    "subid oid, subname name, worker_type text, pid int4, leader_pid int4, relid oid,
     received_lsn pg_lsn, last_msg_send_time timestamptz, last_msg_receipt_time timestamptz,
     latest_end_lsn pg_lsn, latest_end_time timestamptz",
    |context| for_each(context, |each| {
        let workers = context.host.subscriber().workers(each.id).into_iter();
        let mut rows: Vec<_> = workers.map(|worker| row![
            if worker.table.is_some() { "table synchronization" } else { "apply" },
            pid(worker.pid), Null, worker.table.map(oid),
            worker.received, worker.last_message_sent, worker.last_message_received,
            worker.received, worker.last_message_sent,
        ]).collect();
        rows.extend(rows.is_empty().then(|| vec![Null; 9]));
        rows.into_iter().map(|row| [row![oid(each.id), each.name.as_str()], row].concat()).collect()
    }),
);

#[rustfmt::skip]
pub const STATISTICS: Entry = (
    "pg_stat_subscription_stats",
    "subid oid, subname name, apply_error_count int8, sync_error_count int8,
     confl_insert_exists int8, confl_update_origin_differs int8, confl_update_exists int8,
     confl_update_missing int8, confl_delete_origin_differs int8, confl_delete_missing int8,
     confl_multiple_unique_conflicts int8, stats_reset timestamptz",
    |context| for_each(context, |each| {
        let all = context.host.subscriber().statistics(each.id);
        let count = |conflict| all.conflicts.get(&conflict).map_or(0, |count| *count as i64);
        vec![row![
            oid(each.id), each.name.as_str(), all.apply_errors as i64, all.sync_errors as i64,
            count(Conflict::InsertExists), count(Conflict::UpdateOriginDiffers),
            count(Conflict::UpdateExists), count(Conflict::UpdateMissing),
            count(Conflict::DeleteOriginDiffers), count(Conflict::DeleteMissing),
            count(Conflict::MultipleUniqueConflicts), all.reset,
        ]]
    }),
);

#[rustfmt::skip]
pub const COPIES: Entry = (
    "pg_stat_progress_table_sync",
    "subid oid, subname name, relid oid, rows_copied int8, bytes_copied int8, rows_expected int8,
     changes_caught_up int8, started timestamptz, finished timestamptz",
    |context| for_each(context, |each| {
        let copies = context.host.subscriber().copies(each.id).into_iter();
        copies.map(|(table, copy)| row![
            oid(each.id), each.name.as_str(), oid(table), copy.rows as i64, copy.bytes as i64,
            copy.expected_rows.map(|rows| rows as i64), copy.caught_up as i64,
            copy.started, copy.finished,
        ]).collect()
    }),
);

pub const ORIGINS: Entry = ("pg_replication_origin", "roident oid, roname text", |context| {
    let all = context.transaction()?.catalog(|catalog| catalog.origins());
    Ok(all.iter().map(|origin| row![oid(origin.id), origin.name.as_str()]).collect())
});

pub const ORIGIN_PROGRESS: Entry = (
    "pg_replication_origin_status",
    "local_id oid, external_id text, remote_lsn pg_lsn, local_lsn pg_lsn",
    |context| {
        let all = context.transaction()?.catalog(|catalog| catalog.origins());
        let rows = all.iter().filter_map(|origin| {
            let progress = context.engine.log().origin_progress(origin.id)?;
            Some(row![oid(origin.id), origin.name.as_str(), progress.remote, progress.local])
        });
        Ok(rows.collect())
    },
);
