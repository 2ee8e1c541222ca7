//! The roles that a session acts as. The settings `session_authorization`, `role` and
//! `is_superuser` show them.

use wakeline_types::Oid;

use crate::Settings;

/// A reference to a role. The id identifies the role, because its name can later be given to
/// another role.
#[derive(Clone, Debug)]
pub struct RoleRef {
    pub id: Oid,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct Identity {
    pub session: RoleRef,
    /// What `SET ROLE` chose.
    pub role: Option<RoleRef>,
    /// Whether the role was a superuser when the session took this identity. This is only for
    /// display, because privilege checks read the catalog.
    pub superuser: bool,
}

impl Identity {
    /// The identity of a user who has not been looked up yet, and so has no role's privileges.
    pub(crate) fn unverified(name: &str) -> Identity {
        let session = RoleRef { id: Oid(0), name: name.to_owned() };
        Identity { session, role: None, superuser: false }
    }

    /// The role whose privileges apply, which SQL calls `current_user`.
    pub fn current(&self) -> &RoleRef {
        self.role.as_ref().unwrap_or(&self.session)
    }

    pub(crate) fn show_in(&self, settings: &mut Settings) {
        settings.session_authorization.clone_from(&self.session.name);
        settings.role = self.role.as_ref().map_or("none", |role| &role.name).to_owned();
        settings.is_superuser = self.superuser;
    }
}
