//! Settings: the table that defines them, the files that set them, and each session's view of them.
//! Connection strings are also in this crate, because a setting (`primary_conninfo`) holds one.
//!
//! A value comes from the last of these that has one: the default, `postgresql.conf`,
//! `postgresql.auto.conf`, the command line, the user's role, the client's start-up message, `SET`,
//! `SET LOCAL`.
//!
//! Invariants:
//! - Every value in a [`Settings`] that this crate made has passed its setting's checks.
//! - A value that the server cannot honour is refused (0A000), never accepted and ignored. The
//!   exception is PostgreSQL's tuning settings, which cannot change a result. They are accepted and
//!   have no effect.
//! - A published [`Settings`] never changes; a reload publishes a new one.
//!
//! Lock order: [`Config`]'s writer lock, then the lock on its current values. Both are released
//! before waiters are woken.

mod advertised;
mod archive;
mod archive_url;
mod choices;
mod config;
mod conninfo;
mod definition;
mod file;
mod foreign;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod identity;
mod kind;
mod quantity;
mod session;
mod standbys;
mod table;
mod tcp;
mod text;
mod tuning;

pub use advertised::is_host;
pub use archive::{
    ArchiveMode, RESTORE_POINT_BYTES_MAX, RecoveryTarget, TargetAction, TargetTimeline, parse_time,
};
pub use archive_url::{ArchiveUrl, S3Location};
pub use choices::{Isolation, MessageLevel, ReplicationRole, SynchronousCommit, WalLevel};
pub use config::{AUTO_CONFIG_FILE, CONFIG_FILE, Config, PinnedUpstream, sample_configuration};
pub use conninfo::ConnInfo;
pub use definition::{Context, Definition, definitions};
pub use file::{assignment_line, read_text, without_passwords};
pub use identity::{Identity, RoleRef};
pub use kind::Shape;
pub use quantity::{parse_size, parse_timeout};
pub use session::{SessionSettings, SettingRow, SettingsMark};
pub use standbys::SynchronousStandbys;
pub use table::Settings;
pub use tcp::TcpOptions;
pub use text::split_identifiers;
pub use tuning::is_private_tuning;
