//! Logs the progress of a relay's initial copy.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wakeline_catalog::{CopyState, Subscription};
use wakeline_sql::subscriptions::{CopyProgress, Subscriptions};
use wakeline_types::{Latch, Timestamp};

use super::shape::mirror;
use crate::Subscriber;

const EVERY: Duration = Duration::from_secs(2);

/// Logs until every table is copied, or the subscription has stopped.
pub(super) fn report(subscriber: &Subscriber, subscription: &Subscription, database: &str) {
    let engine = &subscriber.engine;
    let latch = Arc::<Latch>::default();
    let shared = subscriber.shared_state(subscription.id);
    let notifiers = [&shared.changed, &engine.comparisons().changed];
    let _subscriptions = notifiers.map(|each| each.subscribe(&latch));
    // The first comparison may find tables that are new.
    let ticket = engine.comparisons().ask();
    let mut due = Instant::now() + EVERY;
    loop {
        let catalog = engine.current_catalog();
        let now = catalog.object(subscription.id).and_then(|object| object.into_subscription());
        if !now.is_some_and(|now| now.enabled) || engine.in_recovery() {
            return tracing::warn!("the relay's subscription is not running");
        }
        let mut tables = catalog.mirrors(subscription.id);
        tables.retain(|table| table.is_streamed());
        let all = tables.len();
        tables.retain(|table| mirror(table).state != CopyState::Current);
        if tables.is_empty() && engine.comparisons().last_answered() >= ticket {
            let port = engine.config().current().port;
            return tracing::info!(
                "the relay has copied {all} of {all} tables, and follows its source. \
                 Consumers connect to port {port}, database \"{database}\""
            );
        }
        let is_due = Instant::now() >= due;
        due = if is_due { Instant::now() + EVERY } else { due };
        if is_due && !tables.is_empty() {
            let copies = subscriber.copies(subscription.id);
            let running = tables.iter().filter_map(|table| {
                let progress = describe(copies.get(&table.id)?);
                Some(format!("; {}.{}: {progress}", table.schema, table.name))
            });
            let done = all - tables.len();
            let running = running.collect::<String>();
            tracing::info!("the relay has copied {done} of {all} tables{running}");
        }
        latch.wait(Some(due));
    }
}

fn describe(copy: &CopyProgress) -> String {
    let CopyProgress { rows, bytes, expected_rows, started, .. } = *copy;
    let seconds = Timestamp::now().since(started).as_secs_f64().max(0.001);
    let share = expected_rows.filter(|all| *all > rows).map(|all| format!(" of about {all}"));
    let share = share.unwrap_or_default();
    let megabytes = bytes as f64 / 1e6;
    format!("{rows}{share} rows, {megabytes:.0} MB at {:.1} MB/s", megabytes / seconds)
}
