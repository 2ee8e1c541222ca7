//! Bound expressions: how they are typed, and how they are evaluated.
//!
//! An [`Expr`] is built through constructors that apply SQL's typing rules, so a tree that exists
//! is well typed. Names are gone by then: a column is a place in the input row, and a function is
//! an entry of a [`FunctionTable`], chosen by [`resolve`].
//!
//! Invariants:
//! - The functions here are pure: they see their arguments and the time zone, nothing else. Those
//!   that need a session are reached through the [`Environment`].
//! - A result is within the range of its type, or the evaluation fails.
//! - Trees are walked by recursion, so whoever builds them bounds their depth.
//!
//! This crate takes no locks.

mod aggregate;
mod cast;
mod composite;
mod eval;
mod expr;
mod functions;
mod nested;
mod resolve;
mod signature;
mod stored;
mod subscript;
mod typing;

pub use aggregate::{AGGREGATES, Accumulator, Aggregate};
pub use cast::{Coercion, can_cast};
pub use composite::Quantifier;
pub use eval::Environment;
pub use expr::{Comparison, Expr, ExprKind, ExternalId, WantedType};
pub use functions::{FUNCTIONS, PureFunction};
pub use nested::{Bindings, Nested};
pub use resolve::{Argument, resolve, resolve_operator};
pub use signature::{Function, FunctionTable, Signature, Volatility};
pub use stored::{Detached, StoredExpr};
pub use subscript::{Part, Subscript};
pub use typing::unify;
