//! Decides what a role may do, from its attributes, its memberships and its grants.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};
use wakeline_types::{Error, Oid, Result, SqlState};

use crate::role::{built_in, predefined};
use crate::{
    EVERYONE, Handle, Membership, Object, PUBLIC, Privileges, Protection, Role, RoleFlag,
    SUPERUSER_ID, Securable, View,
};

pub type RoleIds = SmallVec<[Oid; 8]>;

/// Builds the error "permission denied `what`", with SQLSTATE 42501.
pub fn denied(what: impl std::fmt::Display) -> Error {
    Error::new(SqlState::INSUFFICIENT_PRIVILEGE, format!("permission denied {what}"))
}

impl View<'_> {
    pub fn role(&self, id: Oid) -> Option<Arc<Role>> {
        let stored = self.object(id).and_then(Object::into_role);
        stored.or_else(|| built_in().iter().find(|role| role.id == id).cloned())
    }

    pub fn role_named(&self, name: &str) -> Option<Arc<Role>> {
        let stored = self.find(Handle::Role(name.to_owned())).and_then(Object::into_role);
        stored.or_else(|| built_in().iter().find(|role| role.name == name).cloned())
    }

    pub fn roles(&self) -> Vec<Arc<Role>> {
        let made = self.objects().into_iter().filter_map(Object::into_role);
        let fixed = built_in().iter().filter_map(|role| self.role(role.id));
        fixed.chain(made.filter(|role| role.id != SUPERUSER_ID)).collect()
    }

    /// Lists `member` and every role that it belongs to, directly or indirectly, through
    /// memberships that `counts` accepts. The owner of `database` is also a member of
    /// `pg_database_owner`.
    pub fn roles_of(
        &self,
        member: Oid,
        database: Option<Oid>,
        counts: impl Fn(&Membership) -> bool,
    ) -> RoleIds {
        let mut found: RoleIds = smallvec![member];
        let mut next = 0;
        while let Some(&id) = found.get(next) {
            next += 1;
            let Some(role) = self.role(id) else { continue };
            for membership in role.member_of.iter().filter(|each| counts(each)) {
                // A dropped role stays in its members' lists, so skip roles that no longer exist.
                if !found.contains(&membership.role) && self.role(membership.role).is_some() {
                    found.push(membership.role);
                }
            }
        }
        if database.and_then(|id| self.database(id)).is_some_and(|it| found.contains(&it.owner)) {
            found.push(predefined::DATABASE_OWNER);
        }
        found
    }

    /// Collects the privileges of `role` in `database`. A dropped role keeps only what is granted
    /// to `PUBLIC`.
    pub fn authority(&self, role: Oid, database: Option<Oid>) -> Authority {
        if role == SUPERUSER_ID || self.role(role).is_some_and(|it| it.has(RoleFlag::Superuser)) {
            return Authority { role, superuser: true, inherited: RoleIds::new() };
        }
        let inherited = self.roles_of(role, database, |membership| membership.inherit);
        Authority { role, superuser: false, inherited }
    }

    /// The owner and the grants of a schema, or `None` if it is a system schema or does not exist.
    pub fn schema_protection(&self, database: Oid, name: &str) -> Option<Protection> {
        match name {
            PUBLIC if self.has_first_public(database) => {
                Some(self.database(database)?.public_protection())
            }
            _ => self.find(Handle::Schema { database, name: name.to_owned() })?.protection(),
        }
    }

    /// Fails unless a `SELECT` of a table or a sequence would be allowed.
    pub fn require_readable(&self, role: Oid, relation: &Object) -> Result<()> {
        let database = relation.database();
        let schema = relation.schema().unwrap_or_default();
        let authority = self.authority(role, Some(database));
        if let Some(protection) = self.schema_protection(database, schema) {
            authority.require(&protection, schema, Privileges::USAGE)?;
        }
        if let Some(protection) = relation.protection() {
            authority.require(&protection, relation.name(), Privileges::SELECT)?;
        }
        Ok(())
    }
}

/// What one role may do in one database, as of the [`View`] that produced this value.
pub struct Authority {
    pub role: Oid,
    pub superuser: bool,
    inherited: RoleIds,
}

impl Authority {
    /// Whether this role has the privileges of `role`, and so counts as the owner of that role's
    /// objects.
    pub fn acts_as(&self, role: Oid) -> bool {
        self.superuser || self.inherited.contains(&role)
    }

    pub fn privileges(&self, on: &Protection) -> Privileges {
        use Privileges as P;
        use predefined::{MAINTAIN, READ_ALL_DATA, WRITE_ALL_DATA};
        if self.superuser {
            return on.kind.all();
        }
        let blanket = |role, privileges| if self.acts_as(role) { privileges } else { P::NONE };
        let implied = match on.kind {
            Securable::Database => P::NONE,
            Securable::Schema => {
                blanket(READ_ALL_DATA, P::USAGE) | blanket(WRITE_ALL_DATA, P::USAGE)
            }
            Securable::Table | Securable::Sequence => {
                blanket(READ_ALL_DATA, P::SELECT)
                    | blanket(WRITE_ALL_DATA, P::INSERT | P::UPDATE | P::DELETE)
                    | blanket(MAINTAIN, P::MAINTAIN)
            }
        };
        let held =
            on.grants().filter(|each| each.grantee == EVERYONE || self.acts_as(each.grantee));
        held.fold(implied & on.kind.all(), |all, grant| all | grant.privileges)
    }

    /// Chooses the grantor for a `GRANT` of `wanted`: the inherited role that has the grant option
    /// for the most of those privileges. Returns that role and the privileges that it can grant.
    pub fn grantor(&self, on: &Protection, wanted: Privileges) -> (Oid, Privileges) {
        if self.acts_as(on.owner) {
            return (on.owner, wanted);
        }
        let options = |role: &Oid| {
            let held = on.grants().filter(|grant| grant.grantee == *role);
            (*role, held.fold(Privileges::NONE, |all, grant| all | grant.grantable) & wanted)
        };
        let best = self.inherited.iter().rev().map(options).max_by_key(|it| it.1.each().count());
        best.unwrap_or((self.role, Privileges::NONE))
    }

    /// Fails unless this role holds at least one of the privileges in `any`.
    pub fn require(&self, on: &Protection, name: &str, any: Privileges) -> Result<()> {
        match (self.privileges(on) & any).is_empty() {
            true => Err(denied(format_args!("for {} {name}", on.kind))),
            false => Ok(()),
        }
    }

    pub fn require_owner(
        &self,
        owner: Oid,
        noun: impl std::fmt::Display,
        name: &str,
    ) -> Result<()> {
        if self.acts_as(owner) {
            return Ok(());
        }
        let message = format!("must be owner of {noun} {name}");
        Err(Error::new(SqlState::INSUFFICIENT_PRIVILEGE, message))
    }
}
