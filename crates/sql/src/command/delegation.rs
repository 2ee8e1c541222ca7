//! Role memberships that one member granted to another. Such a grant lasts only as long as its
//! grantor has the `ADMIN` option.

use wakeline_catalog::{Membership, Role, SUPERUSER_ID};
use wakeline_types::{Error, Oid, Result, SqlState};

use super::roles::{ALTER_LOCK, lock, save};
use crate::context::Context;

/// The roles whose `ADMIN` option on `role` can be traced back to a superuser's grant. This
/// excludes members that have the option only from themselves or from each other.
pub(super) fn administrators(context: &Context, role: Oid) -> Vec<Oid> {
    let mut links = Vec::new();
    for member in context.catalog(|catalog| catalog.roles()) {
        let options = member.member_of.iter().filter(|it| it.role == role && it.admin);
        links.extend(options.map(|it| (it.grantor, member.id)));
    }
    let mut found = vec![SUPERUSER_ID];
    let mut next = 0;
    while let Some(&grantor) = found.get(next) {
        next += 1;
        found.extend(links.extract_if(.., |link| link.0 == grantor).map(|(_, member)| member));
    }
    found
}

/// Revokes the grants of `role` whose grantor is in `former` but has since lost the `ADMIN` option.
pub(super) fn revoke_orphans(
    context: &Context,
    role: Oid,
    former: &[Oid],
    cascade: bool,
) -> Result<()> {
    let current = administrators(context, role);
    let orphaned = |it: &Membership| {
        it.role == role && former.contains(&it.grantor) && !current.contains(&it.grantor)
    };
    let members = context.catalog(|catalog| catalog.roles());
    if !cascade && members.iter().flat_map(|it| &it.member_of).any(orphaned) {
        let code = SqlState::DEPENDENT_OBJECTS_STILL_EXIST;
        return Err(
            Error::new(code, "dependent privileges exist").hint("Use CASCADE to revoke them too.")
        );
    }
    revoke_all(context, orphaned)
}

pub(super) fn revoke_granted_by(context: &Context, grantors: &[Oid]) -> Result<()> {
    revoke_all(context, |it| grantors.contains(&it.grantor))
}

fn revoke_all(context: &Context, should_remove: impl Fn(&Membership) -> bool) -> Result<()> {
    let members = context.catalog(|catalog| catalog.roles());
    for member in members.iter().filter(|it| it.member_of.iter().any(&should_remove)) {
        let mut member = Role::clone(&*lock(context, member, ALTER_LOCK)?);
        member.member_of.retain(|it| !should_remove(it));
        save(context, member)?;
    }
    Ok(())
}

/// Describes a membership that `grantor` has granted to another role, if there is one. Such a grant
/// prevents `DROP ROLE`.
pub(super) fn granted_by(context: &Context, grantor: Oid) -> Option<String> {
    let members = context.catalog(|catalog| catalog.roles());
    members.iter().filter(|member| member.id != grantor).find_map(|member| {
        let mut given = member.member_of.iter().filter(|it| it.grantor == grantor);
        let role = given.find_map(|it| context.catalog(|catalog| catalog.role(it.role)))?;
        Some(format!("It has granted role \"{}\" to role \"{}\".", role.name, member.name))
    })
}
