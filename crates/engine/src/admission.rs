//! Who may connect, once it is known who they are. Every protocol asks here.

use std::sync::Arc;
use std::time::Instant;

use wakeline_catalog::{Catalog, Privileges, RoleFlag, View, denied};
use wakeline_settings::Config;
use wakeline_types::{Backend, BackendKind, Error, Latch, Oid, Result, SqlState, world};

use crate::backends::Backends;
use crate::parts::Parts;
use crate::positions::LogPositions;

/// What authentication needs to know of a name. A name that no role has gets an empty one, so
/// that it fails in the same way as a wrong password.
#[derive(Default)]
pub struct Account {
    pub role: Option<Oid>,
    /// Nothing, if the password is unset or has expired.
    pub verifier: Option<String>,
    /// The names of the role and of all that it is a member of.
    pub groups: Vec<String>,
}

pub struct Admission {
    config: Arc<Config>,
    catalog: Arc<Catalog>,
    positions: Arc<LogPositions>,
    backends: Arc<Backends>,
    started: Instant,
}

pub(crate) fn no_such_database(name: impl std::fmt::Display) -> Error {
    Error::new(SqlState::INVALID_CATALOG_NAME, format!("database \"{name}\" does not exist"))
}

impl Admission {
    pub(crate) fn new(parts: &Parts) -> Admission {
        Admission {
            config: parts.config.clone(),
            catalog: parts.catalog.clone(),
            positions: parts.positions.clone(),
            backends: parts.backends.clone(),
            started: world::now(),
        }
    }

    /// Holds a new client back while a member that has just started hears from its primary and
    /// replays its log. The client would otherwise miss roles, tables and rows that were here before
    /// the restart. A member that finds no primary in time serves what it has.
    pub fn await_replay_of_old_log(&self) {
        let deadline = self.started + self.config.current().election_timeout * 4;
        let must_wait = || self.positions.is_replaying_old_log() && world::now() < deadline;
        if must_wait() {
            let latch = Arc::<Latch>::default();
            let _subscription = self.positions.notifiers().replay.subscribe(&latch);
            while must_wait() {
                latch.wait(Some(deadline));
            }
        }
    }

    fn current_catalog(&self) -> View<'_> {
        self.catalog.view(self.positions.visible(), None)
    }

    pub fn database_named(&self, name: &str) -> Result<Oid> {
        let found = self.current_catalog().database_named(name);
        found.map(|database| database.id).ok_or_else(|| no_such_database(name))
    }

    pub fn account(&self, name: &str) -> Account {
        let catalog = self.current_catalog();
        let Some(role) = catalog.role_named(name) else { return Account::default() };
        let groups = catalog.roles_of(role.id, None, |_| true).into_iter();
        let current = role.valid_until.is_none_or(|end| wakeline_types::Timestamp::now().0 <= end);
        Account {
            role: Some(role.id),
            verifier: role.verifier.clone().filter(|_| current),
            groups: groups.filter_map(|id| Some(catalog.role(id)?.name.clone())).collect(),
        }
    }

    /// Fails unless there is such a role, and it may log in.
    pub fn require_role(&self, name: &str) -> Result<()> {
        self.require_login(name, RoleFlag::Login).map(drop)
    }

    /// Like [`require_role`](Self::require_role), for a role that also needs `attribute`.
    pub fn require_login(&self, name: &str, attribute: RoleFlag) -> Result<Oid> {
        let refusal = |why| {
            let message = format!("role \"{name}\" {why}");
            Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
        };
        let role = self.current_catalog().role_named(name).ok_or_else(|| {
            refusal("does not exist").hint("A new cluster's only role is \"postgres\".")
        })?;
        match attribute {
            _ if !role.has(RoleFlag::Login) => Err(refusal("is not permitted to log in")),
            _ if role.is_allowed(attribute) => Ok(role.id),
            RoleFlag::Replication => Err(denied("to start WAL sender").detail(
                "Only roles with the REPLICATION attribute may start a WAL sender process.",
            )),
            _ => Err(denied("for this operation")
                .detail("Only roles with the SUPERUSER attribute may carry it out.")),
        }
    }

    /// Makes `backend` a connection of the role `name`, whose client has proved to be that role.
    pub fn admit(&self, backend: &Backend, name: &str, database: Option<Oid>) -> Result<()> {
        let is_client = backend.kind == BackendKind::Client;
        let attribute = if is_client { RoleFlag::Login } else { RoleFlag::Replication };
        let id = self.require_login(name, attribute)?;
        let catalog = self.current_catalog();
        // The role is shown before it is counted, so of two racing logins at least one sees the other.
        backend.activity().role = Some(id);
        name.clone_into(&mut backend.activity().user);
        let authority = catalog.authority(id, database);
        if let Some(closed) =
            database.and_then(|id| catalog.database(id)).filter(|it| it.refuses_connections)
        {
            let message =
                format!("database \"{}\" is not currently accepting connections", closed.name);
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message));
        }
        if authority.superuser {
            return Ok(());
        }
        if let Some(database) = database.and_then(|id| catalog.database(id))
            && !authority.privileges(&database.protection()).contains(Privileges::CONNECT)
        {
            return Err(denied(format_args!("for database \"{}\"", database.name))
                .detail("User does not have CONNECT privilege."));
        }
        let limit = catalog.role(id).and_then(|role| usize::try_from(role.connection_limit).ok());
        if is_client { self.require_room(name, id, limit) } else { Ok(()) }
    }

    fn require_room(&self, name: &str, role: Oid, limit: Option<usize>) -> Result<()> {
        let settings = self.config.current();
        let mut clients = self.backends.list();
        clients.retain(|each| each.kind == BackendKind::Client);
        let open = settings.max_connections.saturating_sub(settings.superuser_reserved_connections);
        let of_role = || clients.iter().filter(|each| each.activity().role == Some(role)).count();
        let message = if clients.len() > open.max(1) {
            "remaining connection slots are reserved for roles with the SUPERUSER attribute".into()
        } else if limit.is_some_and(|limit| of_role() > limit) {
            format!("too many connections for role \"{name}\"")
        } else {
            return Ok(());
        };
        Err(Error::new(SqlState::TOO_MANY_CONNECTIONS, message))
    }
}
