//! The definitions of indexes.

use serde::{Deserialize, Serialize};
use wakeline_expr::{ExprKind, StoredExpr};
use wakeline_types::Oid;
use wakeline_value::Type;

use crate::{Formula, Table, is_default};

/// An index other than the primary key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub id: Oid,
    pub name: String,
    pub space: Oid,
    pub columns: Vec<IndexColumn>,
    pub unique: bool,
    /// Whether a `UNIQUE` constraint of the same name made it.
    pub constraint: bool,
    /// Only the rows for which this is true have an entry.
    #[serde(default, skip_serializing_if = "is_default")]
    pub predicate: Option<Computed>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub nulls_not_distinct: bool,
    /// The access method, unless it is `btree`. Such an index is recorded, and has no entries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub method: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tuning: IndexTuning,
}

/// The parts of an index's definition that are recorded, and change nothing here.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexTuning {
    /// The positions of the columns of `INCLUDE`.
    pub included: Vec<usize>,
    /// Storage parameters, as `name=value`.
    pub options: Vec<String>,
}

/// Entries are always stored ascending with nulls last, and can be read in either direction. So only
/// `key` has any effect, and the rest is recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexColumn {
    #[serde(flatten)]
    pub key: IndexKey,
    pub descending: bool,
    /// Whether nulls were declared first in an ascending column, or last in a descending one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub moves_nulls: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub operator_class: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IndexKey {
    /// The position of one of the table's columns.
    Position(usize),
    Expression(Box<Computed>),
}

/// An expression that the engine evaluates as it writes a row, with no SQL parser.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Computed {
    pub formula: Formula,
    pub compiled: StoredExpr,
}

impl Computed {
    fn name(&self, table: &Table) -> String {
        let loaded = self.compiled.load().ok();
        let casts = std::iter::successors(loaded.as_ref(), |expr| match &expr.kind {
            ExprKind::Cast(operand, _) => Some(operand),
            _ => None,
        });
        match casts.last().map(|expr| &expr.kind) {
            Some(ExprKind::Column(place)) => table.columns[*place].name.as_str(),
            Some(ExprKind::Coalesce(_)) => "coalesce",
            Some(ExprKind::Call(function, _))
                if function.signature.name.starts_with(char::is_alphabetic) =>
            {
                function.signature.name
            }
            _ => "expr",
        }
        .to_owned()
    }
}

impl IndexColumn {
    pub fn ascending(position: usize) -> IndexColumn {
        let key = IndexKey::Position(position);
        IndexColumn { key, descending: false, moves_nulls: false, operator_class: None }
    }

    pub fn ty(&self, table: &Table) -> Type {
        match &self.key {
            IndexKey::Position(position) => table.columns[*position].ty,
            IndexKey::Expression(computed) => computed.compiled.ty(),
        }
    }

    pub fn position(&self) -> Option<usize> {
        if let IndexKey::Position(position) = self.key { Some(position) } else { None }
    }

    pub fn expression(&self) -> Option<&Computed> {
        if let IndexKey::Expression(computed) = &self.key { Some(computed) } else { None }
    }
}

impl Index {
    /// A B-tree that is not unique, and has an entry for every row.
    pub fn new(id: Oid, name: String, space: Oid, columns: Vec<IndexColumn>) -> Index {
        Index {
            id,
            name,
            space,
            columns,
            unique: false,
            constraint: false,
            predicate: None,
            nulls_not_distinct: false,
            method: None,
            tuning: IndexTuning::default(),
        }
    }

    pub fn is_built(&self) -> bool {
        self.method.is_none()
    }

    /// Whether every row has an entry, which holds only the values of its columns.
    pub fn is_plain(&self) -> bool {
        self.is_built() && self.computed().next().is_none()
    }

    /// The positions of the key's columns. An expression has none, so this is the whole key only if
    /// the index [`is_plain`](Self::is_plain).
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        self.columns.iter().filter_map(IndexColumn::position)
    }

    /// A name for each column of the key and of `INCLUDE`. An expression is called after its
    /// function, or after the column that it casts.
    pub fn column_names(&self, table: &Table) -> Vec<String> {
        let own = |place: &usize| table.columns[*place].name.clone();
        let keys = self.columns.iter().map(|column| match &column.key {
            IndexKey::Position(place) => own(place),
            IndexKey::Expression(computed) => computed.name(table),
        });
        let mut names: Vec<String> = Vec::new();
        for name in keys.chain(self.tuning.included.iter().map(own)) {
            let mut candidates =
                [name.clone()].into_iter().chain((1_u32..).map(|it| format!("{name}{it}")));
            names.extend(candidates.find(|candidate| !names.contains(candidate)));
        }
        names
    }

    /// The expressions of the key, and then the predicate.
    pub fn computed(&self) -> impl Iterator<Item = &Computed> {
        self.columns.iter().filter_map(IndexColumn::expression).chain(&self.predicate)
    }

    pub fn computed_mut(&mut self) -> impl Iterator<Item = &mut Computed> {
        let keys = self.columns.iter_mut().filter_map(|column| match &mut column.key {
            IndexKey::Expression(computed) => Some(&mut **computed),
            IndexKey::Position(_) => None,
        });
        keys.chain(&mut self.predicate)
    }

    /// The positions of all the columns that the definition mentions, perhaps more than once.
    pub fn mentioned(&self) -> impl Iterator<Item = usize> + '_ {
        let computed = self.computed().flat_map(|it| it.formula.positions());
        self.positions().chain(computed).chain(self.tuning.included.iter().copied())
    }
}
