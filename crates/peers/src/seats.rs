//! Whether a set of promises takes the quorum away from a primary.
//!
//! A seat is a standby that could confirm commits. With `k` of `n` seats needed for a commit, the
//! promises of `n - k + 1` leave the primary too few, and one of those has each confirmed commit.
//! A majority is needed as well, so that two candidates cannot both succeed.

use crate::{ListedStandby, PeerState, Roster};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PromiseCount {
    pub needed: usize,
    pub promised: usize,
    /// The standbys whose promises are lacking, as an error names them.
    pub missing: Vec<String>,
    /// Whether one of those is a name that no listed standby has. It may be a consumer's.
    pub lacks_unlisted: bool,
}

impl PromiseCount {
    pub fn is_enough(&self) -> bool {
        self.promised >= self.needed
    }
}

impl Roster {
    /// Counts the seats of `promisers`. It is `None` if commits wait for no standby.
    pub fn count_promises(&self, promisers: &[&PeerState]) -> Option<PromiseCount> {
        let quorum = self.quorum()?;
        let mut count = PromiseCount::default();
        let mut seats = 0;
        // Standbys that share a name count only if all of them have promised.
        let mut count_together = |count: &mut PromiseCount, group: &[&ListedStandby]| {
            let absent = group.iter().filter(|it| promisers.iter().all(|peer| peer.id != it.id));
            let absent: Vec<_> =
                absent.map(|it| format!("{} at {}", it.name, it.address)).collect();
            seats += group.len();
            count.promised += if absent.is_empty() { group.len() } else { 0 };
            count.missing.extend(absent);
        };
        let mut unlisted = Vec::new();
        for name in quorum.distinct_names() {
            let has_name = |standby: &&ListedStandby| standby.name.eq_ignore_ascii_case(name);
            let bearers: Vec<_> = self.direct_standbys().filter(has_name).collect();
            if bearers.is_empty() && !self.primary.name.eq_ignore_ascii_case(name) {
                unlisted.push(name);
            }
            count_together(&mut count, &bearers);
        }
        if quorum.has_wildcard() {
            for standby in self.direct_standbys().filter(|it| !quorum.lists(&it.name)) {
                count_together(&mut count, &[standby]);
            }
        }
        // A standby of such a name may have connected after this roster was written.
        for name in unlisted {
            seats += 1;
            if promisers.iter().any(|peer| peer.name.eq_ignore_ascii_case(name)) {
                count.promised += 1;
            } else {
                count.missing.push(format!("{name}, which is not known to have connected"));
                count.lacks_unlisted = true;
            }
        }
        if seats == 0 {
            count.missing.push("any standby that has connected since".to_owned());
        }
        count.needed = (seats + 1).saturating_sub(quorum.count).max(seats / 2 + 1);
        Some(count)
    }
}
