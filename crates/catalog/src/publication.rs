//! Publications: named sets of tables.

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;

use crate::Table;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub id: Oid,
    pub database: Oid,
    pub name: String,
    /// `None` for all tables. A dropped table's id stays, harmlessly, since no id is reused.
    pub tables: Option<Vec<Oid>>,
}

impl Publication {
    pub fn includes(&self, table: &Table) -> bool {
        table.database == self.database
            && self.tables.as_ref().is_none_or(|tables| tables.contains(&table.id))
    }
}
