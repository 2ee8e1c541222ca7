//! The commands of subscriptions, which `wakeline-subscriber` carries out.

use wakeline_catalog::RoleFlag;
use wakeline_subscriber::commands::{Alteration, Caller, NewSubscription};
use wakeline_types::Result;

use super::define::skip_or_fail;
use crate::ast::{RoleName, SubscriptionAction as Action, SubscriptionStatement};
use crate::context::Context;
use crate::dictionary::undefined_object;
use crate::interpreter::unfit_owner;

pub fn tag(statement: &SubscriptionStatement) -> &'static str {
    match statement.action {
        Action::Create { .. } => "CREATE SUBSCRIPTION",
        Action::Drop { .. } => "DROP SUBSCRIPTION",
        _ => "ALTER SUBSCRIPTION",
    }
}

pub fn run(context: &mut Context, statement: &SubscriptionStatement) -> Result<()> {
    let SubscriptionStatement { name, action, publications, options } = statement;
    // Workers write to any table, and connect with the server's own files and environment.
    context.require_superuser(format_args!("to run {}", tag(statement)))?;
    let missing = || undefined_object("subscription", name);
    let alteration = match action {
        Action::Create { conninfo } => {
            let owner = super::roles::hold(context, &RoleName::CurrentUser)?;
            return caller(context)?.create(&NewSubscription {
                name,
                owner,
                conninfo,
                publications,
                options,
            });
        }
        Action::Drop { if_exists } => {
            let was_there = caller(context)?.drop(name)?;
            return if was_there { Ok(()) } else { skip_or_fail(context, *if_exists, missing()) };
        }
        Action::Enable(enabled) => Alteration::Enable(*enabled),
        Action::Connection(conninfo) => Alteration::Connection(conninfo),
        Action::Set => Alteration::Set(options),
        Action::SetPublications => Alteration::SetPublications(publications, options),
        Action::AddPublications => Alteration::AddPublications(publications, options),
        Action::DropPublications => Alteration::DropPublications(publications, options),
        Action::Refresh => Alteration::Refresh(options),
        Action::Skip => Alteration::Skip(options),
        Action::Rename(to) => Alteration::Rename(to),
        Action::Owner(role) if !context.role(role)?.has(RoleFlag::Superuser) => {
            return Err(unfit_owner());
        }
        Action::Owner(role) => Alteration::Owner(super::ownership::new_owner(context, role)?),
    };
    caller(context)?.alter(name, &alteration)?.then_some(()).ok_or_else(missing)
}

fn caller(context: &mut Context) -> Result<Caller<'_>> {
    Ok(Caller {
        subscriber: context.host.subscriber().clone(),
        backend: context.backend.clone(),
        transaction: context.transaction()?,
        in_block: !context.runs_alone,
        sql: context,
    })
}
