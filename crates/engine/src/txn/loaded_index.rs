//! The expressions of an index, ready to evaluate.

use wakeline_catalog::{Index, IndexColumn, IndexKey, Table};
use wakeline_expr::Expr;
use wakeline_types::Result;
use wakeline_value::Style;

pub(super) struct LoadedIndex {
    pub keys: Vec<Expr>,
    pub predicate: Option<Expr>,
    pub style: Style,
}

impl LoadedIndex {
    pub fn new(table: &Table, index: &Index, style: Style) -> Result<LoadedIndex> {
        let key = |column: &IndexColumn| match &column.key {
            IndexKey::Position(position) => {
                Ok(Expr::column(*position, table.columns[*position].ty))
            }
            IndexKey::Expression(computed) => computed.compiled.load(),
        };
        Ok(LoadedIndex {
            keys: index.columns.iter().map(key).collect::<Result<_>>()?,
            predicate: index.predicate.as_ref().map(|it| it.compiled.load()).transpose()?,
            style,
        })
    }
}
