//! Overrides the server, role and database settings that would change what a publisher returns.
//!
//! The output formats are set in the startup message. The other settings follow as statements,
//! because a server refuses a startup message that names a setting it does not have.

use wakeline_types::Result;

use super::Client;

/// These fix the text forms of values, and lift the limits that would cut a copy short.
pub(super) const STARTUP_SETTINGS: [(&str, &str); 10] = [
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("standard_conforming_strings", "on"),
    ("search_path", "pg_catalog"),
    ("statement_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
];

const FIRST_WITH_TRANSACTION_TIMEOUT: u32 = 17;

/// The timeouts would cut a copy short, or end a connection that is waiting. The isolation level is
/// reset because a standby refuses serializable queries.
const FOR_ANY_SERVER: &str = "SET lock_timeout = 0; SET idle_session_timeout = 0; \
    SET default_transaction_isolation = 'read committed'";

/// With `row_security` off, a copy that a policy would filter fails, since the stream is never
/// filtered. `exit_on_error` would end the connection at errors that are expected. The others
/// change how a row filter is read, or which rows it finds.
const FOR_POSTGRESQL: &str = "SET row_security = off; SET exit_on_error = off; \
    SET quote_all_identifiers = off; SET array_nulls = on; SET transform_null_equals = off; \
    SET xmloption = content; SET gin_fuzzy_search_limit = 0";

impl Client {
    pub(crate) fn prepare_session(&mut self) -> Result<()> {
        let mut statements = Vec::new();
        // This comes first, because the timeout applies to these statements too.
        if self.major_version() >= FIRST_WITH_TRANSACTION_TIMEOUT {
            statements.push("SET transaction_timeout = 0");
        }
        statements.push(FOR_ANY_SERVER);
        if !self.is_wakeline() {
            statements.push(FOR_POSTGRESQL);
        }
        self.query(&statements.join("; ")).map(drop)
    }
}
