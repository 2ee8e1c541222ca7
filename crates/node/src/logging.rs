//! The server's log, on standard error, as text or as lines of JSON.

use std::sync::{Arc, OnceLock};

use tracing::Level;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{Layer, fmt, registry};
use wakeline_settings::{Config, MessageLevel};

/// Follows `log_min_messages` and `log_destination`, which a reload can change.
pub(crate) fn start(config: Arc<OnceLock<Arc<Config>>>) {
    let when_json_is = |json: bool| {
        let config = config.clone();
        dynamic_filter_fn(move |metadata, _| {
            let settings = || config.get().map(|config| config.current());
            let least = || settings().map_or(MessageLevel::Warning, |it| it.log_min_messages);
            metadata.target().starts_with("wakeline")
                && is_logged(*metadata.level(), least())
                && settings().is_some_and(|it| it.logs_json()) == json
        })
    };
    // A closed standard error must not take the server down with it.
    let layer =
        || fmt::layer().with_target(false).with_writer(std::io::stderr).log_internal_errors(false);
    let text = layer().with_filter(when_json_is(false));
    let json = layer().json().flatten_event(true).with_filter(when_json_is(true));
    // A program that embeds the node may have a subscriber of its own.
    drop(tracing::subscriber::set_global_default(registry().with(text.and_then(json))));
}

/// As in PostgreSQL, what the server says of its own life (`LOG`, which is `INFO` here) ranks above
/// errors.
fn is_logged(level: Level, least: MessageLevel) -> bool {
    match level {
        Level::ERROR => true,
        Level::INFO => least < MessageLevel::Fatal,
        Level::WARN => least <= MessageLevel::Warning && least != MessageLevel::Log,
        _ => least < MessageLevel::Log,
    }
}
