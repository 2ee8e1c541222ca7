//! `COPY`, which always reads from or writes to the client, never a file on the server.

use super::{Name, QualifiedName, Statement};

#[derive(Debug)]
pub struct CopyStatement {
    pub direction: CopyDirection,
    pub options: Vec<(Name, OptionValue)>,
}

/// An empty column list means all of the table's columns.
#[derive(Debug)]
pub enum CopyDirection {
    IntoTable(QualifiedName, Vec<Name>),
    OutOfTable(QualifiedName, Vec<Name>),
    OutOfQuery(Box<Statement>),
}

#[derive(Debug)]
pub enum OptionValue {
    Absent,
    /// A word, a string or a number.
    Text(String),
    Columns(Vec<Name>),
    AllColumns,
}
