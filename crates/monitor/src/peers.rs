//! The concerns of a primary about the standbys in its roster.

use wakeline_peers::{Admission, ListedStandby};
use wakeline_value::quote_literal;

use crate::report::{Concern, Held, Level};
use crate::survey::Survey;

/// Reports each absent standby that a promotion would have to ask, or that blocks the admission of
/// a new standby.
pub(crate) fn absent_standbys(survey: &Survey) -> Vec<Concern> {
    let Some(logged) = survey.engine.roster().applied() else { return Vec::new() };
    let Some(quorum) = logged.roster.quorum() else { return Vec::new() };
    if !logged.roster.members.is_empty() {
        // An election needs no promise from the synchronous standbys as such.
        return Vec::new();
    }
    let connected = survey.engine.roster().connected_standbys();
    let is_pending = |standby: &&ListedStandby| {
        standby.admission == Admission::Pending && connected.contains(&standby.id)
    };
    let pending = logged.roster.standbys.iter().find(is_pending);
    let is_missed = |standby: &&ListedStandby| {
        !connected.contains(&standby.id) && quorum.priority(&standby.name, true).is_some()
    };
    let describe = |standby: &ListedStandby| {
        let mut problem = format!(
            "The synchronous standby \"{}\" at {} is away, and a promotion may need its promise.",
            standby.name, standby.address
        );
        if let Some(pending) = pending {
            problem += &format!(" The new standby at {} confirms no commit yet.", pending.address);
        }
        let retirement = match &standby.slot {
            Some(slot) => format!("pg_drop_replication_slot({})", quote_literal(slot)),
            None => format!("wakeline_drop_peer('{}')", standby.id),
        };
        Concern {
            level: if pending.is_some() { Level::Warning } else { Level::Note },
            holds: pending.map(|_| Held::Release).into_iter().collect(),
            slot: None,
            problem,
            advice: format!("Bring it back. If it is gone for good, run SELECT {retirement}."),
        }
    };
    logged.roster.direct_standbys().filter(is_missed).map(describe).collect()
}
