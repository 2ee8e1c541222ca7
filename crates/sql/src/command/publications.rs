//! Creating, altering and dropping publications, and the checks that they add to `ALTER TABLE`.

mod members;
mod options;

use std::sync::Arc;

use wakeline_catalog::{
    Handle, Modification, Object, Privileges, Publication, PublishedTable, Table, denied,
};
use wakeline_engine::{LockMode, Transaction};
use wakeline_settings::WalLevel;
use wakeline_types::{Error, Result, SqlState};

use super::define::skip_or_fail;
use super::ownership::new_owner;
use super::roles::hold;
use crate::ast::{PublicationAction, PublicationStatement, RoleName};
use crate::context::Context;
use crate::dictionary::{Dictionary, Relation, undefined_object};

pub fn tag(statement: &PublicationStatement) -> &'static str {
    match statement {
        PublicationStatement::Create { .. } => "CREATE PUBLICATION",
        PublicationStatement::Alter { .. } => "ALTER PUBLICATION",
        PublicationStatement::Drop { .. } => "DROP PUBLICATION",
    }
}

pub fn run(context: &mut Context, statement: &PublicationStatement) -> Result<()> {
    let transaction = context.transaction()?;
    match statement {
        PublicationStatement::Create { name, objects, options } => {
            context.require_on_database(context.current_user(), Privileges::CREATE)?;
            if objects.is_none() {
                context.require_superuser("to create a FOR ALL TABLES publication")?;
            }
            let owner = hold(context, &RoleName::CurrentUser)?;
            let id = transaction.new_id()?;
            let database = transaction.database();
            let mut publication = Publication::new(id, database, name, owner);
            require_unused(context, name)?;
            options::apply(&mut publication, options)?;
            match objects {
                Some(objects) => members::add(context, &mut publication, objects)?,
                None => publication.tables = None,
            }
            store(context, publication, Transaction::create)?;
            if context.settings.current().wal_level < WalLevel::Logical {
                let message = "\"wal_level\" is insufficient to publish logical changes";
                context.warn(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
            }
            Ok(())
        }
        PublicationStatement::Alter { name, action } => {
            let old =
                open_own(context, name)?.ok_or_else(|| undefined_object("publication", name))?;
            let mut new = Publication::clone(&old);
            members::forget_dropped(context, &mut new)?;
            edit(context, &mut new, action)?;
            if new == *old { Ok(()) } else { store(context, new, Transaction::alter) }
        }
        PublicationStatement::Drop { names, if_exists } => {
            names.iter().try_for_each(|name| match open_own(context, name)? {
                Some(publication) => transaction.remove(&Object::Publication(publication)),
                None => skip_or_fail(context, *if_exists, undefined_object("publication", name)),
            })
        }
    }
}

/// Writes the publication, and then waits for the writers of each table on which it now forbids
/// `UPDATE` or `DELETE` for lack of a replica identity. Those writers have already passed that
/// check, and their changes would be published without keys.
fn store(
    context: &Context,
    publication: Publication,
    write: fn(&Transaction, Object) -> Result<()>,
) -> Result<()> {
    let transaction = context.transaction()?;
    let tables = transaction.catalog(|catalog| match &publication.tables {
        Some(members) if publication.schemas.is_empty() => {
            members.iter().filter_map(|member| catalog.object(member.table)?.into_table()).collect()
        }
        _ => catalog.tables(publication.database),
    });
    let allowed = |table: &Table| {
        let allows =
            |change| transaction.catalog(|catalog| catalog.check_identity(table, change).is_ok());
        [Modification::Update, Modification::Delete].map(allows)
    };
    let before: Vec<_> = tables.iter().map(|table| allowed(table)).collect();
    write(&transaction, Object::Publication(Arc::new(publication)))?;
    for (table, before) in tables.iter().zip(before) {
        if before.into_iter().zip(allowed(table)).any(|(was, is)| was && !is) {
            transaction.lock_object(table.id, LockMode::Share)?;
        }
    }
    Ok(())
}

fn edit(context: &Context, publication: &mut Publication, how: &PublicationAction) -> Result<()> {
    let lists_mirrors = publication.relayed.is_some_and(|it| !it.is_for_all_tables);
    match how {
        PublicationAction::Add(objects) | PublicationAction::Set(objects) if lists_mirrors => {
            let replaces = matches!(how, PublicationAction::Set(_));
            members::confirm_relayed(context, publication, objects, replaces)
        }
        PublicationAction::Add(objects) => members::add(context, publication, objects),
        PublicationAction::Set(objects) => members::set(context, publication, objects),
        PublicationAction::Drop(objects) => members::remove(context, publication, objects),
        PublicationAction::Options(options) => options::apply(publication, options),
        PublicationAction::Rename(to) => {
            require_unused(context, to).map(|()| publication.name.clone_from(to))
        }
        PublicationAction::Owner(role) => {
            let owner = new_owner(context, role)?;
            if owner != publication.owner && !context.authority().superuser {
                context.require_on_database(owner, Privileges::CREATE)?;
                let is_broad = publication.tables.is_none() || !publication.schemas.is_empty();
                if is_broad && !context.authority_of(owner).superuser {
                    return Err(denied(
                        "to give a publication of all tables or of a schema to that role",
                    ));
                }
            }
            publication.owner = owner;
            Ok(())
        }
    }
}

/// Locks a publication that the user must own. Ownership is checked before locking, so that other
/// roles cannot hold the lock, and again afterwards in case the owner changed.
fn open_own(context: &Context, name: &str) -> Result<Option<Arc<Publication>>> {
    let check =
        |it: &Arc<Publication>| context.authority().require_owner(it.owner, "publication", name);
    Dictionary::of(context)?.publication_named(name).iter().try_for_each(check)?;
    let locked = open(context, name)?;
    locked.iter().try_for_each(check).map(|()| locked)
}

fn open(context: &Context, name: &str) -> Result<Option<Arc<Publication>>> {
    let transaction = context.transaction()?;
    let handle = Handle::Publication { database: transaction.database(), name: name.to_owned() };
    let found = transaction.lock_named(&handle, LockMode::AccessExclusive)?;
    Ok(found.and_then(Object::into_publication))
}

fn require_unused(context: &Context, name: &str) -> Result<()> {
    if Dictionary::of(context)?.publication_named(name).is_none() {
        return Ok(());
    }
    Err(Error::new(SqlState::DUPLICATE_OBJECT, format!("publication \"{name}\" already exists")))
}

/// The publications whose column list or row filter mentions a column.
fn depending_on(context: &Context, table: &Table, place: usize) -> Result<Vec<Arc<Publication>>> {
    let mentions = |member: &PublishedTable| {
        let filtered = member.filter.iter().flat_map(|filter| &filter.columns);
        member.columns.iter().flatten().chain(filtered).any(|each| *each == place)
    };
    let mut all = context.transaction()?.catalog(|catalog| catalog.publications_of(table));
    all.retain(|publication| publication.member(table.id).is_some_and(mentions));
    Ok(all)
}

/// Refuses to change the type of a column that is in a publication's row filter or column list. A
/// stored row filter depends on the types of its columns.
pub fn check_type_may_change(context: &Context, table: &Table, place: usize) -> Result<()> {
    match depending_on(context, table, place)?.first() {
        None => Ok(()),
        Some(publication) => Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            "cannot alter type of a column used by a publication WHERE clause",
        )
        .detail(format!(
            "{} depends on column \"{}\"",
            membership(context, table, publication)?,
            table.columns[place].name
        ))),
    }
}

/// Fails if a publication depends on a column that is about to be dropped. With `cascade`, removes
/// the table from those publications instead.
pub fn release_column(
    context: &mut Context,
    table: &Table,
    place: usize,
    cascade: bool,
) -> Result<()> {
    // Search again each time, since a publication may be renamed or altered while its lock is
    // awaited.
    while let Some(found) = depending_on(context, table, place)?.first() {
        let dependent = membership(context, table, found)?;
        if !cascade {
            let column = format!("column {} of table {}", table.columns[place].name, table.name);
            let message = format!("cannot drop {column} because other objects depend on it");
            return Err(Error::new(SqlState::DEPENDENT_OBJECTS_STILL_EXIST, message)
                .detail(format!("{dependent} depends on {column}"))
                .hint("Use DROP ... CASCADE to drop the dependent objects too."));
        }
        if let Some(locked) = open(context, &found.name)?.filter(|locked| locked.id == found.id) {
            let mut new = Publication::clone(&locked);
            new.tables.iter_mut().for_each(|all| all.retain(|member| member.table != table.id));
            context.transaction()?.alter(Object::Publication(Arc::new(new)))?;
            context
                .notice(SqlState::SUCCESSFUL_COMPLETION, format!("drop cascades to {dependent}"));
        }
    }
    Ok(())
}

fn membership(context: &Context, table: &Table, publication: &Publication) -> Result<String> {
    let table = Dictionary::of(context)?.display_name(&Relation::Table(table.clone().into()));
    Ok(format!("publication of table {table} in publication {}", publication.name))
}
