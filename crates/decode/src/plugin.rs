//! Output plugins: formats for the events, chosen by a slot's plugin name.

use std::sync::Arc;

use wakeline_catalog::{Table, View};
use wakeline_types::{Error, Lsn, Oid, Origin, Result, SqlState};
use wakeline_value::Style;

use crate::test_decoding::TestDecoding;
use crate::{Consumer, Context, Event, Interests, Transaction};

/// Marks a slot made for the typed gRPC stream. That stream can read any logical slot.
pub const NATIVE_PLUGIN: &str = "wakeline";

/// Names, each with its value if one was given.
pub type PluginOptions = [(String, Option<String>)];

/// Takes one finished message.
pub type Emit<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

pub trait Plugin: Send {
    /// Emits any number of messages for one event.
    fn encode(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()>;

    /// Whether its messages can only be read as `bytea`.
    fn is_binary(&self) -> bool;

    /// Before anything is read: refuses options that name what today's catalog does not have.
    fn check(&self, _catalog: View<'_>, _database: Oid) -> Result<()> {
        Ok(())
    }

    /// See [`Consumer::interests`].
    fn interests(&self) -> Interests {
        Interests::default()
    }

    /// See [`Consumer::wants_table`].
    fn wants_table(&mut self, _context: &Context<'_>, _table: &Arc<Table>) -> Result<bool> {
        Ok(true)
    }

    /// See [`Consumer::wants_origin`].
    fn wants_origin(&self, _origin: &Origin) -> bool {
        true
    }
}

/// `style` is that of the connection which reads.
pub fn open_plugin(name: &str, options: &PluginOptions, style: Style) -> Result<Box<dyn Plugin>> {
    match name {
        "test_decoding" => Ok(Box::new(TestDecoding::new(options, style)?)),
        NATIVE_PLUGIN => Err(Error::unsupported(
            "reading a slot of the \"wakeline\" plugin other than over gRPC",
        )
        .hint("Use \"wakeline stream\", or make a slot with the plugin \"test_decoding\".")),
        "pgoutput" | "wal2json" => {
            Err(Error::unsupported(format!("output plugin \"{name}\""))
                .hint("Use \"test_decoding\"."))
        }
        _ => Err(Error::new(
            SqlState::UNDEFINED_FILE,
            format!("output plugin \"{name}\" does not exist"),
        )
        .hint("Use \"test_decoding\".")),
    }
}

/// A consumer that passes a plugin's messages to `output`, each with its position.
pub struct Encoding<'a, F> {
    pub plugin: &'a mut dyn Plugin,
    pub output: F,
}

impl<F: FnMut(&Transaction, Lsn, &[u8]) -> Result<()>> Consumer for Encoding<'_, F> {
    fn consume(&mut self, context: &Context<'_>, event: Event<'_>) -> Result<()> {
        let Context { transaction, position, .. } = *context;
        self.plugin
            .encode(context, event, &mut |message| (self.output)(transaction, position, message))
    }

    fn interests(&self) -> Interests {
        self.plugin.interests()
    }

    fn wants_table(&mut self, context: &Context<'_>, table: &Arc<Table>) -> Result<bool> {
        self.plugin.wants_table(context, table)
    }

    fn wants_origin(&self, origin: &Origin) -> bool {
        self.plugin.wants_origin(origin)
    }
}
