//! The lines of a configuration file that only PostgreSQL has a use for.
//!
//! A file may come from another release, build or machine, so more is passed over here than a
//! session may set. One that could change a result, or that asks for a protection, is an error.

use crate::definition::nearest;
use crate::tuning::Tuning;

/// The beginnings of the names of tuning that other releases and builds have.
const FAMILIES: &str = "
    autovacuum_ bgwriter_ cpu_ debug_ enable_ geqo_ gin_ io_ jit_ krb_ log_lock_ log_min_duration_
    log_parameter_ log_rotation_ log_statement_ max_parallel_ max_pred_locks_ min_parallel_
    multixact_ parallel_ ssl_ecdh_curve ssl_passphrase_ stats_temp_directory syslog_ tcp_ trace_
    track_ vacuum_ wal_writer_";

/// PostgreSQL can log to several of these at once.
const LOG_PLACES: [&str; 5] = ["stderr", "csvlog", "jsonlog", "syslog", "eventlog"];

/// Whether a line of a file has no effect here, and need not have one.
pub(crate) fn means_nothing(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    if name == "unix_socket_directories" {
        return !value.is_empty();
    }
    if name == "log_destination" {
        let is_place = |word: &str| LOG_PLACES.contains(&&*word.trim().to_ascii_lowercase());
        let is_ours = crate::text::log_destination(&name, value).is_ok();
        return !is_ours && (value.is_empty() || value.split(',').all(is_place));
    }
    if let Some(tuning) = Tuning::find(&name) {
        return tuning.is_harmless_in_file(value);
    }
    // One of ours counts, and a slip in its name must still be caught.
    nearest(&name).is_none()
        && !name.contains('.')
        && FAMILIES.split_whitespace().any(|family| name.starts_with(family))
}

/// Whether a line means nothing, and does not even have a value for `SHOW` to give.
pub(crate) fn is_skipped(name: &str, value: &str) -> bool {
    means_nothing(name, value)
        && Tuning::find(name).is_none_or(|tuning| tuning.read(value).is_err())
}
