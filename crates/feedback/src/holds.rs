//! `xmin` and `catalog_xmin`, which hold back clean-up.

use serde::{Deserialize, Serialize};
use wakeline_store::Class;
use wakeline_types::CommitNo;

/// The oldest snapshots that someone needs: `xmin` for all data, and `catalog_xmin` for the catalog
/// only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holds {
    pub xmin: Option<CommitNo>,
    pub catalog_xmin: Option<CommitNo>,
}

fn older(a: Option<CommitNo>, b: Option<CommitNo>) -> Option<CommitNo> {
    a.into_iter().chain(b).min()
}

impl Holds {
    pub fn snapshot(xmin: Option<CommitNo>) -> Holds {
        Holds { xmin, catalog_xmin: None }
    }

    pub fn catalog(catalog_xmin: CommitNo) -> Holds {
        Holds { xmin: None, catalog_xmin: Some(catalog_xmin) }
    }

    /// Combines two holds by taking the older of each field. The fields stay separate, so a slot's
    /// `catalog_xmin` never holds user rows.
    pub fn and(self, other: Holds) -> Holds {
        Holds {
            xmin: older(self.xmin, other.xmin),
            catalog_xmin: older(self.catalog_xmin, other.catalog_xmin),
        }
    }

    /// How far clean-up of `class` may go, up to `limit`.
    pub fn allow(self, class: Class, limit: CommitNo) -> CommitNo {
        let held = match class {
            Class::Rows => self.xmin,
            Class::Catalog => older(self.xmin, self.catalog_xmin),
        };
        held.map_or(limit, |held| held.min(limit))
    }
}
