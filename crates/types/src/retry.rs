//! Sorts errors by what the caller can do next.

use crate::SqlState;

/// What it would take for a failed request to succeed. Each caller names the classes that it
/// retries, because that depends on what it asked for and on who is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryClass {
    /// The server is absent, starting or stopping. Try another server, or this one later.
    Unavailable,
    /// The connection failed in a way that Wakeline itself never reports, as when a pooler rejects
    /// it. Another server may accept it.
    Rejected,
    /// The server has no free connection. Try again after a pause.
    Overloaded,
    /// Another session holds the slot or the object. Try again when it has let go.
    InUse,
    /// The request lost a conflict with another transaction or with recovery. Start it again.
    Conflict,
    /// The request was cancelled, or the server crashed or no longer takes writes. Background work
    /// starts again, but a user who cancelled a request does not want it repeated.
    Interrupted,
    /// A commit may or may not have happened. Repeat only work that is safe to do twice.
    OutcomeUnknown,
    /// The other end broke the protocol. Drop the connection, and expect the same from a new one.
    ProtocolViolation,
    /// The same request would fail again. Report the error.
    Permanent,
}

impl SqlState {
    pub fn retry_class(self) -> RetryClass {
        match self {
            SqlState::UNABLE_TO_CONNECT
            | SqlState::CONNECTION_FAILURE
            | SqlState::CANNOT_CONNECT_NOW
            | SqlState::ADMIN_SHUTDOWN => RetryClass::Unavailable,
            SqlState::TOO_MANY_CONNECTIONS => RetryClass::Overloaded,
            SqlState::OBJECT_IN_USE => RetryClass::InUse,
            SqlState::SERIALIZATION_FAILURE => RetryClass::Conflict,
            SqlState::QUERY_CANCELED
            | SqlState::CRASH_SHUTDOWN
            | SqlState::READ_ONLY_SQL_TRANSACTION => RetryClass::Interrupted,
            SqlState::TRANSACTION_RESOLUTION_UNKNOWN => RetryClass::OutcomeUnknown,
            SqlState::PROTOCOL_VIOLATION => RetryClass::ProtocolViolation,
            // Class 08 is "connection exception".
            code if code.as_str().starts_with("08") => RetryClass::Rejected,
            _ => RetryClass::Permanent,
        }
    }

    /// Whether a client failed to reach a working server, so that another host may do better.
    pub fn is_connection_error(self) -> bool {
        matches!(self.retry_class(), RetryClass::Unavailable | RetryClass::Rejected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_error_is_one_that_another_host_may_not_have() {
        let is_connection_error = |code| SqlState::parse(code).unwrap().is_connection_error();
        assert!(["08001", "08004", "08006", "57P01", "57P03"].into_iter().all(is_connection_error));
        assert!(!["08007", "08P01", "53300", "57014"].into_iter().any(is_connection_error));
    }
}
