//! Taking over the expressions in another node's definition of a table.
//!
//! A subscriber puts their text into a definition, never into a statement. The ids that they use are
//! this node's own, so they are worked out here.

use std::sync::Arc;

use wakeline_catalog::{ColumnDefault, Formula, Index, Table};
use wakeline_types::Result;

use super::alter::install;
use crate::bind::{RowExpression, spell_default};
use crate::context::Context;
use crate::print::Spelling;
use crate::syntax;

/// Stores `new`, and builds its new indexes and generated columns. Its checks are taken as validated.
pub fn adopt(context: &mut Context, old: &Arc<Table>, mut new: Table) -> Result<()> {
    let shape = new.clone();
    // Text that cannot be bound here does no harm until a row needs it.
    let link = |reader: RowExpression, formula: &mut Formula| {
        let linked = reader.respelt(context, formula, Spelling::STORED);
        formula.uses = linked.map(|it| it.uses).unwrap_or_default();
    };
    new.checks
        .iter_mut()
        .for_each(|check| link(RowExpression::check(&shape), &mut check.condition));
    for column in &mut new.columns {
        if let Some(ColumnDefault::Expression(text)) = &column.default {
            let spelt = syntax::parse_expression(text)
                .and_then(|it| spell_default(context, column, &it, Spelling::STORED));
            column.default_uses = spelt.map(|(_, uses)| uses).unwrap_or_default();
        }
        let reader = RowExpression::value_of(&shape, column);
        column.generated.iter_mut().for_each(|generated| link(reader, &mut generated.formula));
    }
    let is_new = |index: &&mut Index| old.indexes.iter().all(|known| known.id != index.id);
    for computed in new.indexes.iter_mut().filter(is_new).flat_map(Index::computed_mut) {
        let reader =
            RowExpression { wanted: computed.compiled.ty(), ..RowExpression::index_key(&shape) };
        *computed = reader
            .compile(context, reader.respelt(context, &computed.formula, Spelling::STORED)?)?;
    }
    new.indexes.iter().try_for_each(|index| super::indexes::require_ordered(&new, index))?;
    let checked = Arc::new(Table { checks: new.checks.clone(), ..Table::clone(old) });
    if *checked == new {
        return context.transaction()?.alter(wakeline_catalog::Object::Table(checked));
    }
    install(context, &checked, new)
}
