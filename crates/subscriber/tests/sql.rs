//! Runs the scripts in `scripts/` with the SQL crate's script runner, and a real subscriber.

#[allow(dead_code)]
#[path = "../../sql/tests/sql/harness.rs"]
mod harness;
#[path = "../../sql/tests/sql/oracle.rs"]
mod oracle;
#[path = "../../sql/tests/sql/scripts.rs"]
mod scripts;

use std::sync::Arc;

use wakeline_engine::Engine;
use wakeline_subscriber::{Subscriber, Subscriptions};

fn subscriber(engine: &Arc<Engine>) -> Option<Arc<dyn Subscriptions>> {
    Some(Subscriber::new(engine.clone()))
}
