//! The statements that create, alter and drop tables, indexes, sequences and schemas.

use wakeline_catalog::{Identity, ReplicaIdentity};
use wakeline_value::{Type, Typmod};

use super::{Expr, Name, QualifiedName, Query, RoleName};

#[derive(Debug)]
pub struct CreateTable {
    pub table: QualifiedName,
    pub if_not_exists: bool,
    pub columns: Vec<ColumnDefinition>,
    /// Both the table constraints and the column constraints.
    pub constraints: Vec<Constraint>,
    pub options: Vec<String>,
}

#[derive(Debug)]
pub struct ColumnDefinition {
    pub name: Name,
    pub ty: Type,
    pub typmod: Typmod,
    pub serial: bool,
    pub not_null: bool,
    pub default: Option<DefaultExpr>,
    pub identity: Option<(Identity, SequenceOptions)>,
}

#[derive(Debug)]
pub struct DefaultExpr {
    pub expr: Expr,
    /// The source text of the expression. The catalog stores expressions as text.
    pub text: String,
}

#[derive(Debug)]
pub struct Constraint {
    pub name: Option<String>,
    pub rule: Rule,
}

#[derive(Debug)]
pub enum Rule {
    PrimaryKey(Vec<Name>),
    Unique(Vec<Name>),
    Check(DefaultExpr),
}

/// The options that a statement gave for a sequence. An omitted option takes its default.
#[derive(Debug, Default)]
pub struct SequenceOptions {
    pub ty: Option<Type>,
    pub start: Option<i64>,
    pub increment: Option<i64>,
    pub minimum: Option<i64>,
    pub maximum: Option<i64>,
    pub cycle: bool,
}

/// `CREATE` and `DROP` of indexes, sequences and schemas, and `CREATE TABLE AS`.
#[derive(Debug)]
pub enum Definition {
    /// `CREATE INDEX`. The flag with each column is true for `DESC`.
    Index {
        name: Option<String>,
        table: QualifiedName,
        columns: Vec<(Name, bool)>,
        unique: bool,
        if_not_exists: bool,
    },
    Sequence {
        name: QualifiedName,
        options: SequenceOptions,
        if_not_exists: bool,
    },
    /// `CREATE SCHEMA`. A schema with no name takes the name of its owner.
    Schema {
        name: Option<String>,
        owner: RoleName,
        if_not_exists: bool,
    },
    TableAs {
        table: QualifiedName,
        columns: Vec<Name>,
        query: Box<Query>,
        with_data: bool,
        if_not_exists: bool,
    },
    DropIndexes {
        names: Vec<QualifiedName>,
        if_exists: bool,
    },
    DropSequences {
        names: Vec<QualifiedName>,
        if_exists: bool,
    },
    DropSchemas {
        names: Vec<String>,
        if_exists: bool,
        cascade: bool,
    },
}

#[derive(Debug)]
pub enum AlterAction {
    AddColumn { column: ColumnDefinition, constraints: Vec<Constraint>, if_not_exists: bool },
    DropColumn { column: Name, if_exists: bool, cascade: bool },
    RenameColumn { column: Name, to: String },
    Rename(String),
    SetDefault { column: Name, default: Option<DefaultExpr> },
    SetNotNull { column: Name, not_null: bool },
    SetType { column: Name, ty: Type, typmod: Typmod, using: Option<Expr> },
    AddConstraint(Constraint),
    DropConstraint { name: String, if_exists: bool },
    ReplicaIdentity(ReplicaIdentity),
    ReplicaIdentityIndex(String),
    Owner(RoleName),
}
