//! The two JSON formats of `wal2json`. This file chooses what is sent, and a [`Layout`] formats it.

mod changes;
mod json;
mod options;
mod shape;
mod transactions;

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_types::{Error, Origin, Result, SqlState};
use wakeline_value::Style;

use self::changes::Changes;
use self::options::{Action, Format, Options};
use self::transactions::Transactions;
use crate::per_table::PerTable;
use crate::plugin::{Emit, Warnings};
use crate::{Context, Event, Plugin, PluginOptions, RowChange, Transaction};

pub(crate) fn open(options: &PluginOptions, style: Style) -> Result<Box<dyn Plugin>> {
    let options = Options::parse(options, style)?;
    Ok(match options.format {
        Format::Transactions => Box::new(Wal2json::<Transactions>::new(options)),
        Format::Changes => Box::new(Wal2json::<Changes>::new(options)),
    })
}

trait Layout: Default {
    /// The JSON fragments that the layout computes once for each table.
    type Shape;

    fn shape(context: &Context<'_>, table: &Table, options: &Options) -> Self::Shape;

    fn begin(
        &mut self,
        context: &Context<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()>;

    fn commit(
        &mut self,
        context: &Context<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()>;

    fn change(
        &mut self,
        context: &Context<'_>,
        change: Change<'_, Self::Shape>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()>;

    fn message(
        &mut self,
        context: &Context<'_>,
        message: Message<'_>,
        options: &Options,
        emit: &mut Emit<'_>,
    ) -> Result<()>;
}

struct Change<'a, S> {
    action: Action,
    table: &'a Table,
    shape: &'a S,
    new: Option<&'a [u8]>,
    /// A row that has the old values of the replica identity.
    identity: Option<&'a [u8]>,
}

#[derive(Clone, Copy)]
struct Message<'a> {
    transactional: bool,
    prefix: &'a str,
    content: &'a [u8],
}

/// The id of the transaction's replication origin, or zero for a local transaction.
fn origin_number(transaction: &Transaction) -> u32 {
    transaction.origin.as_ref().map_or(0, |origin| origin.id.0)
}

struct Wal2json<L: Layout> {
    options: Options,
    layout: L,
    /// `None` for a table that is filtered out.
    tables: PerTable<Option<Wanted<L::Shape>>>,
    warnings: Warnings,
}

struct Wanted<S> {
    shape: S,
    has_identity: bool,
    has_warned: bool,
}

impl<S> Wanted<S> {
    fn new<L: Layout<Shape = S>>(
        context: &Context<'_>,
        table: &Table,
        options: &Options,
    ) -> Option<Self> {
        options.wants_table(table).then(|| Wanted {
            shape: L::shape(context, table, options),
            has_identity: table.has_identity(),
            has_warned: false,
        })
    }
}

impl<L: Layout> Wal2json<L> {
    fn new(options: Options) -> Self {
        Wal2json {
            options,
            layout: L::default(),
            tables: PerTable::default(),
            warnings: Warnings::default(),
        }
    }

    /// Sends a row change or, if `row` is `None`, a truncation.
    fn change(
        &mut self,
        context: &Context<'_>,
        table: &Table,
        row: Option<RowChange<'_>>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        let (action, new, identity) = match row {
            Some(RowChange::Insert { new }) => (Action::Insert, Some(new), None),
            Some(RowChange::Update { old, new }) => (Action::Update, Some(new), old.or(Some(new))),
            Some(RowChange::Delete { old }) => (Action::Delete, None, old),
            None => (Action::Truncate, None, None),
        };
        let options = &self.options;
        let wanted =
            self.tables.get(context, table, |_| Ok(Wanted::new::<L>(context, table, options)))?;
        let Some(wanted) = wanted.as_mut().filter(|_| options.actions.contains(&action)) else {
            return Ok(());
        };
        if wanted.has_identity || matches!(action, Action::Insert | Action::Truncate) {
            let change = Change { action, table, shape: &wanted.shape, new, identity };
            return self.layout.change(context, change, options, emit);
        }
        if !std::mem::replace(&mut wanted.has_warned, true) {
            self.warnings.push(lacks_identity(table));
        }
        Ok(())
    }
}

fn lacks_identity(table: &Table) -> Error {
    let message =
        format!("table \"{}\" without primary key or replica identity is nothing", table.name);
    Error::new(SqlState::WARNING, message)
        .detail("Its updates and deletes are left out.")
        .hint("Give it a primary key, or set its REPLICA IDENTITY.")
}

impl<L: Layout> Plugin for Wal2json<L> {
    fn encode(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()> {
        match event {
            Event::Begin => self.layout.begin(context, &self.options, emit),
            Event::Commit => self.layout.commit(context, &self.options, emit),
            Event::Row(table, row) => self.change(context, table, Some(row), emit),
            Event::Truncate { tables, .. } => {
                tables.iter().try_for_each(|table| self.change(context, table, None, emit))
            }
            Event::Message { transactional, prefix, content }
                if self.options.wants_prefix(prefix) =>
            {
                // The format treats the content as text, which a zero byte ends.
                let content = content.split(|byte| *byte == 0).next().unwrap_or_default();
                let message = Message { transactional, prefix, content };
                self.layout.message(context, message, &self.options, emit)
            }
            _ => Ok(()),
        }
    }

    fn take_warnings(&mut self) -> Vec<Error> {
        self.warnings.take()
    }

    fn is_binary(&self) -> bool {
        false
    }

    fn wants_table(&mut self, _: &Context<'_>, table: &Arc<Table>) -> Result<bool> {
        Ok(self.options.wants_table(table))
    }

    fn wants_origin(&self, origin: &Origin) -> bool {
        !self.options.filtered_origins.contains(&origin.id.0)
    }
}
