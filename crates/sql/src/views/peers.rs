//! `wakeline_peers`: the roster of the primary and its standbys, as far as this node has replayed.

use wakeline_catalog::predefined::READ_ALL_STATS;
use wakeline_peers::{Address, Admission, ListedStandby};

use super::{Entry, row};

pub const PEERS: Entry = (
    "wakeline_peers",
    "id text, name text, address text, role text, slot_name name, admission text",
    |context| {
        context.require_role(READ_ALL_STATS, format_args!("for view wakeline_peers"))?;
        let Some(logged) = context.engine.roster().applied() else { return Ok(Vec::new()) };
        let primary = logged.roster.primary.clone();
        let address = primary.address.as_ref().map(Address::to_string);
        let none = None::<&str>;
        let mut rows =
            vec![row![primary.id.to_string(), primary.name, address, "primary", none, none]];
        for ListedStandby { id, name, address, slot, admission } in logged.roster.standbys.clone() {
            let admission = match admission {
                Admission::Inherited => "inherited",
                Admission::Pending => "pending",
                Admission::Admitted => "admitted",
            };
            rows.push(row![id.to_string(), name, address.to_string(), "standby", slot, admission]);
        }
        Ok(rows)
    },
);
