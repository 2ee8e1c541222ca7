//! What SQL needs from the node that it runs in.

use std::sync::Arc;

use wakeline_types::{Lsn, Pid, Result, TimelineId, Timestamp};

use crate::subscriptions::Subscriptions;

/// A callback that receives the warnings of a promotion, or the reason why it failed.
pub type PromotionDone = Box<dyn FnOnce(Result<Vec<String>>) + Send>;

pub trait Host: Send + Sync {
    /// Reads the configuration files again, as on `SIGHUP`. Errors in the files go to the log.
    fn reload_configuration(&self);

    /// Starts promoting this standby, and returns without waiting for that.
    fn request_promotion(self: Arc<Self>, done: PromotionDone) -> Result<()>;

    /// Returns `None` unless this is a standby whose WAL receiver is running.
    fn receiver_status(&self) -> Option<ReceiverStatus>;

    fn subscriber(&self) -> Arc<dyn Subscriptions>;
}

/// The row of `pg_stat_wal_receiver`.
#[derive(Clone, Debug)]
pub struct ReceiverStatus {
    pub pid: Pid,
    pub status: &'static str,
    pub receive_start: Option<(Lsn, TimelineId)>,
    pub written: Option<Lsn>,
    pub flushed: Option<Lsn>,
    pub received_timeline: Option<TimelineId>,
    pub last_message_sent: Option<Timestamp>,
    pub last_message_received: Option<Timestamp>,
    /// The end of log that the upstream last reported, and the time of that report.
    pub latest_end: Option<(Lsn, Timestamp)>,
    pub slot_name: Option<String>,
    pub sender_host: String,
    pub sender_port: u16,
    /// The connection string, without its password.
    pub conninfo: String,
}
