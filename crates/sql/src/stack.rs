//! A last bound on recursion. Binding limits the depth of a statement as it is written, but one clause can become
//! many nested operators.

use std::cell::Cell;

use wakeline_types::{Error, Result, SqlState};

use crate::STACK_BYTES;

/// The rest of the stack is for the calls that come between two checks.
const USABLE_BYTES: usize = STACK_BYTES / 4 * 3;

thread_local! {
    /// The highest address at which this thread has checked. A stack grows downwards.
    static TOP: Cell<usize> = const { Cell::new(0) };
}

/// Fails if the thread's stack is nearly full. Each statement must also call it before it recurses.
pub fn check_stack() -> Result<()> {
    let local = 0_u8;
    let here = (&raw const local).addr();
    TOP.set(TOP.get().max(here));
    if TOP.get() - here <= USABLE_BYTES {
        return Ok(());
    }
    Err(Error::new(SqlState::STATEMENT_TOO_COMPLEX, "stack depth limit exceeded")
        .hint("Nest fewer queries in each other."))
}
