//! The parts that the engine's owners are built from.

use std::sync::Arc;

use wakeline_catalog::Catalog;
use wakeline_conflict::Readers;
use wakeline_feedback::Senders;
use wakeline_settings::Config;
use wakeline_slots::Slots;
use wakeline_store::Store;
use wakeline_wal::Wal;

use crate::backends::Backends;
use crate::early_standbys::EarlyStandbys;
use crate::log::Log;
use crate::positions::LogPositions;
use crate::role::RoleState;

/// An owner's constructor takes from here only the parts that it uses, so the owner's fields say
/// all that it can touch.
pub(crate) struct Parts {
    pub config: Arc<Config>,
    pub wal: Arc<Wal>,
    pub store: Arc<Store>,
    pub catalog: Arc<Catalog>,
    pub slots: Arc<Slots>,
    pub readers: Arc<Readers>,
    pub senders: Arc<Senders>,
    pub early_standbys: Arc<EarlyStandbys>,
    pub backends: Arc<Backends>,
    pub role: Arc<RoleState>,
    pub positions: Arc<LogPositions>,
    pub log: Arc<Log>,
}
