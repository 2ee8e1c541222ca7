//! Mirrors: the tables that stand for a source's tables on a relay.
//!
//! A mirror's definition always describes the changes that the source sends at that point of the log.
//! Its rows are only a copy, which may be missing or out of date, as its [`CopyState`] says.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, Result, SqlState};

use crate::{Filter, Handle, Object, Publication, Subscription, Table, View};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Mirror {
    pub subscription: Oid,
    /// The table's id on the source. A table that an earlier release made has none until it is
    /// recognised by its name.
    pub source_id: Option<Oid>,
    /// The positions of the columns in the source's replica identity.
    pub identity: Vec<usize>,
    pub state: CopyState,
    pub placement: Placement,
    /// What the source's catalog said when the copy was made.
    pub fingerprint: Fingerprint,
    /// The source's transaction that last described the table, until a comparison has seen it.
    pub unseen_xid: Option<u32>,
    pub publications: Vec<PublishedIn>,
    /// Whether the source sends only some kinds of change, so that the copy drifts.
    pub drifts: bool,
    /// For the parent of published partitions, their ids on the source. It has no rows of its own.
    pub partitions: Option<Vec<Oid>>,
    /// The columns that are kept as text, because they have had a value that their type here lacks.
    pub text_columns: Vec<String>,
    /// Whether a primary key has been too long to be a row's key here.
    pub has_long_keys: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    Current,
    /// The copy is kept up to date, but is not read until a comparison with the source confirms it.
    #[default]
    Unconfirmed,
    /// The table must be copied again for this reason. Until then it has no rows.
    Stale(String),
}

/// How a row of the copy gets its key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    #[default]
    ByPrimaryKey,
    /// The key begins with a hash of the values at these positions, so that an old row can be found
    /// in a table whose key is missing, deferrable or not sent. The table's keys are then only shown.
    ByHash(Vec<usize>),
}

/// Checksums of the facts whose change means that rows may have changed with no message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The files that hold the rows, of every partition.
    pub storage: u32,
    pub publications: u32,
}

/// A mirror's place in one of the source's publications.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PublishedIn {
    pub publication: String,
    /// A checksum of the source's catalog rows that put the table there.
    pub fingerprint: u32,
    /// The row filter as the source prints it.
    pub filter_text: Option<String>,
    /// The same, if it can be evaluated here.
    pub filter: Option<Filter>,
    /// Whether every change is sent, since the source has selected them for this publication alone,
    /// or since the relay cannot tell which publication they were in.
    pub takes_all: bool,
}

/// Marks a publication that stands for one of the source's. Its tables are the mirrors that name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayedPublication {
    pub subscription: Oid,
    pub is_for_all_tables: bool,
}

impl CopyState {
    pub fn is_stale(&self) -> bool {
        matches!(self, CopyState::Stale(_))
    }

    pub fn name(&self) -> &'static str {
        match self {
            CopyState::Current => "current",
            CopyState::Unconfirmed => "unconfirmed",
            CopyState::Stale(_) => "stale",
        }
    }

    /// Why the copy cannot be read, if it cannot.
    pub fn reason(&self) -> Option<&str> {
        match self {
            CopyState::Current => None,
            CopyState::Unconfirmed => {
                Some("it has not yet been compared with the source's catalog")
            }
            CopyState::Stale(reason) => Some(reason),
        }
    }
}

impl PublishedIn {
    /// The place of a table of which it is not known whether, or how, the publication has it.
    pub fn unsure(publication: &str) -> PublishedIn {
        PublishedIn {
            publication: publication.to_owned(),
            takes_all: true,
            ..PublishedIn::default()
        }
    }
}

impl Mirror {
    pub fn place_in(&self, publication: &str) -> Option<&PublishedIn> {
        self.publications.iter().find(|place| place.publication == publication)
    }

    /// A publication whose filter cannot be evaluated here, although the source also sends rows
    /// outside that filter.
    pub fn unenforced_filter(&self) -> Option<&PublishedIn> {
        self.publications.iter().find(|place| {
            let differs = |other: &PublishedIn| other.filter_text != place.filter_text;
            place.filter_text.is_some()
                && place.filter.is_none()
                && self.publications.iter().any(differs)
        })
    }
}

impl Table {
    /// Fails unless a first copy may read the table's rows. Only a relay's primary can refresh a copy
    /// that drifts, so a standby never serves one.
    pub fn require_current(&self, is_standby: bool) -> Result<()> {
        let Some(mirror) = &self.mirror else { return Ok(()) };
        let (reason, hint) = match mirror.state.reason() {
            Some(reason) => (reason, "Try again when \"wakeline status\" shows it as current."),
            None if is_standby && mirror.drifts => {
                ("its publications leave out a kind of change", "Read it on the relay's primary.")
            }
            None => return Ok(()),
        };
        let Table { schema, name, .. } = self;
        let message =
            format!("the relay's copy of table \"{schema}.{name}\" cannot be read: {reason}");
        Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint))
    }

    /// The error for a change to a mirror, or to its rows.
    pub fn read_only_error(&self) -> Error {
        let message =
            format!("table \"{}\" mirrors the relay's source, and is read-only", self.name);
        Error::new(SqlState::WRONG_OBJECT_TYPE, message).hint("Make the change on the source.")
    }
}

impl Publication {
    /// The error for a change to a relayed publication.
    pub fn read_only_error(&self) -> Error {
        let message = format!("publication \"{}\" mirrors the relay's source", self.name);
        Error::new(SqlState::WRONG_OBJECT_TYPE, message)
            .hint("Change it on the source, or create another publication here.")
    }
}

impl View<'_> {
    pub fn mirror_of(&self, subscription: Oid, source_id: Oid) -> Option<Arc<Table>> {
        self.find(Handle::Mirror { subscription, source_id })?.into_table()
    }

    /// The mirrors that a subscription keeps, in order of creation.
    pub fn mirrors(&self, subscription: Oid) -> Vec<Arc<Table>> {
        let related = self.candidates([subscription]).into_iter().filter_map(Object::into_table);
        related
            .filter(|it| it.mirror.as_ref().is_some_and(|it| it.subscription == subscription))
            .collect()
    }

    /// The subscription by which `database` relays a source.
    pub fn relay_in(&self, database: Oid) -> Option<Arc<Subscription>> {
        let related = self.candidates([database]).into_iter();
        related.filter_map(Object::into_subscription).find(|it| it.options.relay)
    }
}
