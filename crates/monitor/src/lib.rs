//! A node's status. One [`Report`] feeds `wakeline status`, the status page and the metrics, so the
//! three always agree.
//!
//! Invariants:
//! - A report is made when it is asked for. Nothing is sampled, so an idle node stays idle.
//! - A report holds no password, connection string, query or row.
//! - Making a report changes nothing, and does not count against the limits on connections or
//!   senders.
//!
//! Lock order: a report takes the locks of other crates one at a time.

mod backlog;
mod concerns;
mod failover;
mod group;
mod history;
mod metrics;
mod page;
mod peers;
mod relay;
pub mod report;
mod survey;
mod transactions;
pub mod words;

pub use group::Heartbeats;
pub use metrics::{METRICS_TYPE, metrics};
pub use page::{CONTENT_SECURITY_POLICY, asset};
pub use report::Report;
pub use survey::{Watched, receipt_lag_bytes, replay_lag_bytes, survey};
