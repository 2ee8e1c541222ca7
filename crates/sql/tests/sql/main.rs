//! The SQL layer against a real engine in a temporary directory.

mod collations;
mod concurrency;
mod fallback;
mod harness;
mod keys;
mod limits;
mod narrowing;
mod oracle;
mod planner;
mod roles;
mod scripts;
mod spills;
mod templates;

use std::sync::Arc;

use wakeline_engine::Engine;
use wakeline_sql::subscriptions::Subscriptions;

/// The harness gets no subscriber here, because that crate depends on this one.
fn subscriber(_: &Arc<Engine>) -> Option<Arc<dyn Subscriptions>> {
    None
}
