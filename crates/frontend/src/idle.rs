//! How long a client may be silent once it has been told that the server is ready.

use std::time::Instant;

use wakeline_settings::Settings;
use wakeline_types::{Error, SqlState};

/// The limit of `idle_session_timeout` or of `idle_in_transaction_session_timeout`.
#[derive(Clone, Copy)]
pub(crate) struct IdleLimit {
    pub deadline: Instant,
    in_transaction: bool,
}

impl IdleLimit {
    /// The limit that begins now, if the settings ask for one.
    pub fn begin(settings: &Settings, in_transaction: bool) -> Option<IdleLimit> {
        let timeout = match in_transaction {
            true => settings.idle_in_transaction_session_timeout?,
            false => settings.idle_session_timeout?,
        };
        Some(IdleLimit { deadline: Instant::now() + timeout, in_transaction })
    }

    /// The reason with which the connection ends.
    pub fn exceeded(self) -> Error {
        let error = match self.in_transaction {
            true => Error::new(
                SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
                "terminating connection due to idle-in-transaction timeout",
            )
            .hint("The transaction was idle for longer than idle_in_transaction_session_timeout."),
            false => Error::new(
                SqlState::IDLE_SESSION_TIMEOUT,
                "terminating connection due to idle-session timeout",
            )
            .hint("The session was idle for longer than idle_session_timeout."),
        };
        error.fatal()
    }
}
