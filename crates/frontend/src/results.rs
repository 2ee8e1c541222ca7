//! Sends what statements and commands produce, as fast as the client takes it.

use wakeline_engine::{CommitWait, PendingCommit};
use wakeline_settings::Settings;
use wakeline_sql::{CopyLink, Output, ResultColumn};
use wakeline_types::{Backend, Error, Result};
use wakeline_value::{Style, Type, Value};

use crate::port::Port;

pub(crate) struct Results<'a> {
    pub port: &'a mut Port,
    pub backend: &'a Backend,
    /// For each column that is sent in binary, its type. Any beyond these are sent as text.
    pub binary: Vec<Option<Type>>,
}

impl<'a> Results<'a> {
    pub fn new(port: &'a mut Port, backend: &'a Backend) -> Results<'a> {
        Results { port, backend, binary: Vec::new() }
    }

    /// The columns and the only row of a replication command's answer.
    pub fn single_row(&mut self, fields: &[(&str, Type, Option<String>)]) -> Result<()> {
        let column = |(name, ty, _): &(&str, Type, _)| ResultColumn::computed(name, *ty);
        let value = |text: Option<&str>| text.map_or(Value::Null, |text| Value::Text(text.into()));
        let values: Vec<_> = fields.iter().map(|(_, _, text)| value(text.as_deref())).collect();
        self.describe(&fields.iter().map(column).collect::<Vec<_>>())?;
        let style = Style { encoding: self.port.encoding(), ..Style::default() };
        self.row(&values, &style)
    }

    /// Keeps the queue short, without a system call for each message.
    pub fn send_if_full(&mut self) -> Result<()> {
        if self.port.outbox.is_full() { self.port.send(self.backend) } else { Ok(()) }
    }

    /// Like [`send_if_full`](Self::send_if_full), for output that may follow a commit. It ignores a
    /// cancel request, which would make the commit look as if it had failed.
    pub fn deliver_if_full(&mut self) -> Result<()> {
        if self.port.outbox.is_full() { self.port.deliver(self.backend) } else { Ok(()) }
    }
}

impl Output for Results<'_> {
    fn follow_settings(&mut self, settings: &Settings) {
        self.port.follow_settings(settings);
    }

    fn describe(&mut self, columns: &[ResultColumn]) -> Result<()> {
        self.port.outbox.result_description(Some(columns), &[])
    }

    fn row(&mut self, values: &[Value], style: &Style) -> Result<()> {
        self.port.outbox.data_row(values, &self.binary, style)?;
        self.send_if_full()
    }

    fn complete(&mut self, tag: &str) -> Result<()> {
        self.port.outbox.command_complete(tag);
        self.deliver_if_full()
    }

    fn notice(&mut self, notice: &Error) -> Result<()> {
        self.port.outbox.report(notice);
        self.deliver_if_full()
    }

    fn empty_query(&mut self) -> Result<()> {
        self.port.outbox.empty_query();
        Ok(())
    }

    fn commit_wait(&self) -> CommitWait {
        self.port.commit_wait
    }

    fn hold_until(&mut self, commit: PendingCommit) {
        self.port.hold_until(commit);
    }

    fn copy_link(&mut self) -> Result<&mut dyn CopyLink> {
        Ok(self)
    }
}
