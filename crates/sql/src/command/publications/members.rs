//! Changing which tables and schemas a publication names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wakeline_catalog::{PUBLIC_ID, Publication, PublishedSchema, PublishedTable, Table};
use wakeline_engine::{LockMode, undefined_schema};
use wakeline_types::{Error, Oid, Result, SqlState};

use crate::ast::{Name, PublicationObjects, PublicationTable, QualifiedName};
use crate::bind::{existing_table, row_filter};
use crate::context::Context;
use crate::dictionary::{Dictionary, INFORMATION_SCHEMA, PG_CATALOG, Relation};

/// Removes dropped tables and schemas from the publication. `DROP` leaves them listed, so that it
/// does not have to lock publications.
pub fn forget_dropped(context: &Context, publication: &mut Publication) -> Result<()> {
    context.transaction()?.catalog(|catalog| {
        let exists = |id| id == PUBLIC_ID || catalog.object(id).is_some();
        publication.tables.iter_mut().for_each(|all| all.retain(|member| exists(member.table)));
        publication.schemas.retain(|each| exists(each.schema));
    });
    Ok(())
}

pub fn add(context: &Context, into: &mut Publication, objects: &PublicationObjects) -> Result<()> {
    require_not_all(into, objects)?;
    let transaction = context.transaction()?;
    let schemas = schemas(context, objects)?;
    if !schemas.is_empty() {
        context.require_superuser("to publish all tables in a schema")?;
    }
    if !schemas.is_empty() && into.members().iter().any(|member| member.columns.is_some()) {
        return Err(invalid(format!("cannot add schema to publication \"{}\"", into.name)).detail(
            "Schemas cannot be added if any tables that specify a column list are already part \
             of the publication.",
        ));
    }
    let mut members = into.members().to_vec();
    for (table, written) in tables(context, objects)?.into_values() {
        if written.columns.is_some() && !(schemas.is_empty() && into.schemas.is_empty()) {
            return Err(invalid(format!(
                "cannot use column list for relation \"{}.{}\" in publication \"{}\"",
                table.schema, table.name, into.name
            ))
            .detail(
                "Column lists cannot be specified in publications containing FOR TABLES IN SCHEMA \
                 elements.",
            ));
        }
        let filter = written.filter.as_ref().map(|each| row_filter(context, &table, each));
        let filter = filter.transpose()?;
        if into.member(table.id).is_some() {
            return Err(already_member("relation", &table.name, into));
        }
        let columns = written.columns.as_ref().map(|names| positions(&table, names)).transpose()?;
        let id = transaction.new_id()?;
        members.push(Arc::new(PublishedTable { id, table: table.id, columns, filter }));
    }
    members.sort_by_key(|member| member.table);
    into.tables = Some(members);
    for (schema, name) in schemas {
        if name == PG_CATALOG || name == INFORMATION_SCHEMA {
            return Err(invalid(format!("cannot add schema \"{name}\" to publication"))
                .detail("This operation is not supported for system schemas."));
        }
        if into.schemas.iter().any(|each| each.schema == schema) {
            return Err(already_member("schema", &name, into));
        }
        into.schemas.push(PublishedSchema { id: transaction.new_id()?, schema });
    }
    Ok(())
}

pub fn set(context: &Context, of: &mut Publication, objects: &PublicationObjects) -> Result<()> {
    require_not_all(of, objects)?;
    of.tables = Some(Vec::new());
    of.schemas = Vec::new();
    add(context, of, objects)
}

pub fn remove(
    context: &Context,
    from: &mut Publication,
    objects: &PublicationObjects,
) -> Result<()> {
    require_not_all(from, objects)?;
    let tables = tables(context, objects)?;
    for (table, written) in tables.values() {
        let (code, message) = if written.columns.is_some() {
            let message = "column list must not be specified in ALTER PUBLICATION ... DROP";
            (SqlState::SYNTAX_ERROR, message.to_owned())
        } else if from.member(table.id).is_none() {
            let message = format!("relation \"{}\" is not part of the publication", table.name);
            (SqlState::UNDEFINED_OBJECT, message)
        } else if written.filter.is_some() {
            let message = "cannot use a WHERE clause when removing a table from a publication";
            (SqlState::SYNTAX_ERROR, message.to_owned())
        } else {
            continue;
        };
        return Err(Error::new(code, message));
    }
    from.tables.iter_mut().for_each(|all| all.retain(|member| !tables.contains_key(&member.table)));
    for (schema, name) in schemas(context, objects)? {
        if from.schemas.extract_if(.., |each| each.schema == schema).count() == 0 {
            let message = format!("tables from schema \"{name}\" are not part of the publication");
            return Err(Error::new(SqlState::UNDEFINED_OBJECT, message));
        }
    }
    Ok(())
}

/// Answers a change to the tables of a publication that stands for one on a relay's source. Connectors
/// send these at each start, so one that would change nothing gets the answer that the source gives.
pub fn confirm_relayed(
    context: &Context,
    publication: &Publication,
    objects: &PublicationObjects,
    replaces: bool,
) -> Result<()> {
    let subscription = publication.relayed.map(|it| it.subscription).unwrap_or_default();
    let mut members = context.catalog(|catalog| catalog.mirrors(subscription));
    let place = |table: &Table| table.mirror.as_ref()?.place_in(&publication.name).cloned();
    members.retain(|table| place(table).is_some());
    let mut named = BTreeSet::new();
    let mut is_same = replaces && objects.schemas.is_empty();
    for written in &objects.tables {
        let table = existing_table(context, &written.name, LockMode::AccessShare)?;
        let partitions = table.mirror.as_ref().and_then(|it| it.partitions.as_deref());
        let is_named = |member: &&Arc<Table>| {
            let source_id = member.mirror.as_ref().and_then(|it| it.source_id);
            member.id == table.id
                || partitions.zip(source_id).is_some_and(|(all, id)| all.contains(&id))
        };
        let matching: Vec<_> = members.iter().filter(is_named).collect();
        if !replaces && !matching.is_empty() {
            return Err(already_member("relation", &table.name, publication));
        }
        let is_filtered = |it: &&Arc<Table>| place(it).is_some_and(|it| it.filter_text.is_some());
        is_same &= !matching.is_empty() && !matching.iter().any(is_filtered);
        is_same &= written.filter.is_none() && written.columns.is_none();
        named.extend(matching.iter().map(|it| it.id));
    }
    if is_same && named.len() == members.len() {
        Ok(())
    } else {
        Err(publication.read_only_error())
    }
}

fn invalid(message: String) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

fn already_member(noun: &str, name: &str, of: &Publication) -> Error {
    let message = format!("{noun} \"{name}\" is already member of publication \"{}\"", of.name);
    Error::new(SqlState::DUPLICATE_OBJECT, message)
}

fn require_not_all(publication: &Publication, objects: &PublicationObjects) -> Result<()> {
    if publication.tables.is_some() {
        return Ok(());
    }
    if !publication.is_for_all_tables() {
        return Err(publication.read_only_error());
    }
    let message = format!("publication \"{}\" is defined as FOR ALL TABLES", publication.name);
    let what = if objects.schemas.is_empty() { "Tables" } else { "Schemas" };
    Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail(format!("{what} cannot be added to or dropped from FOR ALL TABLES publications.")))
}

type Tables<'a> = BTreeMap<Oid, (Arc<Table>, &'a PublicationTable)>;

/// Resolves the tables, and locks them against changes to their columns. Writers are not blocked.
fn tables<'a>(context: &Context, objects: &'a PublicationObjects) -> Result<Tables<'a>> {
    let mut tables = Tables::new();
    for written in &objects.tables {
        let table = publishable(context, &written.name)?;
        let Some((table, earlier)) = tables.insert(table.id, (table, written)) else { continue };
        let what = if earlier.filter.is_some() || written.filter.is_some() {
            "WHERE clauses"
        } else if earlier.columns.is_some() || written.columns.is_some() {
            "column lists"
        } else {
            continue;
        };
        let message = format!("conflicting or redundant {what} for table \"{}\"", table.name);
        return Err(Error::new(SqlState::DUPLICATE_OBJECT, message));
    }
    Ok(tables)
}

fn publishable(context: &Context, name: &QualifiedName) -> Result<Arc<Table>> {
    let kind = match Dictionary::of(context)?.relation_named(name.schema.as_deref(), &name.name) {
        Some(Relation::Sequence(_)) => "sequences",
        Some(Relation::View(_)) => "views",
        Some(Relation::System(_)) => "system tables",
        Some(Relation::Table(table)) if table.is_mirrored_parent() => {
            return Err(Error::unsupported("publishing a partitioned table anew on a relay")
                .hint("Name its partitions, or use a publication of the source."));
        }
        Some(Relation::Table(table)) if !table.is_streamed() => "temporary and unlogged tables",
        _ => return existing_table(context, name, LockMode::ShareUpdateExclusive),
    };
    Err(invalid(format!("cannot add relation \"{}\" to publication", name.name))
        .detail(format!("This operation is not supported for {kind}.")))
}

fn positions(table: &Table, names: &[Name]) -> Result<Vec<usize>> {
    let mut positions = BTreeSet::new();
    for Name { text: name, .. } in names {
        let Some((position, _)) = table.column_named(name) else {
            let message =
                format!("column \"{name}\" of relation \"{}\" does not exist", table.name);
            return Err(Error::new(SqlState::UNDEFINED_COLUMN, message));
        };
        if !positions.insert(position) {
            let message = format!("duplicate column \"{name}\" in publication column list");
            return Err(Error::new(SqlState::DUPLICATE_OBJECT, message));
        }
    }
    Ok(positions.into_iter().collect())
}

/// Resolves the schemas, and returns their names by id.
fn schemas(context: &Context, objects: &PublicationObjects) -> Result<BTreeMap<Oid, String>> {
    let dictionary = Dictionary::of(context)?;
    let find = |name: &Option<String>| {
        let name = name.clone().or_else(|| dictionary.search_path(false).into_iter().next());
        let name = name.ok_or_else(|| {
            let message = "no schema has been selected for CURRENT_SCHEMA";
            Error::new(SqlState::INVALID_SCHEMA_NAME, message)
        })?;
        Ok((dictionary.schema_id(&name).ok_or_else(|| undefined_schema(&name))?, name))
    };
    objects.schemas.iter().map(find).collect()
}
