//! Compares the mirrors with the source: with a description from the stream, or with a whole survey.
//!
//! A survey shows the source's present, and the stream its past. So a description alone decides how
//! changes are sent, and a survey decides only whether the copy is still right.

use std::sync::Arc;

use wakeline_catalog::{CopyState, Mirror, PublishedIn, Table};
use wakeline_types::{Oid, Result};

use super::editor::{Editor, mark_stale};
use super::shape::{
    Followed, UNEXPLAINED, as_described, as_surveyed, follow, is_as_described, mirror, mirror_mut,
};
use super::survey::{SourceTable, SourceTypes, Survey};
use crate::message::{RemoteRelation, RemoteXid};

const UNPUBLISHED: &str = "the source no longer publishes it";

/// A Relation message, and what is known of the source when the first change follows it.
pub(super) struct Description<'a> {
    pub source_id: Oid,
    pub relation: &'a RemoteRelation,
    pub xid: RemoteXid,
    /// A survey that has seen that transaction, if one could be had in time.
    pub survey: Option<&'a Survey>,
    pub types: &'a SourceTypes,
}

impl Editor<'_> {
    /// Gives a mirror the definition in which the following changes are sent.
    pub fn follow_description(&mut self, description: &Description<'_>) -> Result<Arc<Table>> {
        let Description { source_id, relation, xid, survey, types } = *description;
        let old = self.mirror_for(source_id, &relation.schema, &relation.name)?;
        let source = survey.and_then(|survey| survey.published(source_id));
        let is_unchanged = is_as_described(&old, relation) && !old.is_mirrored_parent();
        let followed = match (survey, source) {
            _ if mirror(&old).state.is_stale() => Err(UNEXPLAINED),
            (None, _) if is_unchanged => Ok((old.clone(), CopyState::Unconfirmed)),
            (None, _) => Err(UNEXPLAINED),
            (Some(_), None) => Err(UNPUBLISHED),
            (Some(_), Some(source)) => match follow(&old, source, types) {
                Ok(Followed { is_ambiguous: true, .. }) => Err(UNEXPLAINED),
                Ok(Followed { table, .. }) if is_as_described(&table, relation) => {
                    Ok((table, CopyState::Current))
                }
                // The source has changed the table again since, which the stream has yet to reach.
                Ok(_) if is_unchanged => Ok((old.clone(), CopyState::Current)),
                Ok(_) => Err(UNEXPLAINED),
                Err(reason) => Err(reason),
            },
        };
        let surveyed = source.map(|source| as_surveyed(&old, source, types));
        let mut new = match followed {
            Ok((mut table, state)) => {
                mirror_mut(&mut table).state = state;
                table
            }
            Err(reason) => {
                let mut table = match surveyed.clone().filter(|it| is_as_described(it, relation)) {
                    Some(surveyed) => surveyed,
                    None if is_unchanged => old.clone(),
                    None => as_described(&old, relation, types),
                };
                mark_stale(&mut table, reason);
                table
            }
        };
        let present = surveyed.zip(source).map(|(table, source)| self.places_of(&table, source));
        let places = self.places_in_the_past(&new, survey.map(|_| present.unwrap_or_default()))?;
        let own = mirror_mut(&mut new);
        (own.publications, own.partitions, own.unseen_xid) =
            (places, None, survey.is_none().then_some(xid.0));
        self.save(new)
    }

    /// The publications that a change to `table` may have been in, given its `present` places on the
    /// source. One whose place has changed at some unknown time is sent every change.
    fn places_in_the_past(
        &self,
        table: &Table,
        present: Option<Vec<PublishedIn>>,
    ) -> Result<Vec<PublishedIn>> {
        let names = &self.subscription.publications;
        let mut places = Vec::new();
        for (name, present) in names.iter().filter_map(|name| Some((name, present.as_ref()?))) {
            let now = present.iter().find(|place| place.publication == *name);
            places.extend(match (mirror(table).place_in(name), now) {
                (None, None) => None,
                (Some(before), Some(now))
                    if before.fingerprint == now.fingerprint
                        && before.filter.as_ref().map_or(Ok(true), |it| it.fits(table))? =>
                {
                    Some(before.clone())
                }
                _ => Some(PublishedIn::unsure(name)),
            });
        }
        if places.is_empty() {
            places.extend(names.iter().map(|name| PublishedIn::unsure(name)));
        }
        Ok(places)
    }

    /// Keeps readers from the parents of partitions until a survey has listed those again. Returns
    /// their ids on the source.
    pub fn unconfirm_parents(&mut self, xid: RemoteXid) -> Result<Vec<Oid>> {
        let parents = self.mirrors().into_iter().filter(|table| table.is_mirrored_parent());
        let mut ids = Vec::new();
        for mut parent in parents.map(Arc::unwrap_or_clone) {
            let own = mirror_mut(&mut parent);
            (own.state, own.unseen_xid) = (CopyState::Unconfirmed, Some(xid.0));
            ids.extend(own.source_id);
            self.save(parent)?;
        }
        Ok(ids)
    }

    /// Makes the mirrors what `survey` shows. The stream must have reached the survey's position.
    ///
    /// A table is left alone if it has been described or copied since the survey, which `is_newer` tells
    /// by its id on the source. Returns whether no table was.
    pub fn follow_survey(
        &mut self,
        survey: &Survey,
        is_newer: impl Fn(Oid) -> bool,
    ) -> Result<bool> {
        let catalog = &survey.catalog;
        self.save_publications(&catalog.publications)?;
        let is_ahead = |table: &Table| {
            let own = mirror(table);
            own.source_id.is_some_and(&is_newer)
                || own.unseen_xid.is_some_and(|xid| !survey.sees(RemoteXid(xid)))
        };
        let (ahead, others): (Vec<_>, Vec<_>) =
            self.mirrors().into_iter().partition(|it| is_ahead(it));
        for table in others {
            let is_namesake =
                |it: &SourceTable| (&it.schema, &it.name) == (&table.schema, &table.name);
            let exists = match mirror(&table).source_id {
                Some(id) => catalog.tables.contains_key(&id),
                None => catalog.tables.values().any(is_namesake),
            };
            if !exists {
                self.remove(table.id)?;
            }
        }
        for (id, source) in &catalog.tables {
            let is_in_the_way = |it: &Arc<Table>| {
                mirror(it).source_id == Some(*id)
                    || (&it.schema, &it.name) == (&source.schema, &source.name)
            };
            if !ahead.iter().any(is_in_the_way) {
                self.follow_table(*id, source, &catalog.types)?;
            }
        }
        Ok(ahead.is_empty())
    }

    fn follow_table(&mut self, id: Oid, source: &SourceTable, types: &SourceTypes) -> Result<()> {
        let old = self.mirror_for(id, &source.schema, &source.name)?;
        let was_confirmed = mirror(&old).state == CopyState::Current;
        let followed = match follow(&old, source, types) {
            _ if source.is_parent() => Ok(as_surveyed(&old, source, types)),
            _ if old.is_mirrored_parent() || mirror(&old).state.is_stale() => {
                Err("it has not been copied yet")
            }
            Ok(Followed { is_ambiguous: true, .. }) if !was_confirmed => Err(UNEXPLAINED),
            followed => followed.map(|followed| followed.table),
        };
        let mut new = match followed {
            Ok(mut table) => {
                mirror_mut(&mut table).state = CopyState::Current;
                table
            }
            Err(reason) => {
                let mut table = as_surveyed(&old, source, types);
                mark_stale(&mut table, reason);
                table
            }
        };
        // A table that was published as itself still has its rows.
        if source.is_parent() && !old.is_mirrored_parent() {
            new.space = self.transaction.new_id()?;
        }
        let places = self.places_of(&new, source);
        let own = mirror_mut(&mut new);
        (own.publications, own.unseen_xid) = (places, None);
        own.partitions = source.is_parent().then(|| source.leaves.clone());
        self.save(new).map(drop)
    }

    /// Has the chosen copies made again. A parent of partitions has no rows to copy.
    pub fn make_stale(&mut self, reason: &str, is_chosen: fn(&Mirror) -> bool) -> Result<()> {
        let mut tables = self.mirrors();
        tables.retain(|table| is_chosen(mirror(table)) && !table.is_mirrored_parent());
        for mut table in tables.into_iter().map(Arc::unwrap_or_clone) {
            mark_stale(&mut table, reason);
            self.save(table)?;
        }
        Ok(())
    }

    /// What keeps the relay from giving each publication's consumers exactly its changes.
    pub fn conflicts(&self, survey: &Survey) -> Vec<String> {
        let unenforced = self.mirrors().into_iter().filter_map(|table| {
            let place = mirror(&table).unenforced_filter()?;
            Some(format!(
                "The filter of publication \"{}\" on \"{}\" cannot be evaluated here, so its consumers \
                 would get the rows of the other publications too. Give it a relay of its own.",
                place.publication, table.name
            ))
        });
        let exists =
            |name: &&String| survey.catalog.publications.iter().any(|it| it.name == **name);
        let dropped = self.subscription.publications.iter().filter(|name| !exists(name));
        let dropped = dropped.map(|name| format!("The source has no publication \"{name}\"."));
        survey.catalog.conflicts.iter().cloned().chain(unenforced).chain(dropped).collect()
    }
}
