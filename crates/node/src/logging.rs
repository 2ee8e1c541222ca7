//! The server's log, on standard error.

use std::sync::{Arc, OnceLock};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, fmt, registry};
use wakeline_settings::{Config, MessageLevel};

/// Follows `log_min_messages`. As in PostgreSQL, what the server says of its own life (`LOG`,
/// which is `INFO` here) ranks above errors.
pub(crate) fn start(config: Arc<OnceLock<Arc<Config>>>) {
    let enabled = move |metadata: &Metadata<'_>| {
        let least = || {
            config.get().map_or(MessageLevel::Warning, |config| config.current().log_min_messages)
        };
        metadata.target().starts_with("wakeline")
            && match *metadata.level() {
                Level::ERROR => true,
                Level::INFO => least() < MessageLevel::Fatal,
                Level::WARN => least() <= MessageLevel::Warning && least() != MessageLevel::Log,
                _ => least() < MessageLevel::Log,
            }
    };
    // A closed standard error must not take the server down with it.
    let layer =
        fmt::layer().with_target(false).with_writer(std::io::stderr).log_internal_errors(false);
    let filtered = layer.with_filter(dynamic_filter_fn(move |metadata, _| enabled(metadata)));
    // A program that embeds the node may have a subscriber of its own.
    drop(tracing::subscriber::set_global_default(registry().with(filtered)));
}
