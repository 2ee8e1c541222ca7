//! Binding: resolving names to tables, columns and functions, and giving every expression a type.
//!
//! A table is locked when it is bound, so its definition cannot change before the plan runs.

mod change;
mod check;
mod combine;
mod conflict;
mod expr;
mod from;
mod literals;
mod nesting;
mod parameters;
mod query;
mod relation;
mod row_filter;
mod scope;
mod subquery;
mod window;
mod with;

pub use self::change::{
    column_default, converted, copied_row, default_value, delete, insert, update,
};
pub use self::check::{Checks, KnownChecks, check_columns, check_condition, stored_expression};
pub use self::literals::with_literals_fixed;
pub use self::parameters::{Parameters, argument};
pub use self::query::query;
pub use self::relation::{
    creation_schema, existing_table, open_object_for, open_table, open_table_for, undefined_table,
    usable_table,
};
pub use self::row_filter::row_filter;
pub use self::scope::{duplicate_column, undefined_column};
