//! `COPY`, which always goes through the client.

use super::{Name, QualifiedName, Statement};

#[derive(Debug)]
pub struct CopyStatement {
    pub direction: CopyDirection,
    pub options: Vec<(Name, OptionValue)>,
}

/// No columns mean all.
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
