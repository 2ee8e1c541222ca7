//! A backend's connection to a publisher.

mod caller;
mod pace;
mod session;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use wakeline_pgclient::Connection;
use wakeline_settings::ConnInfo;
use wakeline_types::{Backend, Result};
pub use wakeline_value::quote_literal;

use self::caller::BackendCaller;
use self::session::STARTUP_SETTINGS;

/// How long each server has to answer, unless the connection string has `connect_timeout`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A [`Connection`] that cancels its running query when it is dropped.
pub struct Client {
    connection: Connection<BackendCaller>,
    server: ConnInfo,
}

impl Client {
    /// Connects to the first server that answers, suits `target_session_attrs` and passes `accept`.
    /// If `accept` fails with the error of an unreachable server, the next server is tried.
    ///
    /// This reads the local server's service file and environment, which is one reason why only
    /// superusers have subscriptions. Cancelling or terminating `backend` ends this wait, and every
    /// later one.
    pub fn connect_where(
        info: &ConnInfo,
        backend: &Arc<Backend>,
        accept: impl FnMut(&mut Client) -> Result<()>,
    ) -> Result<Client> {
        Client::connect_with(info, &STARTUP_SETTINGS, backend, accept)
    }

    /// Connects with the server's own formats for values, as an ordinary client would.
    pub fn connect_plainly(info: &ConnInfo, backend: &Arc<Backend>) -> Result<Client> {
        Client::connect_with(info, &[], backend, |_| Ok(()))
    }

    fn connect_with(
        info: &ConnInfo,
        settings: &[(&str, &str)],
        backend: &Arc<Backend>,
        mut accept: impl FnMut(&mut Client) -> Result<()>,
    ) -> Result<Client> {
        let hosts = info.clone().with_environment()?;
        let caller = BackendCaller::new(backend);
        Connection::connect(&hosts, settings, CONNECT_TIMEOUT, caller, |connection| {
            let mut client = Client { server: connection.server().without_secrets(), connection };
            accept(&mut client).map(|()| client)
        })
    }

    /// The server that was chosen, without secrets.
    pub fn server(&self) -> &ConnInfo {
        &self.server
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.caller().backend
    }
}

impl Deref for Client {
    type Target = Connection<BackendCaller>;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl DerefMut for Client {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.connection
    }
}

impl Drop for Client {
    /// A query that is left running could still create a slot that nothing would drop.
    fn drop(&mut self) {
        if self.is_busy() {
            let canceller = self.canceller();
            let cancel = move || canceller.cancel(CONNECT_TIMEOUT);
            drop(std::thread::Builder::new().name("cancel".into()).spawn(cancel));
        }
    }
}

/// Quotes an identifier. It always adds quotes, because servers differ in their keywords.
pub fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
