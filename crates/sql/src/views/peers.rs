//! `wakeline_peers` and `wakeline_members`: the roster of the primary and its standbys, and the
//! members of their group, as far as this node has replayed.

use wakeline_catalog::predefined::READ_ALL_STATS;
use wakeline_peers::{Address, Admission, ListedStandby, Member};

use super::{Entry, row};

/// Any role may read this, as any client that streams is told the members' addresses.
pub const MEMBERS: Entry =
    ("wakeline_members", "name text, address text, role text, voter bool", |context| {
        let roster = context.engine.roster();
        let mut primary = roster.applied().map(|logged| logged.roster.primary.id);
        // A former primary's log names it until the next primary's first roster arrives.
        primary.take_if(|id| context.engine.in_recovery() && roster.node_id() == Some(*id));
        let describe = |member: &Member| {
            let role = if Some(member.id) == primary { "primary" } else { "standby" };
            row![member.name.clone(), member.address.to_string(), role, member.is_voter]
        };
        Ok(roster.members().iter().map(describe).collect())
    });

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
