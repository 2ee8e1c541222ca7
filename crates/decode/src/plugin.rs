//! Output plugins: formats for the events, chosen by a slot's plugin name.

use wakeline_types::{Error, Lsn, Result, SqlState};
use wakeline_value::Style;

use crate::test_decoding::TestDecoding;
use crate::{Consumer, Event, Transaction};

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
        transaction: &Transaction,
        event: Event<'_>,
        emit: &mut Emit<'_>,
    ) -> Result<()>;

    /// Whether its messages can only be read as `bytea`.
    fn is_binary(&self) -> bool;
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
    fn consume(
        &mut self,
        transaction: &Transaction,
        position: Lsn,
        event: Event<'_>,
    ) -> Result<()> {
        self.plugin.encode(transaction, event, &mut |message| {
            (self.output)(transaction, position, message)
        })
    }
}
