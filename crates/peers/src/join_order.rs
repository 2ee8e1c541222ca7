//! Keeps a request to join that the network has delayed from undoing a later one.
//!
//! A joiner that is killed and started again asks under a new id, which replaces its first. If the first
//! request arrived last, the list would name a process that is gone, and the living one would never vote.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use wakeline_types::{Error, Result, SqlState, Timestamp};

use crate::Address;

/// No request is delayed for longer. It also bounds how long a clock that was set back keeps a node out.
const MEMORY: Duration = Duration::from_secs(120);

/// For each address, when its latest request was sent by the joiner's clock, and when that arrived.
#[derive(Default)]
pub struct JoinOrder(BTreeMap<Address, (Timestamp, Instant)>);

impl JoinOrder {
    /// Fails if a request that was sent later has already come from `address`.
    pub fn admit(&mut self, address: &Address, sent: Timestamp, now: Instant) -> Result<()> {
        self.0.retain(|_, (_, arrived)| now < *arrived + MEMORY);
        if self.0.get(address).is_some_and(|(latest, _)| sent < *latest) {
            let message = format!("cannot join: a later request has already come from {address}");
            return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
                .hint("If this machine's clock has been set back, try again in two minutes."));
        }
        self.0.insert(address.clone(), (sent, now));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_was_overtaken_is_refused_but_not_for_ever() {
        let at = |port| Address { host: "b".into(), port };
        let (mut order, now) = (JoinOrder::default(), Instant::now());
        assert!(order.admit(&at(1), Timestamp(20), now).is_ok());
        assert!(order.admit(&at(1), Timestamp(20), now).is_ok());
        assert!(order.admit(&at(1), Timestamp(10), now).is_err());
        assert!(order.admit(&at(2), Timestamp(10), now).is_ok());
        assert!(order.admit(&at(1), Timestamp(10), now + MEMORY).is_ok());
    }
}
