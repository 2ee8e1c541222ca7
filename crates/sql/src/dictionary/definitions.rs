//! Defaults, indexes, constraints and views, printed as SQL for this session.

use wakeline_catalog::{
    Column, ColumnDefault, Computed, Deferral, ForeignKey, Formula, Index, IndexColumn, IndexKey,
    ReferentialAction, Table, UserView,
};
use wakeline_types::{Oid, Result};
use wakeline_value::{Type, quote_identifier};

use super::{Constraint, Dictionary, Relation, Rule};
use crate::ast::{Composite, ExprKind};
use crate::bind::{RowExpression, domain_table, spell_default, spell_query};
use crate::print::{Layout, Spelling, quoted};
use crate::syntax;

impl Dictionary<'_> {
    /// The column's default as SQL. As in PostgreSQL, an identity column shows no default, although
    /// it uses a sequence.
    pub fn column_default(&self, column: &Column) -> Result<Option<String>> {
        Ok(match column.default.as_ref().filter(|_| column.identity.is_none()) {
            None => None,
            Some(ColumnDefault::Sequence(id)) => {
                let name = self.named(Type::Regclass, *id).to_text(&self.context.style);
                Some(format!("nextval({}::regclass)", quoted(&name)))
            }
            Some(ColumnDefault::Foreign(text)) => Some(text.clone()),
            Some(ColumnDefault::Expression(text)) => {
                let spelling = Spelling::shown(Layout::Plain);
                let spelt =
                    spell_default(self.context, column, &syntax::parse_expression(text)?, spelling);
                // A default from before dependencies were kept may name a sequence that is gone.
                Some(spelt.map_or_else(|_| text.clone(), |(text, _)| text))
            }
        })
    }

    pub fn generation_expression(&self, table: &Table, column: &Column) -> Result<Option<String>> {
        let reader = RowExpression::value_of(table, column);
        column
            .generated
            .as_ref()
            .map(|it| self.formula(reader, &it.formula, Layout::Plain))
            .transpose()
    }

    fn formula(&self, reader: RowExpression, formula: &Formula, layout: Layout) -> Result<String> {
        Ok(reader.respelt(self.context, formula, Spelling::shown(layout))?.text)
    }

    pub fn computed(&self, table: &Table, computed: &Computed, layout: Layout) -> Result<String> {
        let reader =
            RowExpression { wanted: computed.compiled.ty(), ..RowExpression::index_key(table) };
        self.formula(reader, &computed.formula, layout)
    }

    /// Reprints an expression from a system view in the pretty layout. Text that is not one
    /// expression of the relation is returned unchanged.
    pub fn prettified(&self, text: &str, relation: Oid) -> String {
        let table = self
            .table(relation)
            .unwrap_or_else(|| domain_table(&Column::new("value", Type::Text)).into());
        let expr = syntax::parse_expression(text).ok();
        let one = expr.filter(|it| !matches!(it.kind, ExprKind::Composite(Composite::Row, _)));
        let printed = one.and_then(|expr| {
            RowExpression::index_key(&table).show(self.context, &expr, Layout::Pretty).ok()
        });
        printed.unwrap_or_else(|| text.to_owned())
    }

    pub fn view_definition(&self, view: &UserView, layout: Layout) -> Result<String> {
        let names: Vec<_> = view.columns.iter().map(|column| column.name.clone()).collect();
        let query = syntax::parse_query(&view.query)?;
        Ok(spell_query(self.context, &query, &names, Spelling::shown(layout))?.text + ";")
    }

    /// A column or an expression of an index, without its order.
    pub fn index_key(&self, table: &Table, column: &IndexColumn, layout: Layout) -> Result<String> {
        let computed = match &column.key {
            IndexKey::Position(place) => return Ok(column_list(table, &[*place])),
            IndexKey::Expression(computed) => computed,
        };
        let text = self.computed(table, computed, layout)?;
        let is_call = matches!(
            syntax::parse_expression(&text)?.kind,
            ExprKind::Call(_) | ExprKind::Choice(..)
        );
        Ok(if is_call && !text.starts_with('(') { text } else { format!("({text})") })
    }

    pub fn index_definition(&self, table: &Table, index: &Index, layout: Layout) -> Result<String> {
        let on = Relation::Table(table.clone().into());
        let on =
            if layout == Layout::Pretty { self.display_name(&on) } else { on.qualified_name() };
        let key = |column: &IndexColumn| {
            let class = column.operator_class.iter().map(|it| format!(" {}", quote_identifier(it)));
            let order = match (column.descending, column.moves_nulls) {
                (false, false) => "",
                (false, true) => " NULLS FIRST",
                (true, false) => " DESC",
                (true, true) => " DESC NULLS LAST",
            };
            Ok(self.index_key(table, column, layout)? + &class.collect::<String>() + order)
        };
        let keys = index.columns.iter().map(key).collect::<Result<Vec<_>>>()?.join(", ");
        let unique = if index.unique { "UNIQUE " } else { "" };
        let (name, method) =
            (quote_identifier(&index.name), index.method.as_deref().unwrap_or("btree"));
        let mut text = format!("CREATE {unique}INDEX {name} ON {on} USING {method} ({keys})");
        text += &(included(table, index) + nulls_not_distinct(index));
        if !index.tuning.options.is_empty() {
            let options = index.tuning.options.iter().filter_map(|option| option.split_once('='));
            let options = options.map(|(name, value)| match quote_identifier(value) == value {
                true => format!("{name}={value}"),
                false => format!("{name}={}", quoted(value)),
            });
            text += &format!(" WITH ({})", options.collect::<Vec<_>>().join(", "));
        }
        if let Some(predicate) = &index.predicate {
            text += &format!(" WHERE {}", self.computed(table, predicate, layout)?);
        }
        Ok(text)
    }

    /// The condition of a check constraint.
    pub fn condition(&self, constraint: &Constraint, layout: Layout) -> Result<Option<String>> {
        let Rule::Check(check) = &constraint.rule else { return Ok(None) };
        self.formula(RowExpression::check(&constraint.table), &check.condition, layout).map(Some)
    }

    pub fn constraint_definition(&self, constraint: &Constraint, layout: Layout) -> Result<String> {
        let table = &constraint.table;
        let text = match &constraint.rule {
            Rule::Key(index) => {
                let kind = if table.is_primary_key(index.id) { "PRIMARY KEY" } else { "UNIQUE" };
                let columns = column_list(table, &index.positions().collect::<Vec<_>>());
                format!("{kind}{} ({columns}){}", nulls_not_distinct(index), included(table, index))
            }
            Rule::Check(_) => {
                format!("CHECK ({})", self.condition(constraint, layout)?.unwrap_or_default())
            }
            Rule::ForeignKey(key) => self.foreign_key_definition(table, key),
            Rule::NotNull(_) if constraint.domain.is_some() => "NOT NULL".to_owned(),
            Rule::NotNull(place) => format!("NOT NULL {}", column_list(table, &[*place])),
        };
        Ok(if constraint.is_valid() { text } else { text + " NOT VALID" })
    }

    fn foreign_key_definition(&self, table: &Table, key: &ForeignKey) -> String {
        let mut text = format!("FOREIGN KEY ({})", column_list(table, &key.columns));
        if let Some(parent) = self.table(key.parent) {
            let columns = column_list(&parent, &key.parent_columns);
            text +=
                &format!(" REFERENCES {}({columns})", self.display_name(&Relation::Table(parent)));
        }
        text += if key.matches_full { " MATCH FULL" } else { "" };
        for (event, action) in [("UPDATE", key.on_update), ("DELETE", key.on_delete)] {
            if action != ReferentialAction::NoAction {
                text += &format!(" ON {event} {}", action.words());
            }
        }
        if !key.set_on_delete.is_empty() {
            text += &format!(" ({})", column_list(table, &key.set_on_delete));
        }
        text + match key.deferral {
            Deferral::NotDeferrable => "",
            Deferral::InitiallyImmediate => " DEFERRABLE",
            Deferral::InitiallyDeferred => " DEFERRABLE INITIALLY DEFERRED",
        }
    }
}

fn column_list(table: &Table, places: &[usize]) -> String {
    places
        .iter()
        .map(|place| quote_identifier(&table.columns[*place].name))
        .collect::<Vec<_>>()
        .join(", ")
}

fn included(table: &Table, index: &Index) -> String {
    match &index.tuning.included[..] {
        [] => String::new(),
        places => format!(" INCLUDE ({})", column_list(table, places)),
    }
}

fn nulls_not_distinct(index: &Index) -> &'static str {
    if index.nulls_not_distinct { " NULLS NOT DISTINCT" } else { "" }
}
