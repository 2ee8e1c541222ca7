//! Reading the configuration files again.

use std::sync::Arc;

use wakeline_auth::Gate;
use wakeline_engine::Engine;
use wakeline_settings::Config;

/// Puts changed settings into force in a running node.
#[derive(Clone)]
pub(crate) struct Reloader {
    pub engine: Arc<Engine>,
    pub gate: Arc<Gate>,
}

impl Reloader {
    pub fn reload(&self) {
        tracing::info!("reloading the configuration");
        reload_settings(self.engine.config());
        for problem in self.gate.reload(&self.engine.config().current()) {
            tracing::warn!("{problem}");
        }
        self.engine.sync_rep().apply_settings();
        self.engine.history().review();
    }
}

/// Reads the settings again. A setting that is at fault is logged, and keeps its value.
pub(crate) fn reload_settings(config: &Config) {
    for problem in config.reload() {
        tracing::warn!("{problem}");
    }
}
