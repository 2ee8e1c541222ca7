//! Follows the columns that the publisher adds, renames or changes the type of.

use wakeline_catalog::{Column, SubscribedTable};
use wakeline_types::Result;
use wakeline_value::Type;

use super::Follower;
use crate::catalog::change_subscribed_table;
use crate::client::{quote_literal, quote_name};
use crate::create_tables::{definition, local_type};
use crate::message::RemoteColumn;
use crate::publisher::FirstValue;

impl Follower<'_> {
    /// `own` is the table's entry if the subscription created the table. Without it, columns are
    /// only added.
    pub(super) fn follow_columns(&mut self, own: Option<&SubscribedTable>) -> Result<()> {
        let remote = self.remote;
        let mut numbers = own.map(|entry| entry.column_numbers.clone()).unwrap_or_default();
        for column in &remote.columns {
            if self.table.column_named(&column.name).is_none() {
                let (number, first) = self.publisher()?.new_column(remote, &column.name)?;
                let earlier = numbers.extract_if(.., |_, each| Some(*each) == number).last();
                match earlier.filter(|(name, _)| self.table.column_named(name).is_some()) {
                    Some((earlier, _)) => {
                        let old = quote_name(&earlier);
                        let new = quote_name(&column.name);
                        self.alter(&format!("RENAME {old} TO {new}"))?;
                    }
                    None => self.add(column, first)?,
                }
                numbers.extend(number.map(|number| (column.name.clone(), number)));
            }
            let local = self.table.column_named(&column.name).map(|(_, local)| local);
            if own.is_some() && local.is_some_and(|local| must_change(local, column)) {
                self.retype(column)?;
            }
        }
        if let Some(entry) = own.filter(|entry| entry.column_numbers != numbers) {
            change_subscribed_table(self.transaction, entry.id, |now| {
                now.column_numbers = numbers
            })?;
        }
        Ok(())
    }

    /// Adds a column, and gives the existing rows the `first` value, since the stream will not.
    fn add(&mut self, column: &RemoteColumn, first: FirstValue) -> Result<()> {
        let name = quote_name(&column.name);
        let remote = self.remote;
        let default = match first {
            FirstValue::Known(value) => value.as_deref().map(quote_literal),
            FirstValue::Unknown => {
                self.warn(
                    format!(
                        "new column {name} of \"{remote}\" is null in the rows that were there"
                    ),
                    "The publisher may have filled it with a default that differs from row to row.",
                );
                None
            }
        };
        let default = default.as_deref().unwrap_or("NULL");
        if self.attempt(&format!("ADD COLUMN {} DEFAULT {default}", definition(column)))?.is_some()
        {
            self.alter(&format!("ADD COLUMN {name} text DEFAULT {default}"))?;
        }
        self.alter(&format!("ALTER {name} DROP DEFAULT"))
    }

    fn retype(&mut self, column: &RemoteColumn) -> Result<()> {
        let name = quote_name(&column.name);
        let (ty, typmod) = local_type(column);
        let remote = self.remote;
        let ty = typmod.format(ty);
        let change = format!("ALTER {name} TYPE {ty}");
        if self.attempt(&change)?.is_none() {
            return Ok(());
        }
        let outcome = match self.attempt(&format!("{change} USING {name}::text::{ty}"))? {
            None => ty,
            Some(_) => self.alter(&format!("ALTER {name} TYPE text")).map(|()| "text".into())?,
        };
        self.warn(
            format!("column {name} of \"{remote}\" is now {outcome}, and old rows keep their text"),
            "The publisher may have computed other values for them.",
        );
        Ok(())
    }
}

/// Whether a column's type must change. A text column holds every value already, and for a type
/// that Wakeline lacks there is no better choice to make.
fn must_change(local: &Column, remote: &RemoteColumn) -> bool {
    let is_known = Type::from_oid(remote.ty).is_some();
    is_known && local.ty != Type::Text && (local.ty, local.typmod) != local_type(remote)
}
