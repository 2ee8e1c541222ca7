//! Changes of role: the lock that orders them, stepping down, and following another node.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use wakeline_peers::{Address, PeerRequest, PeerState, Successor};
use wakeline_proto::SwitchoverResponse;
use wakeline_rpc::{PromotionKind, Roles};
use wakeline_settings::ConnInfo;
use wakeline_sql::Host;
use wakeline_types::sync::MutexGuard;
use wakeline_types::{Error, Result, SqlState};
use wakeline_walreceiver::{Follower, Lineage, Milestone, Receiver, find_upstream};

use crate::directory::{PARTED, WAS_PRIMARY};
use crate::follow::{follow_successor, pointed_at};
use crate::node::Node;
use crate::signals::Request;

/// The role's lock. However the change ends, those who watch the node's role then look again.
pub(crate) struct RoleChange<'a> {
    _lock: MutexGuard<'a, bool>,
    node: &'a Node,
}

impl Drop for RoleChange<'_> {
    fn drop(&mut self) {
        self.node.standing.send_modify(|_| {});
        self.node.greeter.wake();
    }
}

impl Node {
    pub fn lock_role(&self) -> Result<RoleChange<'_>> {
        let shutting_down =
            || Error::new(SqlState::CANNOT_CONNECT_NOW, "the database system is shutting down");
        let lock =
            Some(self.role.lock()).filter(|stopping| !**stopping).ok_or_else(shutting_down)?;
        Ok(RoleChange { _lock: lock, node: self })
    }

    pub fn start_receiver(&self) -> Result<()> {
        let directory = self.directory.clone();
        let requests = self.requests.clone();
        let greeter = self.greeter.clone();
        let report = move |milestone| {
            let noted = match milestone {
                Milestone::Streaming => directory.clear(WAS_PRIMARY),
                Milestone::Parted => {
                    directory.mark(PARTED).map(|()| requests.send(Request::Restart))
                }
                Milestone::OutdatedPrimary(address) => {
                    return greeter.tell_outdated_upstream(address);
                }
            };
            noted.unwrap_or_else(|cause| tracing::warn!("{cause}"));
        };
        let identity = &self.peers.identity;
        let follower = Follower { id: identity.id, promise: identity.promise() };
        let receiver =
            Receiver::start(self.engine.clone(), self.runtime.clone(), follower, report)?;
        *self.receiver.lock() = Some(Arc::new(receiver));
        Ok(())
    }

    pub fn stop_receiver(&self) -> Option<Arc<Receiver>> {
        self.archiving.stop_restoring();
        let receiver = self.receiver.lock().take();
        receiver.inspect(|receiver| {
            receiver.stop();
            self.newest_timeline.fetch_max(receiver.newest_timeline().0, Ordering::AcqRel);
        })
    }

    /// Runs `change` while the log is flushed and stands still. The receiver then starts afresh,
    /// under whatever promise and settings there are by then. The caller holds the role's lock.
    pub fn without_receiver(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.engine.in_recovery() {
            return change();
        }
        self.stop_receiver();
        let wal = self.engine.wal();
        let changed = wal.wait_for_flush(wal.tip().end).and_then(|()| change());
        changed.and(self.start_receiver())
    }

    /// Ends the connections that a former primary cannot go on serving: those of consumers, who
    /// have no lease on their slots, and of the standbys that lease one here.
    pub fn dismiss_slot_readers(&self, reason: &Error) {
        let slots = self.engine.slots().list().into_iter().filter(|slot| slot.state.is_failover());
        let readers = slots.filter_map(|slot| self.engine.backends().connection(slot.active_pid?));
        readers.for_each(|reader| reader.terminate(reason.clone()));
    }

    /// Makes this primary a standby of its successor. The caller holds the role's lock.
    pub fn step_down(&self, successor: &Successor) -> Result<()> {
        // Writes stop first, and even if the disk cannot record why.
        self.engine.demote(Duration::ZERO)?;
        self.dismiss_slot_readers(&no_longer_primary());
        // Standbys that name several hosts then look for the primary again.
        for sender in self.senders(|sender| sender.identity.is_some()) {
            sender.terminate(no_longer_primary());
        }
        let config = self.engine.config();
        let recorded = follow_successor(&self.directory, config, &self.peers.identity, successor)
            .and_then(|()| self.engine.slots().drop_physical());
        if let Err(cause) = &recorded {
            // The node must not go on as half a standby. Its next start asks its peers again.
            tracing::error!("could not finish stepping down, so the server restarts: {cause}");
            self.requests.send(Request::Restart);
            return recorded;
        }
        self.reload_configuration();
        self.start_receiver()
    }

    /// Points this standby at `primary` for good, if it is let in there.
    pub fn follow_server(&self, primary: &Address) -> Result<()> {
        let _role = self.lock_role()?;
        self.engine.require_standby()?;
        let config = self.engine.config();
        let current = ConnInfo::parse(&config.current().primary_conninfo)?.with_service()?;
        let server = current.at(&primary.host, &primary.port.to_string())?;
        find_upstream(&self.runtime, &server, Some(&Lineage::of(&self.engine)))?;
        let upstream = pointed_at(&current, primary)?;
        self.without_receiver(|| {
            config.alter_system("primary_conninfo", Some(&upstream.to_string()))?;
            self.reload_configuration();
            Ok(())
        })
    }
}

pub(crate) fn no_longer_primary() -> Error {
    Error::new(
        SqlState::ADMIN_SHUTDOWN,
        "terminating connection because this server is no longer the primary",
    )
    .hint("Connect again, naming all the servers.")
}

impl Roles for Node {
    fn promote(&self, kind: PromotionKind) -> Result<Vec<String>> {
        self.promote_as(kind)
    }

    fn switch_over(&self, to: &ConnInfo) -> Result<SwitchoverResponse> {
        let _role = self.lock_role()?;
        self.hand_over(to)
    }

    fn follow(&self, primary: &Address) -> Result<()> {
        self.follow_server(primary)
    }

    fn answer_peer(&self, request: PeerRequest, address: &Address) -> Result<(PeerState, Bytes)> {
        let log = self.answer(request, address)?;
        Ok((self.peers.state(), log))
    }
}
