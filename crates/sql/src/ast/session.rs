//! The statements that work on what a session keeps: prepared statements and cursors.

use std::rc::Rc;

use wakeline_value::Type;

use super::{Expr, Name, Statement};

/// Where a name is optional, none means all.
#[derive(Debug)]
pub enum SessionStatement {
    Prepare { name: String, types: Vec<Type>, statement: Rc<Statement> },
    Execute { name: String, arguments: Vec<Expr> },
    Deallocate(Option<String>),
    Declare { name: String, hold: bool, query: Box<Statement> },
    Fetch { cursor: String, motion: Motion },
    Move { cursor: String, motion: Motion },
    Close(Option<String>),
    Discard(Discard),
    Unlisten,
    WaitForLsn(WaitForLsn),
}

#[derive(Debug)]
pub struct WaitForLsn {
    /// The string, and where it stands.
    pub target: Name,
    pub options: Vec<(Name, Option<String>)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Motion {
    /// Over so many rows, or back if it is negative.
    Over(i64),
    /// To the row that is so many on.
    Relative(i64),
    /// To the row of this number, or from the end if it is negative.
    Absolute(i64),
}

#[derive(Clone, Copy, Debug)]
pub enum Discard {
    All,
    Plans,
    Sequences,
    Temporary,
}

impl Statement {
    /// Whether it is a query that changes no rows, and so may be left unfinished.
    pub fn only_reads(&self) -> bool {
        let Statement::Query(query) = self else { return false };
        query.with.iter().flat_map(|with| &with.tables).all(|table| table.body.only_reads())
    }
}
