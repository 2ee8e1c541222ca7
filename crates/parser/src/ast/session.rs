//! The statements that act on a session's prepared statements and cursors.

use std::rc::Rc;

use super::{Expr, Name, QualifiedName, Statement, TypeName};

/// In `Deallocate` and `Close`, a name of `None` means `ALL`.
#[derive(Debug)]
pub enum SessionStatement {
    Prepare {
        name: String,
        types: Vec<TypeName>,
        statement: Rc<Statement>,
    },
    Execute {
        name: String,
        arguments: Vec<Expr>,
    },
    Deallocate(Option<String>),
    Declare {
        name: String,
        hold: bool,
        query: Box<Statement>,
    },
    Fetch {
        cursor: String,
        direction: FetchDirection,
    },
    Move {
        cursor: String,
        direction: FetchDirection,
    },
    Close(Option<String>),
    Discard(Discard),
    Listen(String),
    /// `None` stands for every channel.
    Unlisten(Option<String>),
    Notify {
        channel: String,
        payload: String,
    },
    /// With no names it is `SET CONSTRAINTS ALL`.
    SetConstraints {
        names: Vec<QualifiedName>,
        is_deferred: bool,
    },
    WaitForLsn(WaitForLsn),
}

#[derive(Debug)]
pub struct WaitForLsn {
    /// The LSN as a string, with its location in the query.
    pub target: Name,
    pub options: Vec<(Name, Option<String>)>,
}

#[derive(Clone, Copy, Debug)]
pub enum FetchDirection {
    /// Fetches this many rows forward, or backward if the count is negative.
    Count(i64),
    /// Fetches the one row that is this many rows after the current row.
    Relative(i64),
    /// Fetches the row with this number. A negative number counts from the end.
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
    /// Whether this is a query that changes no rows. A portal may leave such a query unfinished.
    pub fn only_reads(&self) -> bool {
        let Statement::Query(query) = self else { return false };
        query.with.iter().flat_map(|with| &with.tables).all(|table| table.body.only_reads())
    }
}
