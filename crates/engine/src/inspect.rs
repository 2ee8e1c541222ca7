//! What a tool needs in order to show the log of a data directory, however damaged the rest is.

use std::path::Path;

use wakeline_catalog::Object;
use wakeline_store::{Space, Store};
use wakeline_types::{Inspection, Result};
use wakeline_wal::LogCheck;

use crate::control::Control;

/// Changes nothing. There is no log if `inspection` has been told why not.
pub fn open_log(directory: &Path, inspection: &mut dyn Inspection) -> Result<Option<LogCheck>> {
    let control = Control::read(directory)?;
    LogCheck::open(directory, control.system, control.segment_size()?, inspection)
}

/// Every version of a catalog object that the store still has, the older first. It opens the store,
/// which makes its lock file.
pub fn stored_definitions(directory: &Path) -> Result<Vec<Object>> {
    let (store, mut objects) = (Store::open(directory)?, Vec::new());
    for database in store.folded_databases()? {
        for (_, version) in store.folded_versions(Space::catalog(database))?.iter().rev() {
            objects.extend(version.is_row().then(|| Object::decode(&version.value)).transpose()?);
        }
    }
    Ok(objects)
}
