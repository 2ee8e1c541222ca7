//! Who may connect, once it is known who they are. Every protocol asks here.

use wakeline_catalog::{Object, Privileges, RoleFlag, denied};
use wakeline_types::{Backend, BackendKind, Error, Oid, Result, SqlState};

use crate::{Connection, Engine};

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

impl Engine {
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
        let (id, catalog) = (self.require_login(name, attribute)?, self.current_catalog());
        // Shown before counting, so that of two that race, at least one counts the other.
        backend.activity().role = Some(id);
        name.clone_into(&mut backend.activity().user);
        let authority = catalog.authority(id, database);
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
        let (mut clients, settings) = (self.backends.list(), self.config().current());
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

impl Connection {
    /// Fails unless the role that logged in could `SELECT` from a table or a sequence. A connection
    /// that the server made for itself has no role, and may read anything.
    pub fn require_readable(&self, relation: &Object) -> Result<()> {
        let (role, catalog) = (self.backend().activity().role, self.engine().current_catalog());
        // Privileges are those of now, however old the snapshot that the relation came from.
        let latest = catalog.object(relation.id());
        role.map_or(Ok(()), |it| catalog.require_readable(it, latest.as_ref().unwrap_or(relation)))
    }
}
