//! The life of a connection, from its first packet to its close.

use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ServerConnection;
use wakeline_auth::Gate;
use wakeline_engine::{Engine, Registered};
use wakeline_settings::SessionSettings;
use wakeline_sql::{Host, Session};
use wakeline_types::memory::Reservation;
use wakeline_types::{Backend, BackendKind, Error, Result};
use wakeline_walsender::{Sender, Shutdown};

use crate::authenticate::{Login, authenticate};
use crate::client::Client;
use crate::pool::Pool;
use crate::port::Port;
use crate::replication::Replication;
use crate::startup::{self, Mode, Request, Startup};

/// How long to wait for the start-up packet of a client that will be refused in any case.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Frontend {
    pub engine: Arc<Engine>,
    pub gate: Arc<Gate>,
    pub host: Arc<dyn Host>,
    pub shutdown: Arc<Shutdown>,
    pub pool: Pool,
}

/// A new connection's blocking socket. Nothing has been read from it, except perhaps a TLS
/// handshake.
pub struct Arrival {
    pub socket: TcpStream,
    /// The TLS session, and the channel binding data of the certificate that the client was shown.
    pub tls: Option<(ServerConnection, Option<Arc<[u8]>>)>,
}

impl Arrival {
    fn into_port(self) -> Port {
        let mut port = Port::new(self.socket);
        if let Some((connection, binding)) = self.tls {
            port.continue_tls(connection, binding);
        }
        port
    }
}

impl Frontend {
    /// Serves a new connection, and returns when a connection has ended. That may be another one, since
    /// connections change threads in the [`Pool`]. The thread needs [`wakeline_sql::STACK_BYTES`] of
    /// stack.
    pub fn serve(&self, arrival: Arrival) {
        let deadline = Instant::now() + self.engine.config().current().authentication_timeout;
        let mut port = arrival.into_port();
        match self.admit(&mut port, deadline) {
            Ok(Some((backend, startup, login))) => {
                match self.start_session(&mut port, &backend, &startup, login, deadline) {
                    Ok((session, replication)) => {
                        // A replication connection has no memory reservation, because a stream has no
                        // statement end at which to clear it.
                        let _reservation = replication.is_none().then(Reservation::for_this_thread);
                        return self.pool.serve(Client::new(port, backend, session, replication));
                    }
                    Err(error) => port.end_with(Some(backend.pid), error),
                }
            }
            Ok(None) => {}
            Err(error) => port.end_with(None, error),
        }
        port.close();
    }

    /// Returns `None` for a cancel request, once that has been acted on.
    fn admit(
        &self,
        port: &mut Port,
        deadline: Instant,
    ) -> Result<Option<(Registered, Startup, Login)>> {
        let startup = match startup::read_request(port, self.gate.tls(), deadline)? {
            Request::Start(startup) => startup,
            Request::Cancel { pid, secret } => {
                let backend = self.engine.backends().connection(pid);
                if let Some(backend) = backend.filter(|backend| backend.secret == secret) {
                    backend.cancel();
                }
                return Ok(None);
            }
        };
        self.engine.admission().await_replay_of_old_log();
        // Authenticate first, so that unauthenticated clients do not count against the connection
        // limit.
        let login = authenticate(&self.engine, &self.gate, port, &startup, deadline)?;
        let backend = self.engine.backends().register(match startup.mode {
            Mode::Sql => BackendKind::Client,
            Mode::Physical | Mode::Logical => BackendKind::Walsender,
        })?;
        Ok(Some((backend, startup, login)))
    }

    fn start_session(
        &self,
        port: &mut Port,
        backend: &Arc<Backend>,
        startup: &Startup,
        login: Login,
        deadline: Instant,
    ) -> Result<(Session, Option<Replication>)> {
        backend.activity().tls = port.tls();
        backend.activity().client = port.peer();
        backend.on_hang_up(port.read_interrupter());

        backend.set_statement_deadline(Some(deadline));
        let session = self.open_session(backend, startup)?;
        backend.set_statement_deadline(None);
        let replication = (startup.mode != Mode::Sql).then(|| {
            let sender = Sender::new(session.connection(), self.shutdown.clone());
            Replication::new(sender, startup.database().map(str::to_owned), login)
        });
        port.outbox.authentication_ok();
        port.outbox.backend_key(backend.pid, backend.secret);
        Ok((session, replication))
    }

    fn open_session(&self, backend: &Arc<Backend>, startup: &Startup) -> Result<Session> {
        let engine = &self.engine;
        engine.admission().require_role(&startup.user)?;
        let database =
            startup.database().map(|name| engine.admission().database_named(name)).transpose()?;
        engine.admission().admit(backend, &startup.user, database)?;
        let settings =
            SessionSettings::new(engine.config().clone(), &startup.user, &startup.parameters)?;
        Session::new(engine.clone(), self.host.clone(), backend.clone(), database, settings)
    }
}

/// Answers a client's start-up with `error`, as FATAL. It takes two seconds at most.
pub fn refuse(arrival: Arrival, gate: &Gate, error: &Error) {
    let mut port = arrival.into_port();
    match startup::read_request(&mut port, gate.tls(), Instant::now() + REFUSAL_TIMEOUT) {
        Ok(Request::Start(_)) => port.end_with(None, error.clone()),
        Ok(Request::Cancel { .. }) => {}
        Err(fault) => port.end_with(None, fault),
    }
    port.close();
}

/// Like [`refuse`], but does not read the start-up packet, and never waits. Use it when no thread
/// is available.
pub fn refuse_unheard(arrival: Arrival, error: &Error) {
    let mut port = arrival.into_port();
    port.end_with(None, error.clone());
    port.close();
}
