//! Follows the publisher's replica identity. Otherwise rows would be found slowly, consumers would
//! be sent no keys, and an outdated key would reject rows.

use std::collections::BTreeSet;

use wakeline_catalog::ReplicaIdentity;
use wakeline_types::{Result, SqlState};

use super::Follower;
use crate::client::quote_name;
use crate::message::IdentityKind;
use crate::publisher::{RemoteTable, list};

impl Follower<'_> {
    /// `REPLICA IDENTITY FULL` is never removed, since it may have been set locally for consumers.
    pub(super) fn follow_identity(&mut self) -> Result<()> {
        let is_full = self.table.replica_identity == ReplicaIdentity::Full;
        match self.remote.identity {
            IdentityKind::Full if !is_full => self.set_identity("FULL"),
            IdentityKind::PrimaryKey => {
                if !self.is_identity(self.table.key_columns().iter().copied()) {
                    self.replace_primary_key()?;
                }
                match self.table.replica_identity {
                    ReplicaIdentity::Default | ReplicaIdentity::Full => Ok(()),
                    _ => self.set_identity("DEFAULT"),
                }
            }
            IdentityKind::Index if !is_full => {
                let all = self.table.live_columns().map(|(at, _)| at);
                match self.is_identity(all.filter(|at| self.table.identifies(*at))) {
                    true => Ok(()),
                    false => self.replace_index(),
                }
            }
            _ => Ok(()),
        }
    }

    fn wanted(&self) -> BTreeSet<&String> {
        self.remote.columns.iter().filter(|it| it.identifies).map(|it| &it.name).collect()
    }

    fn is_identity(&self, positions: impl Iterator<Item = usize>) -> bool {
        self.wanted() == positions.map(|at| &self.table.columns[at].name).collect()
    }

    /// The key's columns in order, if the publisher's catalog agrees with the stream. The stream
    /// alone is not enough: it omits unpublished key columns, and the remaining ones are not
    /// unique.
    fn confirmed(&mut self, key: fn(RemoteTable) -> Vec<String>) -> Result<Option<Vec<String>>> {
        let remote = self.remote;
        if self.wanted().is_empty() {
            return Ok(None);
        }
        let columns = match self.publisher()?.table(&remote.schema, &remote.name) {
            Err(error) if error.code == SqlState::UNDEFINED_OBJECT => return Ok(None),
            table => key(table?),
        };
        Ok(Some(columns).filter(|columns| self.wanted() == columns.iter().collect()))
    }

    fn replace_primary_key(&mut self) -> Result<()> {
        let columns = self.confirmed(|table| table.primary_key)?;
        if let Some(old) = self.table.primary_key.as_ref().map(|key| quote_name(&key.name)) {
            self.alter(&format!("DROP CONSTRAINT {old}"))?;
        }
        let Some(columns) = columns else { return Ok(()) };
        self.add_key(&format!("ADD PRIMARY KEY ({})", list(&columns, quote_name))).map(drop)
    }

    fn replace_index(&mut self) -> Result<()> {
        let Some(columns) = self.confirmed(|table| table.identity_index)? else { return Ok(()) };
        let not_null = list(&columns, |name| format!("ALTER {} SET NOT NULL", quote_name(name)));
        let before = self.table.clone();
        if !self.add_key(&format!("{not_null}, ADD UNIQUE ({})", list(&columns, quote_name)))? {
            return Ok(());
        }
        let mut indexes = self.table.indexes.iter();
        let made = indexes.find(|index| before.indexes.iter().all(|old| old.id != index.id));
        made.map(|index| format!("USING INDEX {}", quote_name(&index.name)))
            .map_or(Ok(()), |identity| self.set_identity(&identity))
    }

    /// Returns whether the existing rows allowed the key to be added.
    fn add_key(&mut self, action: &str) -> Result<bool> {
        let Some(refusal) = self.attempt(action)? else { return Ok(true) };
        let message = format!("table \"{}\" cannot take the publisher's key", self.remote);
        self.warn(message, &refusal.message);
        Ok(false)
    }

    /// Also drops the old identity index, since the stream would not say when the publisher drops
    /// its own.
    fn set_identity(&mut self, identity: &str) -> Result<()> {
        let table = self.table.clone();
        let old = self.table.identity_index();
        self.alter(&format!("REPLICA IDENTITY {identity}"))?;
        match table.indexes.iter().find(|index| Some(index.id) == old && index.constraint) {
            Some(index) => self.alter(&format!("DROP CONSTRAINT {}", quote_name(&index.name))),
            None => Ok(()),
        }
    }
}
