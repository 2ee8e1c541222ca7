//! The SQL language: a [`Session`] takes query text and writes results to an [`Output`].
//!
//! ```text
//! text --parser--> ast --bind--> typed clauses --plan--> operator tree --execute--> rows
//!                   `--command--> definitions, settings and maintenance
//! ```
//!
//! Functions and views that need a session are listed in `functions` and `views`. Pure functions
//! are in `wakeline-expr`, and types in `wakeline-value`.
//!
//! Invariants:
//! - Whatever is not done is refused by name (0A000). No clause is ignored, and no query is
//!   recognised by its text.
//! - A statement's memory does not grow with its rows, except within `work_mem`.
//! - Recursion is bounded, so that a thread with [`STACK_BYTES`] of stack cannot overflow it.
//! - An error rolls back at once: to the last savepoint, or all the way.
//!
//! A session belongs to one thread, and this crate shares only the map of active origins.

mod access;
mod bind;
mod command;
mod context;
mod copy;
mod dictionary;
mod execute;
mod functions;
mod host;
mod interpreter;
mod listening;
pub mod origins;
mod output;
mod plan;
mod portal;
mod prepared;
mod print;
mod rules;
mod session;
mod stack;
pub mod subscriptions;
mod template;
mod views;

use wakeline_parser::{self as syntax, ast};

#[cfg(any(test, fuzzing))]
pub use copy::fuzzing;
pub use host::{Host, PromotionDone, ReceiverStatus};
pub use interpreter::{ApplySession, SessionFactory, Statements, TableRules, WorkerSessions};
pub use output::{ColumnSource, CopyLink, Format, Output, ResultColumn};
pub use portal::Portal;
pub use prepared::Prepared;
pub use session::{Argument, Progress, Session, TransactionStatus, TransactionTimer};

/// The stack that a session's thread needs, in any build.
pub const STACK_BYTES: usize = 16 << 20;
