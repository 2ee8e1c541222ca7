//! Output plugins: formats for the events, chosen by a slot's plugin name.

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_engine::Connection;
use wakeline_types::{Error, Lsn, Origin, Result, Severity, SqlState};
use wakeline_value::Style;

use crate::pgoutput::PgOutput;
use crate::test_decoding::TestDecoding;
use crate::{Consumer, Context, Event, Interests, PluginOptions, Transaction, wal2json};

/// Marks a slot made for the typed gRPC stream. That stream can read any logical slot.
pub const NATIVE_PLUGIN: &str = "wakeline";

/// One finished message.
#[derive(Clone, Copy, Debug)]
pub enum Output<'a> {
    Message(&'a [u8]),
    /// A message that only prepares for the next one. A stream sends it without a position, so that
    /// a client that resumes by position cannot mistake it for the next message.
    Preamble(&'a [u8]),
}

pub type Emit<'a> = dyn FnMut(Output<'_>) -> Result<()> + 'a;

pub trait Plugin {
    /// Called before anything is read. Refuses options that name objects missing from the current
    /// catalog. `slot` is the slot that is about to be read.
    fn attach(&mut self, _connection: &Connection, _slot: &str) -> Result<()> {
        Ok(())
    }

    /// Emits any number of messages for one event.
    fn encode(
        &mut self,
        context: &Context<'_>,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()>;

    /// Whether its messages can only be read as `bytea`.
    fn is_binary(&self) -> bool;

    /// Returns warnings about the changes that were left out since the last call.
    fn take_warnings(&mut self) -> Vec<Error> {
        Vec::new()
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

type Opener = fn(&PluginOptions, Style) -> Result<Box<dyn Plugin>>;

pub(crate) fn find_plugin(name: &str) -> Result<Opener> {
    const HINT: &str = "The plugins are \"pgoutput\", \"wal2json\" and \"test_decoding\".";
    Ok(match name {
        "pgoutput" => |options, style| Ok(Box::new(PgOutput::new(options, style)?)),
        "test_decoding" => |options, style| Ok(Box::new(TestDecoding::new(options, style)?)),
        "wal2json" => wal2json::open,
        NATIVE_PLUGIN => |_, _| {
            Err(Error::unsupported(
                "reading a slot of the \"wakeline\" plugin other than over gRPC",
            )
            .hint(format!("Use \"wakeline stream\", or a slot of another plugin. {HINT}")))
        },
        _ => {
            let message = format!("output plugin \"{name}\" does not exist");
            return Err(Error::new(SqlState::UNDEFINED_FILE, message).hint(HINT));
        }
    })
}

/// `style` holds the output settings of the connection that reads the slot.
pub fn open_plugin(name: &str, options: &PluginOptions, style: Style) -> Result<Box<dyn Plugin>> {
    find_plugin(name)?(options, style)
}

/// A plugin's warnings, until they are taken.
#[derive(Default)]
pub(crate) struct Warnings(Vec<Error>);

impl Warnings {
    /// Further warnings are dropped. The SQL functions take them only at the end, so they could
    /// pile up.
    const MAX: usize = 100;

    pub fn push(&mut self, warning: Error) {
        if self.0.len() < Warnings::MAX {
            self.0.push(warning.severity(Severity::Warning));
        }
    }

    pub fn take(&mut self) -> Vec<Error> {
        std::mem::take(&mut self.0)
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
        self.plugin.encode(
            context,
            event,
            &mut |(Output::Message(message) | Output::Preamble(message))| {
                (self.output)(transaction, position, message)
            },
        )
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
