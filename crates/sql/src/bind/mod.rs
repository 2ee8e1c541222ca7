//! Binding: resolving names to tables, columns and functions, and giving every expression a type.
//!
//! A table is locked when it is bound, so its definition cannot change before the plan runs.

mod change;
mod collation;
mod combine;
mod conflict;
mod expr;
mod from;
mod mirrors;
mod nesting;
mod notes;
mod parameters;
mod purity;
mod query;
mod relation;
mod row_filter;
mod scope;
mod stored;
mod subquery;
mod types;
mod view;
mod window;
mod with;

pub use self::change::{assigned, column_default, converted, copied_row, delete, insert, update};
pub use self::collation::require_collatable;
pub use self::mirrors::scan_mirror;
pub use self::notes::{ColumnReference, Notes};
pub use self::parameters::{Parameters, argument};
pub use self::purity::is_immutable;
pub use self::query::query;
pub use self::relation::{
    creation_schema, existing_table, open_in_mode, open_object_for, open_table, open_table_for,
    readable_table, undefined_table, usable_table,
};
pub use self::row_filter::row_filter;
pub use self::scope::{duplicate_column, undefined_column};
pub use self::stored::{
    RowExpression, SpeltQuery, domain_table, set_default, spell_default, spell_query,
};
pub use self::types::{find_type, typed_column, undefined_type};
pub use self::view::runs_as_invoker;
