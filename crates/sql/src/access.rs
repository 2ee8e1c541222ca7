//! The session's current role, and the privilege checks that statements make.
//!
//! Privileges are checked again whenever the catalog has changed, so a `REVOKE` takes effect from
//! the next statement.

use std::sync::Arc;

use wakeline_catalog::{
    Acl, Authority, Object, Privileges, Role, RoleFlag, Securable, View, denied, predefined,
};
use wakeline_settings::{Identity, RoleRef};
use wakeline_types::{Backend, Error, Oid, Result, SqlState};

use crate::ast::RoleName;
use crate::bind::Parameters;
use crate::context::Context;
use crate::dictionary::undefined_object;

/// The permission that a statement needs on a relation.
#[derive(Clone, Copy)]
pub enum Need {
    /// At least one of these privileges.
    Any(Privileges),
    Ownership,
    /// Ownership of the relation or of its schema, as `DROP` requires.
    Drop,
    /// Only `USAGE` on the relation's schema. The caller checks any other privilege.
    SchemaUsage,
}

fn reference(role: &Role) -> RoleRef {
    RoleRef { id: role.id, name: role.name.clone() }
}

impl Context {
    /// Reads the open transaction's view of the catalog, or the latest catalog if none is open.
    pub fn catalog<T>(&self, read: impl FnOnce(View<'_>) -> T) -> T {
        match &self.transaction {
            Some(transaction) => transaction.catalog(read),
            None => read(self.engine.current_catalog()),
        }
    }

    pub fn current_user(&self) -> Oid {
        self.standing_in_for.unwrap_or(self.settings.identity().current().id)
    }

    pub fn authority(&self) -> Authority {
        self.authority_of(self.current_user())
    }

    pub fn authority_of(&self, role: Oid) -> Authority {
        self.catalog(|catalog| catalog.authority(role, self.connection.database()))
    }

    /// Whether a subscription is evaluating a table's defaults or checks. Any table owner on the
    /// publisher may have written those expressions, so they may not administer the server,
    /// whichever role owns the table here.
    pub fn is_confined(&self) -> bool {
        self.standing_in_for.is_some()
    }

    fn require_unconfined(&self, action: impl std::fmt::Display) -> Result<()> {
        match self.is_confined() {
            true => Err(denied(action).detail("A subscribed table's rules may not do this.")),
            false => Ok(()),
        }
    }

    /// Whether the current user has a role attribute. Attributes are not inherited from other
    /// roles.
    pub fn has_attribute(&self, flag: RoleFlag) -> bool {
        let role = self.catalog(|catalog| catalog.role(self.current_user()));
        role.is_some_and(|role| role.is_allowed(flag))
    }

    /// Fails unless the current user has the attribute. In the error, `action` follows "permission
    /// denied".
    pub fn require_attribute(&self, flag: RoleFlag, action: impl std::fmt::Display) -> Result<()> {
        self.require_unconfined(&action)?;
        if self.has_attribute(flag) {
            return Ok(());
        }
        let keyword = format!("{flag:?}").to_uppercase();
        Err(denied(action).detail(format!("Only roles with the {keyword} attribute may do this.")))
    }

    pub fn require_superuser(&self, action: impl std::fmt::Display) -> Result<()> {
        self.require_attribute(RoleFlag::Superuser, action)
    }

    /// Fails unless the current user has the privileges of a predefined role.
    pub fn require_role(&self, role: Oid, action: impl std::fmt::Display) -> Result<()> {
        self.require_unconfined(&action)?;
        if self.authority().acts_as(role) {
            return Ok(());
        }
        let name = self.role_name(role);
        Err(denied(action)
            .detail(format!("Only roles with privileges of the \"{name}\" role may do this.")))
    }

    pub fn role_name(&self, id: Oid) -> String {
        let role = self.catalog(|catalog| catalog.role(id));
        role.map_or_else(|| id.to_string(), |role| role.name.clone())
    }

    pub fn role(&self, name: &RoleName) -> Result<Arc<Role>> {
        let by_id = |id: Oid| {
            let found = self.catalog(|catalog| catalog.role(id));
            found.ok_or_else(|| undefined_object("role", &id.to_string()))
        };
        match name {
            RoleName::CurrentUser => by_id(self.current_user()),
            RoleName::SessionUser => by_id(self.settings.identity().session.id),
            RoleName::Named(name) => (self.catalog(|catalog| catalog.role_named(name)))
                .ok_or_else(|| undefined_object("role", name)),
        }
    }

    /// Whether `member` could `SET ROLE` to `role`.
    pub fn may_become(&self, member: Oid, role: Oid) -> bool {
        let reached = |catalog: View<'_>| {
            catalog.roles_of(member, self.connection.database(), |each| each.set).contains(&role)
        };
        self.authority_of(member).superuser || self.catalog(reached)
    }

    /// Fails unless `role` has one of the privileges in `any` on the schema. Every role passes for
    /// a system schema or a temporary one.
    pub fn require_on_schema(&self, role: Oid, schema: &str, any: Privileges) -> Result<()> {
        let authority = self.authority_of(role);
        let database = self
            .connection
            .database()
            .filter(|_| !authority.superuser && !wakeline_catalog::is_temporary(schema));
        let found = database.and_then(|id| self.catalog(|it| it.schema_protection(id, schema)));
        found.map_or(Ok(()), |protection| authority.require(&protection, schema, any))
    }

    pub fn require_on_database(&self, role: Oid, any: Privileges) -> Result<()> {
        let found = self.connection.database().and_then(|id| self.catalog(|it| it.database(id)));
        found.map_or(Ok(()), |it| self.authority_of(role).require(&it.protection(), &it.name, any))
    }

    /// Fails unless the current user has the permission `need` on a table or a sequence.
    pub fn require(&self, relation: &Object, need: Need) -> Result<()> {
        self.require_of(self.current_user(), relation, need)
    }

    pub fn require_of(&self, role: Oid, relation: &Object, need: Need) -> Result<()> {
        let authority = self.authority_of(role);
        let name = relation.name();
        let Some(protection) = relation.protection() else { return Ok(()) };
        let owns_schema = || {
            let schema = relation.schema().unwrap_or_default();
            let found = self.catalog(|it| it.schema_protection(relation.database(), schema));
            found.is_some_and(|schema| authority.acts_as(schema.owner))
        };
        match need {
            Need::SchemaUsage => Ok(()),
            // Preparing a statement reads no rows, so the check is left until it is executed.
            Need::Any(_) if matches!(self.parameters, Parameters::Inferring(_)) => Ok(()),
            Need::Any(any) => authority.require(&protection, name, any),
            Need::Drop if owns_schema() => Ok(()),
            Need::Ownership | Need::Drop => {
                authority.require_owner(protection.owner, protection.kind, name)
            }
        }
    }

    pub fn initial_acl(&self, kind: Securable, owner: Oid, schema: Option<&str>) -> Acl {
        let database = self.catalog(|catalog| catalog.database(self.connection.database()?))?;
        database.initial_acl(kind, owner, schema)
    }

    /// Whether the session may see the activity and the client address of `backend`.
    pub fn may_see_activity(&self, backend: &Backend) -> bool {
        let authority = self.authority();
        let role = backend.activity().role;
        authority.acts_as(predefined::READ_ALL_STATS)
            || role.is_some_and(|it| authority.acts_as(it))
    }

    /// Fails unless the current user may cancel or terminate `backend`. In the error, `action`
    /// follows "permission denied".
    pub fn require_may_signal(&self, backend: &Backend, action: &str) -> Result<()> {
        self.require_unconfined(action)?;
        let role = backend.activity().role;
        match role.filter(|role| !self.authority_of(*role).superuser) {
            None => self.require_superuser(action),
            Some(role) if self.authority().acts_as(role) => Ok(()),
            Some(_) => self.require_role(predefined::SIGNAL_BACKEND, action),
        }
    }

    /// Only a superuser or the role that prepared a transaction may commit it or roll it back.
    pub fn require_may_finish(&self, gid: &str) -> Result<()> {
        if self.authority().superuser {
            return Ok(());
        }
        let mut all = self.engine.log().prepared_transactions().into_iter();
        match all.any(|each| each.gid == gid && each.owner != self.current_user()) {
            true => Err(denied("to finish prepared transaction")
                .hint("Must be superuser or the user that prepared the transaction.")),
            false => Ok(()),
        }
    }

    /// Removes the detail from a constraint violation if the user lacks `SELECT` on the table. The
    /// detail shows the row, which that user may not read.
    pub fn hide_row_detail(&self, error: Error) -> Error {
        let Some([schema, table, _]) = error.constraint.as_ref().or(error.column.as_ref()) else {
            return error;
        };
        let found = self.catalog(|it| it.relation(self.connection.database()?, schema, table));
        match found.map(|table| self.require(&table, Need::Any(Privileges::SELECT))) {
            Some(Err(_)) => error.without_detail(),
            _ => error,
        }
    }

    /// Gives a new session the identity of the user that it was opened for.
    pub fn log_in(&mut self) -> Result<()> {
        let role = self.role(&RoleName::Named(self.settings.identity().session.name.clone()))?;
        self.backend.activity().role = Some(role.id);
        let superuser = role.has(RoleFlag::Superuser);
        self.settings.log_in(Identity { session: reference(&role), role: None, superuser });
        Ok(())
    }

    /// `SET ROLE`. `None` goes back to the session's user.
    pub fn set_role(&mut self, name: Option<&str>, local: bool) -> Result<()> {
        let session = self.settings.identity().session.clone();
        let role =
            name.filter(|name| *name != "none").map(|it| self.role_to_take(it)).transpose()?;
        if let Some(role) = role.as_ref().filter(|role| !self.may_become(session.id, role.id)) {
            return Err(denied(format_args!("to set role \"{}\"", role.name)));
        }
        self.take_identity(session, role, local);
        Ok(())
    }

    /// `SET SESSION AUTHORIZATION`. `None` goes back to the user that logged in.
    pub fn set_session_user(&mut self, name: Option<&str>, local: bool) -> Result<()> {
        let login = self.settings.login().session.clone();
        let user = name.map_or(Ok(login.clone()), |name| self.role_to_take(name))?;
        if user.id != login.id && !self.authority_of(login.id).superuser {
            return Err(denied(format_args!("to set session authorization \"{}\"", user.name)));
        }
        self.take_identity(user, None, local);
        Ok(())
    }

    fn role_to_take(&self, name: &str) -> Result<RoleRef> {
        let role = self.role(&RoleName::Named(name.to_owned()));
        role.map(|role| reference(&role))
            .map_err(|missing| Error::new(SqlState::INVALID_PARAMETER_VALUE, &missing.message))
    }

    fn take_identity(&mut self, session: RoleRef, role: Option<RoleRef>, local: bool) {
        let superuser = self.authority_of(role.as_ref().unwrap_or(&session).id).superuser;
        self.settings.set_identity(Identity { session, role, superuser }, local);
    }
}
