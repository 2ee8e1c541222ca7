//! The statements that define publications.

use super::{Expr, Name, QualifiedName};

#[derive(Debug)]
pub enum PublicationStatement {
    /// `objects` is `None` for `FOR ALL TABLES`.
    Create {
        name: String,
        objects: Option<PublicationObjects>,
        options: Vec<PublicationOption>,
    },
    Alter {
        name: String,
        action: PublicationAction,
    },
    Drop {
        names: Vec<String>,
        if_exists: bool,
    },
}

#[derive(Debug)]
pub enum PublicationAction {
    Add(PublicationObjects),
    Set(PublicationObjects),
    Drop(PublicationObjects),
    Options(Vec<PublicationOption>),
    Rename(String),
    Owner(super::RoleName),
}

/// A name, and its value if one was given.
pub type PublicationOption = (Name, Option<String>);

#[derive(Debug, Default)]
pub struct PublicationObjects {
    pub tables: Vec<PublicationTable>,
    /// `None` is `CURRENT_SCHEMA`.
    pub schemas: Vec<Option<String>>,
}

#[derive(Debug)]
pub struct PublicationTable {
    pub name: QualifiedName,
    pub columns: Option<Vec<Name>>,
    pub filter: Option<Expr>,
}
