//! Bound expressions: how they are typed, and how they are evaluated.
//!
//! An [`Expr`] is built through constructors that apply SQL's typing rules, so every tree is well
//! typed. Names have already been resolved: a column is an index into the input row, and a function
//! is an entry of a [`FunctionTable`], chosen by [`resolve`].
//!
//! Invariants:
//! - The functions in this crate are pure: they depend only on their arguments and on the session's
//!   style, such as its time zone. Functions that need a session are called through the
//!   [`Environment`].
//! - A result is within the range of its type, or the evaluation fails.
//! - Trees are walked recursively, so the code that builds a tree must limit its depth.
//!
//! This crate takes no locks.

mod aggregate;
mod alternatives;
mod cast;
mod composite;
mod eval;
mod expr;
mod functions;
mod moving;
mod nested;
mod resolve;
mod signature;
mod statistics;
mod stored;
mod subscript;
mod typing;

pub use aggregate::{AGGREGATES, Accumulator, Aggregate};
pub use cast::{Coercion, can_cast};
pub use composite::Quantifier;
pub use eval::Environment;
pub use expr::{Comparison, Expr, ExprKind, ExternalId, WantedType};
pub use functions::{FUNCTIONS, PureFunction, password_salt};
pub use moving::MovingAccumulator;
pub use nested::{Bindings, Nested};
pub use resolve::{Argument, is_preferred, resolve, resolve_operator};
pub use signature::{Function, FunctionTable, Signature, Volatility};
pub use statistics::Spread;
pub use stored::{Detached, StoredExpr};
pub use subscript::{Part, Subscript};
pub use typing::unify;
