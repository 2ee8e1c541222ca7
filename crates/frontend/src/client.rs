//! The command loop, which reads each message, acts on it and sends ReadyForQuery.

use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use wakeline_engine::{CommitWait, Registered};
use wakeline_sql::{Session, TransactionStatus};
use wakeline_types::memory;
use wakeline_types::{Backend, Error, Result, SqlState};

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
    /// ReadyForQuery is queued, and is sent once no commit is pending.
    Deliver,
    /// ReadyForQuery has been sent, and the client is idle.
    AwaitQuery,
    Read,
    /// After an error in the extended protocol, messages are discarded until the next Sync.
    SkipToSync,
    Close,
}

/// What a connection waits for between two turns on a shared thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    Commit,
    Query,
}

pub(crate) struct Client {
    session: Session,
    replication: Option<Replication>,
    backend: Registered,
    port: Port,
    next: Next,
    idle_limit: Option<IdleLimit>,
    /// Why the connection is closing, unless its client asked for that.
    failure: Option<Error>,
}

// SAFETY: only the session is not `Send`, and only because it holds its plans, portals and transaction by
// `Rc`. It makes those itself, and keeps none in a static or a thread-local variable. This crate gets
// clones of some, and drops them before it has finished with the message. So all the owners of any `Rc`
// move together.
#[allow(unsafe_code)]
unsafe impl Send for Client {}

impl Client {
    pub fn new(
        port: Port,
        backend: Registered,
        session: Session,
        replication: Option<Replication>,
    ) -> Client {
        Client {
            session,
            replication,
            backend,
            port,
            next: Next::Ready,
            idle_limit: None,
            failure: None,
        }
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.backend
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.port.socket()
    }

    /// When the wait for the next query times out.
    pub fn deadline(&self) -> Option<Instant> {
        self.backend.wake_by(self.idle_limit.map(|limit| limit.deadline))
    }

    /// Serves the client on this thread. Returns true at a pending commit for which `may_share` says
    /// that the connection is to share a thread, and false when the connection is closing.
    pub fn run(&mut self, may_share: impl Fn() -> bool) -> bool {
        let wait = match self.replication {
            Some(_) => CommitWait::Blocking,
            None => CommitWait::DeferredIfBusy,
        };
        self.attempt(|client| {
            loop {
                let message = match client.next {
                    Next::Close => return Ok(()),
                    Next::Ready => None,
                    Next::Deliver => client.port.await_commit().map(|()| None)?,
                    _ => Some(client.await_message()?),
                };
                client.work(message, wait)?;
                if client.awaited() == Some(Awaited::Commit) && may_share() {
                    return Ok(());
                }
            }
        });
        self.next != Next::Close
    }

    /// Serves one turn on a shared thread: delivers a finished commit's reply, or runs the query that has
    /// arrived.
    pub fn take_turn(&mut self, wait: CommitWait) {
        self.attempt(|client| {
            if client.next == Next::AwaitQuery {
                client.backend.set_idle(false)?;
                client.port.receive_now()?;
            }
            client.work(None, wait)?;
            if client.next == Next::AwaitQuery { client.backend.set_idle(true) } else { Ok(()) }
        });
    }

    /// Ends the session, and then tells the client why.
    pub fn close(self) {
        let Client { session, replication, backend, mut port, failure, .. } = self;
        let failure = port.await_commit().err().or(failure);
        drop((session, replication));
        // Send the error while the backend is still registered, since a stopping node waits only for
        // registered backends.
        if let Some(error) = failure {
            port.end_with(Some(backend.pid), error);
        }
        drop(backend);
        port.close();
    }

    /// An error or a panic in `work` closes the connection. The session outlives a panic, and so rolls
    /// back in the normal way.
    fn attempt(&mut self, work: impl FnOnce(&mut Client) -> Result<()>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            let message = "terminating connection due to an internal error";
            Err(Error::new(SqlState::INTERNAL_ERROR, message)
                .hint("This is a bug. The server's log says where it happened."))
        });
        if let Err(error) = outcome {
            self.next = Next::Close;
            self.failure = Some(error);
        }
    }

    /// What the connection awaits next, or `None` if it needs a thread of its own.
    pub fn awaited(&self) -> Option<Awaited> {
        match self.next {
            _ if self.port.holds_input() || self.session.awaits_notifications() => None,
            Next::Deliver => Some(Awaited::Commit),
            Next::AwaitQuery => Some(Awaited::Query),
            _ => None,
        }
    }

    /// Acts on `message` and on those that have arrived after it, up to the next ReadyForQuery.
    fn work(&mut self, mut message: Option<Message>, wait: CommitWait) -> Result<()> {
        self.port.commit_wait = wait;
        loop {
            self.port.follow_settings(self.session.settings().current());
            match self.next {
                Next::Close => return Ok(()),
                Next::Ready => {
                    memory::clear_reservation();
                    self.queue_ready_for_query();
                    self.next = Next::Deliver;
                }
                Next::Deliver if self.port.is_held()? => return Ok(()),
                Next::Deliver => {
                    self.port.deliver(&self.backend)?;
                    self.idle_limit = self.begin_idle_limit();
                    self.next = Next::AwaitQuery;
                    return Ok(());
                }
                Next::AwaitQuery | Next::Read | Next::SkipToSync => {
                    let message = match message.take() {
                        None => self.port.take_message()?,
                        given => given,
                    };
                    // A Sync runs no statement, so it is the one message that need not wait for a commit.
                    if message.as_ref().is_none_or(|message| message.kind != Kind::Sync) {
                        self.port.await_commit()?;
                    }
                    let Some(message) = message else { return Ok(()) };
                    // As in PostgreSQL, a client that has not yet sent its Sync is not idle.
                    self.idle_limit = None;
                    let is_skipped = self.next == Next::SkipToSync
                        && !matches!(message.kind, Kind::Sync | Kind::Terminate);
                    if !is_skipped {
                        self.next = self.act_on(&message)?;
                    }
                }
            }
        }
    }

    fn begin_idle_limit(&self) -> Option<IdleLimit> {
        let in_transaction = self.session.status() != TransactionStatus::Idle
            || self.replication.as_ref().is_some_and(Replication::holds_snapshot);
        IdleLimit::begin(self.session.settings().current(), in_transaction)
    }

    fn await_message(&mut self) -> Result<Message> {
        loop {
            let mut deadline = self.deadline();
            if self.next == Next::AwaitQuery && self.session.awaits_notifications() {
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
            if let Some(limit) = self.idle_limit.filter(|limit| limit.deadline <= Instant::now()) {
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
        let mut results = Results::new(&mut self.port, &self.backend);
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
        let mut results = Results::new(&mut self.port, &self.backend);
        act(&mut self.session, &mut results, body)?;
        results.deliver_if_full().map(|()| Next::Read)
    }

    fn sync(&mut self, body: &[u8]) -> Result<Next> {
        Fields::new(body).end()?;
        self.session.sync(&mut Results::new(&mut self.port, &self.backend)).map(|()| Next::Ready)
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

    fn queue_ready_for_query(&mut self) {
        for (name, value) in self.session.settings_mut().take_reports() {
            self.port.outbox.parameter_status(name, &value);
        }
        self.queue_notifications();
        self.port.outbox.ready_for_query(self.session.status());
    }

    fn queue_notifications(&mut self) {
        self.session.take_notifications().iter().for_each(|it| self.port.outbox.notification(it));
    }
}
