//! The catalog: every version of every database, table, role or other object that a reader may
//! still need.
//!
//! The durable copy of the catalog is a set of rows in the store, which the engine writes. This
//! crate is the in-memory index over those rows. A [`View`] reads the catalog as of one commit,
//! overlaid with a transaction's own uncommitted [`Draft`].
//!
//! Invariants:
//! - Ids are never reused, and are unique across databases.
//! - A column keeps its position for life, dropped or not, because stored rows are positional.
//!
//! Lock order: the catalog has one lock, and no other lock is taken while it is held.

mod authority;
mod constraint;
mod dependency;
mod identity;
mod index;
mod mirror;
mod object;
mod privileges;
mod protected;
mod publication;
mod role;
mod selection;
mod source_type;
mod subscription;
mod table;
mod template;
mod user_type;
mod versions;
mod view;

pub use authority::{Authority, denied};
pub use constraint::{Check, Deferral, ForeignKey, Formula, ReferentialAction, derived_name};
pub use dependency::{Address, Dependency, DependencyKind, DropPlan, Part};
pub use identity::Modification;
pub use index::{Computed, Index, IndexColumn, IndexKey, IndexTuning};
pub use mirror::{CopyState, Fingerprint, Mirror, Placement, PublishedIn, RelayedPublication};
pub use object::{
    Comment, Database, Extension, Object, PUBLIC, PUBLIC_ID, Schema, Sequence, Series,
    TEMPORARY_PREFIX, UserView, is_temporary,
};
pub use privileges::{Acl, DefaultGrants, EVERYONE, Grant, Privileges, Protection, Securable};
pub use publication::{Actions, Coverage, Filter, Publication, PublishedSchema, PublishedTable};
pub use role::{Membership, Role, RoleFlag, SUPERUSER, SUPERUSER_ID, predefined};
pub use selection::{RowFilter, Selection};
pub use source_type::{ForeignType, SourceLabel, SourceType, shown_type_id};
pub use subscription::{
    OriginLog, ReplicationOrigin, Streaming, SubscribedTable, Subscription, SubscriptionOptions,
    SyncState, TwoPhaseState,
};
pub use table::{
    Column, ColumnDefault, Field, Generated, Identity, MAX_COLUMNS, OnCommit, PrimaryKey,
    ReplicaIdentity, Table, lacks_binary_form,
};
pub use template::TEMPLATE0;
pub use user_type::{Domain, LABELS_MAX, Label, Labels, TypeDefinition, TypeKind};
pub use versions::Handle;
pub use view::{Catalog, Draft, View};

/// A field that has its default is left out of the stored form.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
