//! What a tool needs in order to show the log of a data directory, however damaged the rest is.

use std::path::Path;

use wakeline_catalog::Object;
use wakeline_types::{Inspection, Result};
use wakeline_wal::LogCheck;

use crate::control::Control;

/// Changes nothing. There is no log if `inspection` has been told why not.
pub fn open_log(directory: &Path, inspection: &mut dyn Inspection) -> Result<Option<LogCheck>> {
    let control = Control::read(directory)?;
    LogCheck::open(directory, control.system, control.segment_size()?, inspection)
}

/// Every version of a catalog object that the store still has, the older first. Changes nothing.
pub fn stored_definitions(directory: &Path) -> Result<Vec<Object>> {
    let versions = wakeline_store::stored_catalog(directory)?;
    let rows = versions.iter().rev().filter(|(_, version)| version.is_row());
    rows.map(|(_, version)| Object::decode(&version.value)).collect()
}
