//! The notices that the options `wakeline_ddl` and `wakeline_sequences` add to the stream.

use std::collections::HashSet;
use std::sync::Arc;

use wakeline_catalog::{Object, Publication, Selection, Table, View};
use wakeline_types::{Oid, Result};

use super::PgOutput;
use super::messages::compose;
use crate::buffer::Buffer;
use crate::definitions::{
    NOTICE_TAG, Notice, SequenceDefinition, TableDefinition, is_covered, is_published,
    published_sequences,
};
use crate::plugin::Emit;
use crate::{Context, Edition, Event};

/// The ids of the published sequences, and the edition of the catalog that they were found in.
pub(super) type PublishedSequences = Option<(Edition, HashSet<Oid>)>;

impl PgOutput {
    /// Sends the notice, if any, for an [`Event::Schema`] or an [`Event::Sequence`].
    pub(super) fn notify(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let publications = self.relations.publications(context);
        let (notice, transactional) = match event {
            Event::Schema { old, new } => (schema_notice(context, publications, old, new)?, true),
            Event::Sequence { transactional, sequence, reserved } => {
                self.sequences.take_if(|(edition, _)| *edition != context.edition);
                let (_, published) = self.sequences.get_or_insert_with(|| {
                    let all = published_sequences(context.catalog, context.database, publications);
                    (context.edition, all.iter().map(|sequence| sequence.id).collect())
                });
                let moved = || Notice::Sequence(SequenceDefinition::of(sequence, Some(reserved)));
                (published.contains(&sequence.id).then(moved), transactional)
            }
            _ => return Ok(()),
        };
        let Some(notice) = notice else { return Ok(()) };
        if transactional {
            self.framing.open(context.transaction, emit)?;
        }
        let json = crate::definitions::to_json(&notice);
        let xid = self.framing.streamed_xid(context);
        compose!(&mut self.framing.message; NOTICE_TAG, xid, json.as_bytes()).send(emit)
    }
}

fn schema_notice(
    context: &Context<'_>,
    publications: &[Arc<Publication>],
    old: Option<&Object>,
    new: Option<&Object>,
) -> Result<Option<Notice>> {
    let covered = |object| is_covered(context.catalog, publications, object);
    let published = |object| is_published(context.catalog, publications, object);
    let define = |sequence| SequenceDefinition::of(sequence, None);
    Ok(match (old, new) {
        (None, Some(it @ Object::Sequence(created))) => {
            covered(it).then(|| Notice::Sequence(define(created)))
        }
        (Some(it @ Object::Sequence(dropped)), None) => {
            covered(it).then(|| Notice::SequenceDropped(define(dropped)))
        }
        (Some(Object::Sequence(old)), Some(it @ Object::Sequence(new))) => {
            let (old, new) = (define(old), define(new));
            (old != new && published(it)).then_some(Notice::SequenceChanged { old, new })
        }
        (Some(it @ Object::Type(old)), new) => {
            let notice =
                || Notice::Type { old: old.clone(), new: new.cloned().and_then(Object::into_type) };
            published(it).then(notice)
        }
        (_, Some(Object::Publication(changed))) => {
            publications.iter().any(|each| each.id == changed.id).then_some(Notice::Publication)
        }
        _ => {
            let [old, new] = [old, new].map(|object| object.cloned().and_then(Object::into_table));
            table_notice(context.catalog, publications, old.as_deref(), new.as_deref())?
        }
    })
}

fn table_notice(
    catalog: View<'_>,
    publications: &[Arc<Publication>],
    old: Option<&Table>,
    new: Option<&Table>,
) -> Result<Option<Notice>> {
    let is_moved = old.zip(new).is_some_and(|(old, new)| old.space != new.space);
    let mut recomputed = is_moved && new.is_some_and(|new| new.rewritten && new.recomputed);
    let mut define = |table: Option<&Table>| {
        let Some(table) = table else { return Ok(None) };
        let selection = Selection::of(catalog, publications, table)?;
        recomputed &= selection.as_ref().is_some_and(|selection| selection.actions.insert);
        TableDefinition::of(catalog, publications, table).map(|it| it.map(Box::new))
    };
    let old = define(old)?;
    let new = define(new)?;
    Ok((old != new || recomputed).then_some(Notice::Table { old, new, recomputed }))
}
