//! The columns and keys that a mirror should have, and whether its copy can follow a change of them.
//!
//! A column's position here is its number on the source less one, so a dropped or unpublished column
//! leaves a gap. A description has no numbers, and so only a survey can tell which column is which.

use wakeline_catalog::{
    Column, ColumnDefault, Index, IndexColumn, Mirror, Placement, PrimaryKey, ReplicaIdentity,
    Table, derived_name, shown_type_id,
};
use wakeline_types::Oid;
use wakeline_value::{Style, Type};

use super::rows::append_value;
use super::survey::{Slot, SourceKey, SourceTable, SourceTypes};
use crate::message::{IdentityKind, RemoteRelation};
use crate::publisher::FirstValue;

/// The id of a key that has yet to be given one.
pub(super) const NO_ID: Oid = Oid(0);

const REWRITTEN: &str = "the source has rewritten, truncated or repartitioned it";
const REPUBLISHED: &str = "its place in a publication has changed";
pub(super) const UNEXPLAINED: &str =
    "the source's catalog does not explain a change of its columns";
const RELABELLED: &str = "a label or a field of one of its types has changed";
const REKEYED: &str = "its key has changed";

pub(super) fn mirror(table: &Table) -> &Mirror {
    table.mirror.as_ref().expect("the relay handles only its own tables")
}

pub(super) fn mirror_mut(table: &mut Table) -> &mut Mirror {
    table.mirror.as_mut().expect("the relay handles only its own tables")
}

fn gap() -> Column {
    Column { dropped: true, ..Column::new("", Type::Bool) }
}

fn replica_identity(kind: IdentityKind) -> ReplicaIdentity {
    match kind {
        IdentityKind::PrimaryKey => ReplicaIdentity::Default,
        IdentityKind::Index => ReplicaIdentity::Index(NO_ID),
        IdentityKind::Full => ReplicaIdentity::Full,
        IdentityKind::Nothing => ReplicaIdentity::Nothing,
    }
}

/// Whether `table` has the columns and the replica identity of `relation`, whatever its name.
pub(super) fn is_as_described(table: &Table, relation: &RemoteRelation) -> bool {
    let own = table.live_columns().map(|(position, column)| {
        (&column.name, column.type_id(), column.declared_typmod(), table.identifies(position))
    });
    let described = relation.columns.iter();
    table.replica_identity.letter() == replica_identity(relation.identity).letter()
        && own.eq(described.map(|it| (&it.name, shown_type_id(it.ty), it.typmod, it.identifies)))
}

/// `table` with the columns and the keys that `source` has, ready to be copied.
pub(super) fn as_surveyed(table: &Table, source: &SourceTable, types: &SourceTypes) -> Table {
    let column = |slot: &Slot| {
        let Slot::Published(it) = slot else { return gap() };
        let as_text = mirror(table).text_columns.contains(&it.name);
        Column {
            not_null: it.not_null,
            default: it.default.clone().map(ColumnDefault::Foreign),
            ..types.column(&it.name, (it.ty, it.typmod, Some(&it.declared)), as_text)
        }
    };
    let mut new = Table { columns: source.columns.iter().map(column).collect(), ..table.clone() };
    let is_sent =
        |position: &usize| matches!(source.columns.get(*position), Some(Slot::Published(_)));
    let key_where = |test: fn(&SourceKey) -> bool| source.keys.iter().find(|key| test(key));
    let identity_key = match source.identity {
        IdentityKind::PrimaryKey => key_where(|key| key.is_primary && !key.is_deferrable),
        IdentityKind::Index => key_where(|key| key.is_identity),
        IdentityKind::Full | IdentityKind::Nothing => None,
    };
    let identifies = |position: &usize| {
        source.identity == IdentityKind::Full
            || identity_key.is_some_and(|key| key.positions.contains(position))
    };
    let identity: Vec<usize> =
        (0..source.columns.len()).filter(is_sent).filter(identifies).collect();
    let is_whole = |key: &&SourceKey| key.positions.iter().all(is_sent);
    let primary = key_where(|key| key.is_primary).filter(is_whole);
    let other = identity_key.filter(|key| !key.is_primary).filter(is_whole);
    set_keys(&mut new, primary, other);
    new.replica_identity = replica_identity(source.identity);

    let finds_rows = |key: &SourceKey| {
        !key.is_deferrable
            && (identity.is_empty() || key.positions.iter().all(|it| identity.contains(it)))
    };
    let own = mirror_mut(&mut new);
    own.placement = match primary.is_some_and(finds_rows) && !own.has_long_keys {
        true => Placement::ByPrimaryKey,
        false => Placement::ByHash(identity.clone()),
    };
    (own.identity, own.fingerprint, own.drifts) = (identity, source.fingerprint, source.drifts());
    new
}

/// A key that the table already has keeps its id.
fn set_keys(table: &mut Table, primary: Option<&SourceKey>, identity: Option<&SourceKey>) {
    let id = table.primary_key.as_ref().map_or(NO_ID, |key| key.id);
    table.primary_key = primary.map(|key| PrimaryKey {
        id,
        name: key.name.clone(),
        columns: key.positions.clone(),
        tuning: Default::default(),
    });
    let (id, space) = table.indexes.first().map_or((NO_ID, NO_ID), |index| (index.id, index.space));
    let index = |key: &SourceKey| {
        let columns = key.positions.iter().copied().map(IndexColumn::ascending).collect();
        Index { unique: true, ..Index::new(id, key.name.clone(), space, columns) }
    };
    table.indexes = identity.map(index).into_iter().collect();
}

/// `table` with the columns of `relation`, when no survey agrees with that. A column stays at the
/// position of its namesake where it can, because users' publications refer to positions.
pub(super) fn as_described(table: &Table, relation: &RemoteRelation, types: &SourceTypes) -> Table {
    let (mut columns, mut identity) = (Vec::new(), Vec::new());
    for (sent, remaining) in relation.columns.iter().zip((1..=relation.columns.len()).rev()) {
        let as_text = mirror(table).text_columns.contains(&sent.name);
        let mut column = types.column(&sent.name, (sent.ty, sent.typmod, None), as_text);
        let namesake =
            table.column_named(&sent.name).filter(|(position, _)| *position >= columns.len());
        if let Some((_, old)) = namesake.filter(|(_, old)| old.type_id() == column.type_id()) {
            (column.not_null, column.default) = (old.not_null, old.default.clone());
        }
        let position = namesake.map_or(columns.len(), |(position, _)| position);
        columns.resize(
            position
                .min(wakeline_catalog::MAX_COLUMNS.saturating_sub(remaining))
                .max(columns.len()),
            gap(),
        );
        identity.extend(sent.identifies.then_some(columns.len()));
        columns.push(column);
    }
    let mut new =
        Table { columns, replica_identity: replica_identity(relation.identity), ..table.clone() };
    let is_kept = |position: &usize| {
        new.column_named(&table.columns[*position].name).is_some_and(|(now, _)| now == *position)
    };
    let old_key = table.key_columns();
    let positions = match relation.identity {
        IdentityKind::PrimaryKey if !identity.is_empty() && old_key.len() != identity.len() => {
            identity.clone()
        }
        _ if old_key.iter().all(is_kept) => old_key.to_vec(),
        IdentityKind::PrimaryKey => identity.clone(),
        _ => Vec::new(),
    };
    let name = table
        .primary_key
        .as_ref()
        .map_or_else(|| derived_name(&[&relation.name], "pkey"), |it| it.name.clone());
    let key =
        SourceKey { name, positions, is_primary: true, is_identity: false, is_deferrable: false };
    set_keys(&mut new, Some(&key).filter(|key| !key.positions.is_empty()), None);
    mirror_mut(&mut new).identity = identity;
    new
}

/// What a survey says of a copy.
pub(super) struct Followed {
    /// The definition under which the stored rows are what the source has.
    pub table: Table,
    /// Whether a column has gone while another has come. If a change was streamed meanwhile, its
    /// description cannot tell which of them it had.
    pub is_ambiguous: bool,
}

/// Gives the copy of `old` the columns of `source`, or says why it has to be made again.
pub(super) fn follow(
    old: &Table,
    source: &SourceTable,
    types: &SourceTypes,
) -> Result<Followed, &'static str> {
    let copied = mirror(old);
    if copied.fingerprint.storage != source.fingerprint.storage {
        return Err(REWRITTEN);
    }
    if copied.fingerprint.publications != source.fingerprint.publications {
        return Err(REPUBLISHED);
    }
    let mut new = as_surveyed(old, source, types);
    if new.columns.len() < old.columns.len() {
        return Err(UNEXPLAINED);
    }
    let (mut has_lost, mut has_gained) = (false, false);
    for (position, (column, slot)) in new.columns.iter_mut().zip(&source.columns).enumerate() {
        match (old.columns.get(position), slot) {
            (Some(was), Slot::Published(_)) if was.dropped => return Err(UNEXPLAINED),
            (Some(was), Slot::Published(_)) => keep_values(was, column)?,
            (Some(was), _) => has_lost |= !was.dropped,
            (None, Slot::Published(added)) => {
                column.missing = first_value(column.ty, &added.first_value)?;
                has_gained = true;
            }
            // This column was both added and dropped since the copy last followed the table.
            (None, Slot::Dropped) => (has_lost, has_gained) = (true, true),
            (None, Slot::Unpublished) => {}
        }
    }
    let identity = &mirror(&new).identity;
    let finds_rows = match &copied.placement {
        Placement::ByPrimaryKey => {
            mirror(&new).placement == Placement::ByPrimaryKey
                && new.key_columns() == old.key_columns()
        }
        Placement::ByHash(hashed) => {
            hashed.iter().all(|it| identity.contains(it))
                && hashed.is_empty() == identity.is_empty()
        }
    };
    if !finds_rows {
        return Err(REKEYED);
    }
    mirror_mut(&mut new).placement = copied.placement.clone();
    Ok(Followed { table: new, is_ambiguous: has_lost && has_gained })
}

/// Fails unless the stored values of `was` are those of `column` too.
fn keep_values(was: &Column, column: &mut Column) -> Result<(), &'static str> {
    let is_text = |column: &Column| {
        matches!(column.ty, Type::Text | Type::Varchar) && column.foreign.is_none()
    };
    if (was.ty, was.type_id()) != (column.ty, column.type_id())
        && !(is_text(was) && is_text(column))
    {
        return Err(UNEXPLAINED);
    }
    if let Some((earlier, now)) = was.foreign.as_ref().zip(column.foreign.as_ref())
        && !earlier.all().all(|ty| now.find(ty.id).is_some_and(|now| now.extends(ty)))
    {
        return Err(RELABELLED);
    }
    column.missing.clone_from(&was.missing);
    Ok(())
}

fn first_value(ty: Type, value: &FirstValue) -> Result<Option<Vec<u8>>, &'static str> {
    let FirstValue::Known(text) = value else { return Err(UNEXPLAINED) };
    let stored = |text: &String| {
        let mut bytes = Vec::new();
        append_value(ty, text, &Style::default(), &mut bytes)
            .map(|()| bytes)
            .map_err(|_| UNEXPLAINED)
    };
    text.as_ref().map(stored).transpose()
}
