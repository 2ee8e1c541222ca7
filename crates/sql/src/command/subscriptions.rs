//! The commands of subscriptions, which `wakeline-subscriber` carries out.

use wakeline_catalog::RoleFlag;
use wakeline_types::Result;

use super::define::skip_or_fail;
use crate::ast::{RoleName, SubscriptionAction as Action, SubscriptionStatement};
use crate::context::Context;
use crate::dictionary::undefined_object;
use crate::interpreter::unfit_owner;
use crate::subscriptions::{Alteration, Command, CommandSession, NewSubscription};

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
            let new = NewSubscription { name, owner, conninfo, publications, options };
            return send(context, Command::Create(new)).map(drop);
        }
        Action::Drop { if_exists } => {
            let was_there = send(context, Command::Drop { name })?;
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
    send(context, Command::Alter { name, alteration })?.then_some(()).ok_or_else(missing)
}

/// Hands a command to the subscriber. Returns `false` if its subscription does not exist.
fn send(context: &mut Context, command: Command<'_>) -> Result<bool> {
    let subscriber = context.host.subscriber();
    let session = CommandSession {
        backend: context.backend.clone(),
        transaction: context.transaction()?,
        in_block: !context.runs_alone,
        sql: context,
    };
    subscriber.run(session, command)
}
