//! Who a session acts as. Three settings show it.

use wakeline_types::Oid;

use crate::Settings;

/// The id is what counts: a name can pass to another role.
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
    /// As it was when this was taken on. It is only shown; checks ask the catalog.
    pub superuser: bool,
}

impl Identity {
    /// A name that has not been looked up yet, and so has no role's privileges.
    pub(crate) fn unverified(name: &str) -> Identity {
        let session = RoleRef { id: Oid(0), name: name.to_owned() };
        Identity { session, role: None, superuser: false }
    }

    /// Whose privileges apply.
    pub fn current(&self) -> &RoleRef {
        self.role.as_ref().unwrap_or(&self.session)
    }

    pub(crate) fn show_in(&self, settings: &mut Settings) {
        settings.session_authorization.clone_from(&self.session.name);
        settings.role = self.role.as_ref().map_or("none", |role| &role.name).to_owned();
        settings.is_superuser = self.superuser;
    }
}
