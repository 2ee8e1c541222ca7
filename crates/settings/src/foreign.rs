//! Recognizes the lines of a configuration file that have an effect only in PostgreSQL.
//!
//! A file may come from another release, build or machine, so a file may hold more ignored settings
//! than a session may set. A setting that could change a result, or that asks for a protection, is
//! still an error.

use crate::definition::nearest;
use crate::tuning::Tuning;

/// The name prefixes of tuning settings that other releases and builds of PostgreSQL have.
const FAMILIES: &str = "
    autovacuum_ bgwriter_ cpu_ debug_ enable_ geqo_ gin_ io_ jit_ krb_ log_lock_ log_min_duration_
    log_parameter_ log_rotation_ log_statement_ max_parallel_ max_pred_locks_ min_parallel_
    multixact_ parallel_ ssl_ecdh_curve ssl_passphrase_ stats_temp_directory syslog_ tcp_ trace_
    track_ vacuum_ wal_writer_";

/// PostgreSQL can log to several of these at once.
const LOG_PLACES: [&str; 5] = ["stderr", "csvlog", "jsonlog", "syslog", "eventlog"];

/// Whether a line of a file has no effect in Wakeline and is safe to ignore.
pub(crate) fn has_no_effect(name: &str, value: &str) -> bool {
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
    // Never ignore one of Wakeline's own settings, or a name that looks like a misspelling of one.
    !name.contains('.')
        && FAMILIES.split_whitespace().any(|family| name.starts_with(family))
        && nearest(&name).is_none()
}

/// Whether a line is ignored completely: it has no effect, and its value is not even kept for
/// `SHOW`.
pub(crate) fn is_skipped(name: &str, value: &str) -> bool {
    has_no_effect(name, value)
        && Tuning::find(name).is_none_or(|tuning| tuning.read(value).is_err())
}
