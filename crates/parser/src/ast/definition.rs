//! The statements that create, alter and drop the objects of a database, and databases themselves.

use wakeline_catalog::{Deferral, Identity, OnCommit, ReferentialAction, ReplicaIdentity};

use super::{Expr, Name, QualifiedName, Query, RoleName, SettingValue, TypeName};

#[derive(Debug)]
pub enum Definition {
    Table(CreateTable),
    TableAs {
        table: NewTable,
        columns: Vec<Name>,
        query: Box<Query>,
        with_data: bool,
    },
    AlterTable {
        table: QualifiedName,
        if_exists: bool,
        actions: Vec<AlterAction>,
    },
    Index(CreateIndex),
    /// `ALTER INDEX` with `SET` or `RESET` of storage parameters.
    IndexOptions {
        index: QualifiedName,
        if_exists: bool,
        change: OptionChange,
    },
    View(CreateView),
    Sequence {
        name: NewName,
        options: SequenceOptions,
    },
    AlterSequence {
        name: QualifiedName,
        if_exists: bool,
        options: SequenceOptions,
    },
    /// `CREATE SCHEMA`. A schema with no name takes the name of its owner.
    Schema {
        name: Option<String>,
        owner: RoleName,
        if_not_exists: bool,
    },
    Enum {
        name: QualifiedName,
        labels: Vec<String>,
    },
    AlterEnum {
        name: QualifiedName,
        change: LabelChange,
    },
    /// The column has the domain's base type and default.
    Domain {
        name: QualifiedName,
        value: Box<ColumnDefinition>,
        constraints: Vec<Constraint>,
    },
    /// The actions are those of a table whose one column is the domain's value.
    AlterDomain {
        name: QualifiedName,
        action: Box<AlterAction>,
    },
    Extension {
        name: String,
        schema: Option<String>,
        version: Option<String>,
        if_not_exists: bool,
    },
    Comment {
        subject: CommentSubject,
        text: Option<String>,
    },
    Alter {
        kind: ObjectKind,
        name: QualifiedName,
        if_exists: bool,
        change: ObjectChange,
    },
    Drop {
        kind: ObjectKind,
        names: Vec<QualifiedName>,
        if_exists: bool,
        cascade: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Table,
    View,
    Index,
    Sequence,
    Type,
    Domain,
    Schema,
    Extension,
    Database,
    Role,
    Publication,
    Subscription,
}

/// What `ALTER` can do to an object of nearly any kind.
#[derive(Debug)]
pub enum ObjectChange {
    Rename(String),
    SetSchema(String),
    Owner(RoleName),
    RenameColumn { column: Name, to: String },
}

#[derive(Debug)]
pub enum CommentSubject {
    Object(ObjectKind, QualifiedName),
    Column {
        relation: QualifiedName,
        column: Name,
    },
    /// The kind is that of a table or a domain.
    Constraint {
        kind: ObjectKind,
        on: QualifiedName,
        name: String,
    },
}

/// The name of a relation that is to be created.
#[derive(Debug)]
pub struct NewName {
    pub name: QualifiedName,
    pub is_temporary: bool,
    pub if_not_exists: bool,
}

#[derive(Debug)]
pub struct NewTable {
    pub name: NewName,
    pub is_unlogged: bool,
    pub on_commit: Option<OnCommit>,
    pub options: Vec<StorageOption>,
}

/// A name, with its value unless it has none.
pub type StorageOption = (String, Option<String>);

#[derive(Debug)]
pub enum OptionChange {
    Set(Vec<StorageOption>),
    Reset(Vec<StorageOption>),
}

#[derive(Debug)]
pub struct CreateTable {
    pub table: NewTable,
    pub elements: Vec<TableElement>,
    /// Both the table constraints and the column constraints.
    pub constraints: Vec<Constraint>,
}

#[derive(Debug)]
pub enum TableElement {
    Column(Box<ColumnDefinition>),
    Like { source: QualifiedName, including: Vec<LikeOption> },
}

/// What `LIKE` can copy besides the columns' names, types and `NOT NULL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LikeOption {
    Comments,
    Constraints,
    Defaults,
    Generated,
    Identity,
    Indexes,
}

#[derive(Debug)]
pub struct ColumnDefinition {
    pub name: Name,
    pub ty: TypeName,
    pub not_null: bool,
    pub not_null_name: Option<String>,
    pub source: Option<ValueSource>,
    pub collation: Option<String>,
}

/// Where a column's value comes from when a statement gives none.
#[derive(Debug)]
pub enum ValueSource {
    Default(Expr),
    Serial,
    Identity(Identity, SequenceOptions),
    Generated { expr: Expr, is_virtual: bool },
}

#[derive(Debug)]
pub struct Constraint {
    pub name: Option<String>,
    pub rule: Rule,
    pub not_valid: bool,
}

#[derive(Debug)]
pub enum Rule {
    Key(Key),
    /// Makes an existing unique index a primary key or a unique constraint.
    UsingIndex {
        index: String,
        is_primary: bool,
    },
    Check(Expr),
    ForeignKey(Box<References>),
    NotNull(Name),
}

/// `PRIMARY KEY` or `UNIQUE`.
#[derive(Debug)]
pub struct Key {
    pub is_primary: bool,
    pub columns: Vec<Name>,
    pub nulls_not_distinct: bool,
    pub included: Vec<Name>,
    pub options: Vec<StorageOption>,
}

#[derive(Debug)]
pub struct References {
    pub columns: Vec<Name>,
    pub parent: QualifiedName,
    /// Empty for the parent's primary key.
    pub parent_columns: Vec<Name>,
    pub matches_full: bool,
    pub on_update: ReferentialAction,
    pub on_delete: ReferentialAction,
    pub set_on_delete: Vec<Name>,
    pub deferral: Deferral,
}

#[derive(Debug)]
pub struct CreateIndex {
    pub name: Option<String>,
    pub table: QualifiedName,
    pub if_not_exists: bool,
    pub is_concurrent: bool,
    pub unique: bool,
    pub method: Option<String>,
    pub keys: Vec<IndexItem>,
    pub included: Vec<Name>,
    pub nulls_not_distinct: bool,
    pub options: Vec<StorageOption>,
    pub predicate: Option<Expr>,
}

#[derive(Debug)]
pub struct IndexItem {
    pub expr: Expr,
    pub descending: bool,
    pub nulls_first: bool,
    pub operator_class: Option<String>,
}

#[derive(Debug)]
pub struct CreateView {
    pub name: NewName,
    pub or_replace: bool,
    pub columns: Vec<Name>,
    pub options: Vec<StorageOption>,
    pub query: Box<Query>,
}

#[derive(Debug)]
pub enum LabelChange {
    /// With no `neighbour` the label comes last. The flag is true for `AFTER`.
    Add {
        label: String,
        if_not_exists: bool,
        neighbour: Option<(String, bool)>,
    },
    Rename {
        from: String,
        to: String,
    },
}

/// The options that a statement gave for a sequence. An inner `None` is an option with `NO`, or a
/// `RESTART` with no value, or `OWNED BY NONE`.
#[derive(Debug, Default)]
pub struct SequenceOptions {
    pub ty: Option<TypeName>,
    pub start: Option<i64>,
    pub increment: Option<i64>,
    pub minimum: Option<Option<i64>>,
    pub maximum: Option<Option<i64>>,
    pub cycle: Option<bool>,
    pub cache: Option<i64>,
    pub restart: Option<Option<i64>>,
    pub owned_by: Option<Option<(QualifiedName, Name)>>,
    /// The `SEQUENCE NAME` of an identity column.
    pub name: Option<QualifiedName>,
}

#[derive(Debug)]
pub enum AlterAction {
    AddColumn {
        column: Box<ColumnDefinition>,
        constraints: Vec<Constraint>,
        if_not_exists: bool,
    },
    DropColumn {
        column: Name,
        if_exists: bool,
        cascade: bool,
    },
    Column(Name, ColumnChange),
    AddConstraint(Constraint),
    DropConstraint {
        name: String,
        if_exists: bool,
        cascade: bool,
    },
    RenameConstraint {
        name: String,
        to: String,
    },
    ValidateConstraint(String),
    SetDeferral {
        constraint: String,
        deferral: Deferral,
    },
    ReplicaIdentity(ReplicaIdentity),
    ReplicaIdentityIndex(String),
    Options(OptionChange),
    /// `ENABLE` or `DISABLE TRIGGER ALL`. Only foreign keys count as triggers here.
    EnableTriggers(bool),
    Owner(RoleName),
    /// A change to how PostgreSQL would store or sample the rows, which has no meaning here.
    Tuning(Option<Name>),
}

#[derive(Debug)]
pub enum ColumnChange {
    Default(Option<Expr>),
    NotNull(bool),
    Type { ty: TypeName, collation: Option<String>, using: Option<Expr> },
    AddIdentity(Identity, SequenceOptions),
    SetIdentity(Option<Identity>, SequenceOptions),
    DropIdentity { if_exists: bool },
    SetExpression(Expr),
    DropExpression { if_exists: bool },
}

#[derive(Debug)]
pub enum DatabaseStatement {
    Create {
        name: String,
        options: DatabaseOptions,
    },
    Alter {
        name: String,
        options: DatabaseOptions,
    },
    /// With no values it is `RESET`, and with no setting either it is `RESET ALL`.
    Set {
        name: String,
        setting: Option<String>,
        values: Vec<SettingValue>,
    },
    Drop {
        name: String,
        if_exists: bool,
        force: bool,
    },
}

#[derive(Debug, Default)]
pub struct DatabaseOptions {
    pub owner: Option<RoleName>,
    pub template: Option<String>,
    /// Whether the locale that was asked for is `C.UTF-8` rather than `C`.
    pub has_unicode_case: Option<bool>,
    pub is_template: Option<bool>,
    pub allows_connections: Option<bool>,
}
