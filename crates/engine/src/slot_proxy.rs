//! How a standby reaches the failover slots, which belong to the primary. The receiver's crate
//! implements these traits over gRPC.

use std::sync::Arc;

use wakeline_slots::SlotState;
use wakeline_types::{Backend, Error, Lsn, Result, RetryClass};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SlotAction {
    Create { database: String, plugin: String, two_phase: bool },
    Drop { wait: bool },
    Rewind { position: Lsn },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotCommand {
    pub action: SlotAction,
    /// An earlier try may have worked, so it is a success to find the work already done.
    pub repeat: bool,
    /// How many standbys have passed the command on.
    pub hops: u32,
}

impl From<SlotAction> for SlotCommand {
    fn from(action: SlotAction) -> SlotCommand {
        SlotCommand { action, repeat: false, hops: 0 }
    }
}

/// Its calls go to the upstream server. They block, but end when `backend` is interrupted.
pub trait SlotProxy: Send + Sync {
    /// Has the primary carry out `command`. Returns a position by which the log has the change.
    fn command(&self, backend: &Backend, slot: &str, command: SlotCommand) -> Result<Lsn>;

    /// Acquires the slot on the primary. Returns the lease, and the slot's state there.
    fn lease(
        &self,
        backend: &Arc<Backend>,
        slot: &SlotState,
    ) -> Result<(Box<dyn Lease>, SlotState)>;
}

/// The sole right in the cluster to read a failover slot, until it is dropped. A lease is taken
/// again after a lost connection. If another reader has the slot by then, its backend is terminated.
pub trait Lease: Send {
    /// Sends the slot's positions to the primary, without waiting.
    fn report(&self, state: &SlotState);

    /// How far the log may be read under this lease. While a lost lease is being taken again, newer
    /// log may be another reader's. The backend is woken when this position moves.
    fn covers_up_to(&self) -> Lsn;
}

/// Whether the upstream could not be asked, or could not ask its own upstream.
pub fn is_unreachable(error: &Error) -> bool {
    use RetryClass::{OutcomeUnknown, ProtocolViolation, Rejected, Unavailable};
    matches!(error.code.retry_class(), Unavailable | Rejected | OutcomeUnknown | ProtocolViolation)
}
