//! The value types of the settings that take one of a fixed set of words.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Result};
use wakeline_value::{ByteaForm, IntervalForm};

use crate::kind::{Choice, Kind, Words, booleans};

/// What the log may be used for. Each level allows everything that the previous level allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WalLevel {
    Replica,
    #[default]
    Logical,
}

impl Words for WalLevel {
    const WORDS: &[(&str, Self)] = &[("replica", Self::Replica), ("logical", Self::Logical)];
    const SYNONYMS: &[(&str, Self)] = &[("archive", Self::Replica), ("hot_standby", Self::Replica)];
    const UNSUPPORTED: &[&str] = &["minimal"];
}

impl Words for ByteaForm {
    const WORDS: &[(&str, Self)] = &[("escape", Self::Escape), ("hex", Self::Hex)];
}

impl Words for IntervalForm {
    const WORDS: &[(&str, Self)] = &[
        ("postgres", Self::Postgres),
        ("postgres_verbose", Self::Verbose),
        ("sql_standard", Self::SqlStandard),
        ("iso_8601", Self::Iso8601),
    ];
}

/// What a commit waits for, in order from the weakest guarantee to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SynchronousCommit {
    Off,
    Local,
    RemoteWrite,
    #[default]
    On,
    RemoteApply,
}

impl Words for SynchronousCommit {
    const WORDS: &[(&str, Self)] = &[
        ("local", Self::Local),
        ("remote_write", Self::RemoteWrite),
        ("remote_apply", Self::RemoteApply),
        ("on", Self::On),
        ("off", Self::Off),
    ];
    const SYNONYMS: &[(&str, Self)] = &booleans(Self::On, Self::Off);
}

impl FromStr for SynchronousCommit {
    type Err = Error;

    fn from_str(text: &str) -> Result<SynchronousCommit> {
        Choice.parse("synchronous_commit", text)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Isolation {
    ReadUncommitted,
    #[default]
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

impl Words for Isolation {
    const WORDS: &[(&str, Self)] = &[
        ("serializable", Self::Serializable),
        ("repeatable read", Self::RepeatableRead),
        ("read committed", Self::ReadCommitted),
        ("read uncommitted", Self::ReadUncommitted),
    ];
}

/// Whether a session writes as a replica would, which enforces no foreign key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicationRole {
    Origin,
    Replica,
    Local,
}

impl Words for ReplicationRole {
    const WORDS: &[(&str, Self)] =
        &[("origin", Self::Origin), ("replica", Self::Replica), ("local", Self::Local)];
}

/// The severity of a message, in the order that `client_min_messages` uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessageLevel {
    Debug5,
    Debug4,
    Debug3,
    Debug2,
    Debug1,
    Log,
    Info,
    Notice,
    Warning,
    Error,
    Fatal,
    Panic,
}

impl Words for MessageLevel {
    const WORDS: &[(&str, Self)] = &[
        ("debug5", Self::Debug5),
        ("debug4", Self::Debug4),
        ("debug3", Self::Debug3),
        ("debug2", Self::Debug2),
        ("debug1", Self::Debug1),
        ("log", Self::Log),
        ("info", Self::Info),
        ("notice", Self::Notice),
        ("warning", Self::Warning),
        ("error", Self::Error),
        ("fatal", Self::Fatal),
        ("panic", Self::Panic),
    ];
    const SYNONYMS: &[(&str, Self)] = &[("debug", Self::Debug2)];
}

macro_rules! shown_as_words {
    ($($choice:ty),*) => {$(
        impl $choice {
            /// The word that `SHOW` gives.
            pub fn as_str(self) -> &'static str {
                self.word()
            }
        }

        impl fmt::Display for $choice {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.word())
            }
        }
    )*};
}

shown_as_words!(WalLevel, SynchronousCommit, Isolation, MessageLevel);
