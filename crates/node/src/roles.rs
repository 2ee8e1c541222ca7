//! Changes of role: promotion, giving way to a newer timeline, and following another node.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use wakeline_engine::{Promotion, Role};
use wakeline_proto::SwitchoverResponse;
use wakeline_rpc::Roles;
use wakeline_settings::ConnInfo;
use wakeline_sql::Host;
use wakeline_types::sync::MutexGuard;
use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId, random_u64};
use wakeline_walreceiver::{Milestone, Receiver};

use crate::directory::{PARTED, WAS_PRIMARY, new_slot_name, unusable};
use crate::node::Node;
use crate::signals::Request;

/// The role's lock. However the change ends, those who watch the node's health then look again.
pub(crate) struct RoleChange<'a> {
    _lock: MutexGuard<'a, bool>,
    node: &'a Node,
}

impl Drop for RoleChange<'_> {
    fn drop(&mut self) {
        self.node.standing.send_modify(|_| {});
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
        let (directory, requests) = (self.directory.clone(), self.requests.clone());
        let report = move |milestone| {
            let noted = match milestone {
                Milestone::Streaming => directory.clear(WAS_PRIMARY),
                Milestone::Parted => {
                    directory.mark(PARTED).map(|()| requests.send(Request::Restart))
                }
            };
            noted.unwrap_or_else(|cause| tracing::warn!("{cause}"));
        };
        *self.receiver.lock() =
            Some(Arc::new(Receiver::start(self.engine.clone(), self.runtime.clone(), report)?));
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

    /// Ends the connections that a former primary cannot go on serving: those of consumers, who
    /// have no lease on their slots, and of the standbys that lease one here.
    pub fn dismiss_slot_readers(&self, reason: &Error) {
        let slots = self.engine.slots().list().into_iter().filter(|slot| slot.state.is_failover());
        let readers = slots.filter_map(|slot| self.engine.backends().connection(slot.active_pid?));
        readers.for_each(|reader| reader.terminate(reason.clone()));
    }

    fn step_down(&self) -> Result<()> {
        // Writes stop first, and even if the disk cannot record why.
        self.engine.demote(Duration::ZERO)?;
        self.dismiss_slot_readers(&no_longer_primary());
        // Standbys that name several hosts then look for the primary again.
        self.senders(|sender| sender.standby_port.is_some())
            .iter()
            .for_each(|sender| sender.terminate(no_longer_primary()));
        self.directory.set_role(Role::Standby)?;
        self.engine.slots().drop_physical()?;
        self.start_receiver()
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
    fn promote(self: Arc<Self>, planned_at: Option<Lsn>) -> Result<()> {
        let (_role, wal) = (self.lock_role()?, self.engine.wal());
        let forked_at = wal.segments().history().forks().last().map(|fork| fork.position);
        if planned_at.is_some() && planned_at == forked_at && !self.engine.in_recovery() {
            return Ok(());
        }
        self.engine.require_standby()?;
        if let Some(planned) = planned_at.filter(|planned| *planned != wal.tip().end) {
            return Err(unusable(format!(
                "the log here ends at {}, and not at {planned}",
                wal.tip().end
            )));
        }
        let heard_of = |receiver: Option<&Arc<Receiver>>| {
            let earlier = TimelineId(self.newest_timeline.load(Ordering::Acquire));
            receiver.map_or(earlier, |receiver| receiver.newest_timeline().max(earlier))
        };
        // First, so that an archive that cannot be asked leaves the standby as it was.
        let known = heard_of(self.receiver.lock().as_ref());
        let (taken, id) = (self.newest_taken_timeline(known)?, random_u64());
        self.directory.begin_promotion(id)?;
        if planned_at.is_some() {
            // The old primary takes over this node's slot name, and the two may be siblings one day.
            self.engine.config().alter_system("primary_slot_name", Some(&new_slot_name()))?;
        }
        let receiver = self.stop_receiver();
        let streamed = wal.segments().timeline();
        if planned_at.is_none() {
            self.restore_before_promotion()?;
        }
        // What the upstream promised holds for all of its own log, and for nothing else.
        let keeps_all =
            self.engine.recovery_target().is_none() && wal.segments().timeline() == streamed;
        let promotion = Promotion {
            id,
            lossless: planned_at.is_some()
                || keeps_all && receiver.as_ref().is_some_and(|receiver| receiver.was_awaited()),
            newest_known: heard_of(receiver.as_ref()).max(taken),
        };
        let history = self.engine.promote(promotion, || self.directory.finish_promotion())?;
        let fork = history.forks().last().map_or(Lsn::ZERO, |fork| fork.position);
        tracing::info!("promoted to primary: timeline {} begins at {fork}", history.timeline());
        self.run_recovery_end_command();
        Ok(())
    }

    fn switch_over(self: Arc<Self>, to: &ConnInfo) -> Result<SwitchoverResponse> {
        let _role = self.lock_role()?;
        self.hand_over(to)
    }

    fn follow(&self, host: &str, port: u32) -> Result<()> {
        let (_role, config) = (self.lock_role()?, self.engine.config());
        self.engine.require_standby()?;
        let (current, port) =
            (ConnInfo::parse(&config.current().primary_conninfo)?, port.to_string());
        let (servers, wanted) = (current.servers()?, current.at(host, &port)?);
        if servers.len() > 1 {
            // It finds the primary among its hosts by itself, once it looks again.
            let listed = |part: fn(&ConnInfo) -> String| {
                servers
                    .iter()
                    .chain(Some(&wanted).filter(|wanted| !servers.contains(wanted)))
                    .map(part)
                    .collect::<Vec<_>>()
                    .join(",")
            };
            let all = current.at(
                &listed(|server| server.host().to_owned()),
                &listed(|server| server.port().to_string()),
            )?;
            config.alter_system("primary_conninfo", Some(&all.to_string()))?;
        } else {
            config.alter_system("primary_conninfo", Some(&wanted.to_string()))?;
        }
        self.stop_receiver();
        self.reload_configuration();
        self.start_receiver()
    }

    fn give_way(self: Arc<Self>, timeline: TimelineId) {
        let Ok(_role) = self.lock_role() else { return };
        if self.engine.in_recovery() || timeline <= self.engine.wal().segments().timeline() {
            return;
        }
        self.newest_timeline.fetch_max(timeline.0, Ordering::AcqRel);
        tracing::warn!(
            "a peer is on timeline {timeline}, so this server stops taking writes and becomes a standby; set primary_conninfo to rejoin the new primary"
        );
        self.step_down()
            .unwrap_or_else(|cause| tracing::error!("could not finish stepping down: {cause}"));
    }
}
