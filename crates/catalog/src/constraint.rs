//! Check constraints and foreign keys, and the stored form of the expressions in a definition.

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;
use wakeline_value::NAME_BYTES_MAX;

use crate::{Address, is_default};

/// Joins names and a suffix with underscores, shortening the longest name until the whole fits.
pub fn derived_name(names: &[&str], suffix: &str) -> String {
    let mut names: Vec<String> = names.iter().map(|name| (*name).to_owned()).collect();
    while names.iter().map(|name| name.len() + 1).sum::<usize>() + suffix.len() > NAME_BYTES_MAX {
        names.iter_mut().max_by_key(|name| name.len()).and_then(String::pop);
    }
    format!("{}_{suffix}", names.join("_"))
}

/// An expression over a table's columns, as SQL text.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Formula {
    pub text: String,
    /// The columns that the text mentions, with the names that they had when it was stored.
    pub columns: Vec<(usize, String)>,
    /// The table's name and the session's time zone when the text was stored. The meaning of the
    /// text may depend on both.
    pub table: String,
    pub time_zone: String,
    /// The other objects that the text names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uses: Vec<Address>,
}

impl Formula {
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        self.columns.iter().map(|(position, _)| *position)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub id: Oid,
    pub name: String,
    #[serde(flatten)]
    pub condition: Formula,
    /// Whether rows from before the constraint may still violate it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub not_valid: bool,
}

/// A foreign key is part of the table that refers, the child. The other table is the parent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub id: Oid,
    pub name: String,
    pub columns: Vec<usize>,
    pub parent: Oid,
    /// For each of `columns`, the parent's column that it must equal.
    pub parent_columns: Vec<usize>,
    /// The parent's primary key or unique index on those columns.
    pub parent_index: Oid,
    /// `MATCH FULL`: a key is either all null or has no null.
    pub matches_full: bool,
    pub on_update: ReferentialAction,
    pub on_delete: ReferentialAction,
    /// The columns that `ON DELETE SET NULL` or `SET DEFAULT` sets. Empty means all of `columns`.
    pub set_on_delete: Vec<usize>,
    pub deferral: Deferral,
    pub not_valid: bool,
}

/// What happens to the children of a parent whose key is deleted or changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReferentialAction {
    #[default]
    NoAction,
    Restrict,
    Cascade,
    SetNull,
    SetDefault,
}

impl ReferentialAction {
    pub fn words(self) -> &'static str {
        match self {
            ReferentialAction::NoAction => "NO ACTION",
            ReferentialAction::Restrict => "RESTRICT",
            ReferentialAction::Cascade => "CASCADE",
            ReferentialAction::SetNull => "SET NULL",
            ReferentialAction::SetDefault => "SET DEFAULT",
        }
    }
}

/// Whether a foreign key's check can wait until the commit, and whether it does unless told not to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deferral {
    #[default]
    NotDeferrable,
    InitiallyImmediate,
    InitiallyDeferred,
}
