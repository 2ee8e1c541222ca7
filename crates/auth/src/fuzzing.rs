//! The entry points for `fuzz/`.

use crate::{Attempt, Target};

/// Parses `text` as a `pg_hba.conf`, and tests its rules against an IPv4 and an IPv6 connection.
pub fn rules(text: &str) {
    for rule in crate::rules::parse(text).into_iter().filter_map(|(_, rule)| rule.ok()) {
        let _ = (rule.method(), rule.address_and_mask());
        for address in [[10, 0, 0, 1].into(), [0, 0, 0, 0, 0, 0, 0, 1u16].into()] {
            let target = Target::Database("shop");
            rule.applies_to(&Attempt {
                address,
                encrypted: true,
                user: "ann",
                groups: &[],
                target,
            });
        }
    }
}
