//! The command loop, which reads each message, acts on it and sends ReadyForQuery.

use std::sync::Arc;
use std::time::Instant;

use wakeline_sql::{Session, TransactionStatus};
use wakeline_types::memory::Reservation;
use wakeline_types::{Backend, Error, Result};

use crate::idle::IdleLimit;
use crate::port::{Fields, Kind, Message, Port, violation};
use crate::replication::{self, Replication};
use crate::results::Results;
use crate::{extended, log};

/// What the loop does after a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// Tell the client that it may send a new query.
    Ready,
    Read,
    /// After an error in the extended protocol, messages are discarded until the next Sync.
    SkipToSync,
    Close,
}

pub(crate) struct Client<'a> {
    port: &'a mut Port,
    backend: Arc<Backend>,
    session: Session,
    replication: Option<Replication>,
}

impl<'a> Client<'a> {
    pub fn new(port: &'a mut Port, session: Session, replication: Option<Replication>) -> Self {
        Client { port, backend: session.connection().backend().clone(), session, replication }
    }

    /// Runs until the connection should end. An error is the reason to send to the client.
    pub fn run(&mut self) -> Result<()> {
        let mut next = Next::Ready;
        // A replication connection has no memory reservation, because a stream has no statement end
        // at which to clear it.
        let reservation = self.replication.is_none().then(Reservation::for_this_thread);
        loop {
            self.port.follow_settings(self.session.settings().current());
            let idle_limit = match next {
                Next::Ready => {
                    if let Some(reservation) = &reservation {
                        reservation.clear();
                    }
                    self.send_ready_for_query()?;
                    self.idle_limit()
                }
                // As in PostgreSQL, a client that has not yet sent its Sync is not idle.
                Next::Read | Next::SkipToSync => None,
                Next::Close => return Ok(()),
            };
            let message = self.next_message(next, idle_limit)?;
            if next != Next::SkipToSync || matches!(message.kind, Kind::Sync | Kind::Terminate) {
                next = self.act_on(&message)?;
            }
        }
    }

    fn idle_limit(&self) -> Option<IdleLimit> {
        let in_transaction = self.session.status() != TransactionStatus::Idle
            || self.replication.as_ref().is_some_and(Replication::holds_snapshot);
        IdleLimit::begin(self.session.settings().current(), in_transaction)
    }

    fn next_message(&mut self, after: Next, limit: Option<IdleLimit>) -> Result<Message> {
        loop {
            let mut deadline = self.backend.wake_by(limit.map(|limit| limit.deadline));
            if after == Next::Ready && self.session.awaits_notifications() {
                // A notification sets the latch, which a plain read of the socket would not notice.
                self.queue_notifications();
                self.port.deliver(&self.backend)?;
                self.backend.idle(|| self.port.wait(&self.backend, deadline))??;
                deadline = Some(Instant::now());
            }
            // `idle` fails if `transaction_timeout` has expired.
            if let Some(message) = self.backend.idle(|| self.port.read_message(deadline))?? {
                return Ok(message);
            }
            if let Some(limit) = limit.filter(|limit| limit.deadline <= Instant::now()) {
                return Err(limit.exceeded());
            }
        }
    }

    fn act_on(&mut self, message: &Message) -> Result<Next> {
        let (outcome, after_error) = match message.kind {
            Kind::Query => (self.query(&message.body), Next::Ready),
            Kind::Parse => (self.step(extended::parse, &message.body), Next::SkipToSync),
            Kind::Bind => (self.step(extended::bind, &message.body), Next::SkipToSync),
            Kind::Describe => (self.step(extended::describe, &message.body), Next::SkipToSync),
            Kind::Execute => (self.step(extended::execute, &message.body), Next::SkipToSync),
            Kind::Close => (self.step(extended::close, &message.body), Next::SkipToSync),
            Kind::FunctionCall => {
                let refusal = Error::unsupported("the function call protocol");
                (Err(refusal.hint("Call the function with SELECT.")), Next::Ready)
            }
            Kind::Sync => (self.sync(&message.body), Next::Ready),
            Kind::Flush => return self.port.deliver(&self.backend).map(|()| Next::Read),
            // The client sent these before it learned that its copy or stream had failed.
            Kind::CopyData | Kind::CopyDone | Kind::CopyFail => return Ok(Next::Read),
            Kind::Terminate => return Ok(Next::Close),
        };
        outcome.or_else(|error| self.report(error, after_error))
    }

    fn query(&mut self, body: &[u8]) -> Result<Next> {
        let mut fields = Fields::new(body);
        let text = &*fields.text(self.port.encoding())?;
        fields.end()?;
        let mut results = Results::new(self.port, &self.backend);
        if let Some(replication) = &mut self.replication {
            replication.release_holds(&self.backend);
            if replication::is_command(text) {
                return replication.run(text, &self.session, &mut results).inspect_err(|error| {
                    // Log every failed replication command, since nobody may be watching the
                    // client. Fatal errors and server faults are logged by the callers.
                    if !error.is_fatal() && !log::is_server_fault(error) {
                        log::failure(error, Some(self.backend.pid), self.port.peer());
                    }
                });
            }
        }
        self.session.simple_query(text, &mut results).map(|()| Next::Ready)
    }

    /// Acts on a message of the extended protocol.
    fn step(
        &mut self,
        act: fn(&mut Session, &mut Results, &[u8]) -> Result<()>,
        body: &[u8],
    ) -> Result<Next> {
        if self.replication.is_some() {
            return Err(violation(
                "extended query protocol not supported in a replication connection",
            ));
        }
        let mut results = Results::new(self.port, &self.backend);
        act(&mut self.session, &mut results, body)?;
        results.deliver_if_full().map(|()| Next::Read)
    }

    fn sync(&mut self, body: &[u8]) -> Result<Next> {
        Fields::new(body).end()?;
        self.session.sync(&mut Results::new(self.port, &self.backend)).map(|()| Next::Ready)
    }

    /// Tells the client of an error that the connection survives, and passes on any other.
    fn report(&mut self, error: Error, next: Next) -> Result<Next> {
        if error.is_fatal() {
            return Err(error);
        }
        if log::is_server_fault(&error) {
            log::failure(&error, Some(self.backend.pid), self.port.peer());
        }
        self.session.fail_transaction();
        self.port.outbox.report(&error);
        if next != Next::Ready {
            self.port.deliver(&self.backend)?;
        }
        Ok(next)
    }

    fn send_ready_for_query(&mut self) -> Result<()> {
        for (name, value) in self.session.settings_mut().take_reports() {
            self.port.outbox.parameter_status(name, &value);
        }
        self.queue_notifications();
        self.port.outbox.ready_for_query(self.session.status());
        self.port.deliver(&self.backend)
    }

    fn queue_notifications(&mut self) {
        self.session.take_notifications().iter().for_each(|it| self.port.outbox.notification(it));
    }
}
