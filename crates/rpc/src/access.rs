//! Authenticates and authorizes gRPC calls and HTTP requests, by the same rules as the PostgreSQL
//! protocol. This module also implements the gRPC service named `Access`.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use tonic::codegen::http;
use tonic::{Request, Response, Status};
use wakeline_auth::{Attempt, Exchange, Method, Target, Verifier, wrong_password};
use wakeline_catalog::predefined::READ_ALL_STATS;
use wakeline_catalog::{RoleFlag, SUPERUSER, denied};
use wakeline_engine::Account;
use wakeline_peers::{MEMBER_USER, Session};
use wakeline_proto::{LoginRequest, LoginResponse, access_server, to_status};
use wakeline_types::{Error, Oid, Result, SqlState};

use crate::call::{Caller, violation};
use crate::{Peer, Services};

/// The same limit as for a PostgreSQL start-up packet.
const LOGIN_BYTES_MAX: usize = 10_000;

/// What a connection has proved when it has proved the members' password. No role has this id.
const MEMBER_ROLE: Oid = Oid(0);

/// Who may call a gRPC method. Each variant fixes the lines of `pg_hba.conf` that apply, and the
/// privilege that the caller's role needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Reads the node's report. Any line applies. The role needs `pg_read_all_stats` or
    /// `REPLICATION`.
    Monitor,
    /// Reads the node's identity and log positions. Any line applies. The role needs `REPLICATION`.
    Inspect,
    /// Changes the node's role or its upstream. Any line applies. The role must be a superuser.
    Administer,
    /// Serves a standby. The `replication` lines apply. The role needs `REPLICATION`.
    Replicate,
    /// Serves a consumer of one database's changes. That database's lines apply. The role needs
    /// `REPLICATION`.
    Decode,
}

impl Access {
    /// Selects the lines of `pg_hba.conf` that apply to a call that names `database`. `None` means
    /// that a line for any database, or for replication, is enough.
    pub fn hba_target(self, database: Option<&str>) -> Option<Target<'_>> {
        match self {
            Access::Monitor | Access::Inspect | Access::Administer => None,
            Access::Replicate => Some(Target::Replication),
            Access::Decode => Some(database.map_or(Target::Replication, Target::Database)),
        }
    }
}

fn refusal(message: &str) -> Error {
    Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
}

/// Marks a request that a browser sent to a name other than this machine's own.
#[derive(Clone, Copy)]
struct ForeignHost;

/// Whether `host` is `localhost` or an IP address, which an outside DNS server cannot redirect.
fn is_own_name(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}

/// The `user:password` of an `authorization: Basic` header.
fn read_basic(header: &[u8]) -> Option<Vec<u8>> {
    let encoded = header.split_at_checked(6).filter(|it| it.0.eq_ignore_ascii_case(b"basic "))?;
    BASE64.decode(encoded.1).ok()
}

/// Marks a browser's request that could be DNS rebinding: a web page can point its own name at
/// loopback, and so use a `trust` rule for loopback. Only browsers send `Origin`, so other clients
/// may use any host name.
pub(crate) fn check_host<B>(mut request: http::Request<B>) -> http::Request<B> {
    let is_own = is_own_name(request.uri().host().unwrap_or_default());
    if !is_own && request.headers().contains_key(http::header::ORIGIN) {
        request.extensions_mut().insert(ForeignHost);
    }
    request
}

/// The parts of a request that identify the caller: its connection and its headers.
pub(crate) struct Credentials {
    pub peer: Arc<Peer>,
    authorization: Option<Vec<u8>>,
    foreign_host: bool,
}

impl Credentials {
    pub fn of<T>(request: &Request<T>) -> Credentials {
        let extensions = request.extensions();
        // Every socket has a peer. Only a call through `Services::routes` has none.
        let own_process = || Arc::new(Peer::new((Ipv4Addr::LOCALHOST, 0).into(), None, None));
        Credentials {
            peer: extensions.get().cloned().unwrap_or_else(own_process),
            authorization: request.metadata().get("authorization").map(|it| it.as_bytes().into()),
            foreign_host: extensions.get::<ForeignHost>().is_some(),
        }
    }

    /// The password of an `authorization: Basic` header for `user`.
    fn password(&self, user: &str) -> Result<Option<Vec<u8>>> {
        let Some(header) = &self.authorization else { return Ok(None) };
        if self.peer.tls.is_none() {
            return Err(refusal("a password in a header is accepted only with TLS")
                .hint("Connect with TLS, or prove the password with Access.Login."));
        }
        let pair = read_basic(header).unwrap_or_default();
        Ok(pair.strip_prefix(format!("{user}:").as_bytes()).map(<[u8]>::to_vec))
    }
}

impl Services {
    /// The authentication methods that `pg_hba.conf` allows `user` for `target`. Without a target,
    /// returns the methods for every database and for replication.
    fn methods(
        &self,
        peer: &Peer,
        user: &str,
        account: &Account,
        target: Option<Target>,
    ) -> Result<Vec<Method>> {
        let address = peer.address.ip();
        let encrypted = peer.tls.is_some();
        let groups = &account.groups;
        let method =
            |target| self.gate.method(&Attempt { address, encrypted, user, groups, target });
        if let Some(target) = target {
            return method(target).map(|method| vec![method]);
        }
        let databases = self.engine.current_catalog().databases();
        let mut methods: Vec<_> =
            databases.iter().filter_map(|it| method(Target::Database(&it.name)).ok()).collect();
        match method(Target::Replication) {
            Err(refused) if methods.is_empty() => return Err(refused),
            replication => methods.extend(replication.ok()),
        }
        Ok(methods)
    }

    fn verifier(&self, user: &str, account: &Account) -> Verifier {
        Verifier::of(user, account.verifier.as_deref(), self.engine.wal().segments().system().0)
    }

    /// Authenticates the caller, and checks that its role has the [`Access`] that the method needs.
    pub(crate) fn authorize(&self, caller: &Caller) -> Result<()> {
        let credentials = &caller.credentials;
        let user = caller.client.user.as_str();
        let peer = &credentials.peer;
        if user == MEMBER_USER {
            return self.authorize_member(caller);
        }
        let account = self.engine.admission().account(user);
        let methods = self.methods(peer, user, &account, caller.hba_target())?;
        let trusted = methods.contains(&Method::Trust);
        if trusted && credentials.foreign_host {
            return Err(refusal("the request's host is not this server's")
                .hint("From a browser, call it localhost or use its address."));
        }
        if !trusted && (account.role.is_none() || *peer.proven.lock() != account.role) {
            let is_correct = |password: Vec<u8>| {
                tokio::task::block_in_place(|| self.verifier(user, &account).accepts(&password))
            };
            if !credentials.password(user)?.is_some_and(is_correct) {
                tracing::warn!(client = %peer.address, "{}", wrong_password(user));
                return Err(wrong_password(user)
                    .hint("Give the password with password=, PGPASSWORD or ~/.pgpass."));
            }
            *peer.proven.lock() = account.role;
        }
        let admission = self.engine.admission();
        match caller.access {
            Access::Monitor => self.require_monitoring_role(user),
            Access::Administer => admission.require_login(user, RoleFlag::Superuser),
            Access::Inspect | Access::Replicate | Access::Decode => {
                admission.require_login(user, RoleFlag::Replication)
            }
        }?;
        peer.admit();
        Ok(())
    }

    /// Lets in a member of the group, which proves that it holds the cluster key in place of a role.
    /// An old backup holds that key too, so `pg_hba.conf` must still let someone in from its address.
    fn authorize_member(&self, caller: &Caller) -> Result<()> {
        let Credentials { peer, foreign_host, .. } = &caller.credentials;
        self.gate.require_known(peer.address.ip())?;
        let method =
            self.methods(peer, MEMBER_USER, &Account::default(), Some(Target::Replication));
        let is_trusted = method == Ok(vec![Method::Trust]) && !foreign_host;
        if !is_trusted && *peer.proven.lock() != Some(MEMBER_ROLE) {
            return Err(Session::stranger());
        }
        let is_group = !self.engine.roster().leaders_members().is_empty()
            || !self.engine.roster().members().is_empty();
        if !is_group || !matches!(caller.access, Access::Inspect | Access::Replicate) {
            return Err(denied(format_args!("for \"{MEMBER_USER}\""))
                .detail("That name serves only for the members of a group to stream its log."));
        }
        peer.admit();
        Ok(())
    }

    /// Fails unless `user` may read the node's report, which lists sessions and their addresses.
    fn require_monitoring_role(&self, user: &str) -> Result<Oid> {
        let role = self.engine.admission().require_login(user, RoleFlag::Login)?;
        let may_watch = self.engine.current_catalog().authority(role, None).acts_as(READ_ALL_STATS)
            || self.engine.admission().require_login(user, RoleFlag::Replication).is_ok();
        may_watch.then_some(role).ok_or_else(|| {
            denied("to watch the server")
                .detail("Only members of pg_monitor and roles with REPLICATION may see its status.")
        })
    }

    /// Fails unless an HTTP request comes from a role that may read the node's report. A request
    /// that names no role is taken to come from the bootstrap superuser. This function blocks.
    ///
    /// The error 28P01 makes a browser ask for a password, so it is returned only under TLS.
    pub(crate) fn authorize_request(
        &self,
        request: &http::request::Parts,
        peer: &Peer,
    ) -> Result<()> {
        let header = request.headers.get(http::header::AUTHORIZATION);
        let given = header.map(|header| {
            let mut user = read_basic(header.as_bytes())?;
            let password = user.split_off(user.iter().position(|byte| *byte == b':')?);
            Some((String::from_utf8(user).ok()?, password[1..].to_vec()))
        });
        let malformed =
            || violation("the Authorization header is not \"Basic base64(user:password)\"");
        let (user, password) =
            given.unwrap_or(Some((SUPERUSER.into(), Vec::new()))).ok_or_else(malformed)?;
        let needs_tls = || {
            refusal("over HTTP, a password is accepted only with TLS")
                .hint("Turn ssl on and use https://, or run wakeline status, which needs no TLS.")
        };
        if peer.tls.is_none() && !password.is_empty() {
            return Err(needs_tls());
        }
        let account = self.engine.admission().account(&user);
        let methods = self.methods(peer, &user, &account, None);
        let trusted = methods.as_ref().is_ok_and(|methods| methods.contains(&Method::Trust));
        let may_watch = || self.require_monitoring_role(&user).map(drop);
        if header.is_none() && peer.tls.is_some() && !(trusted && may_watch().is_ok()) {
            return Err(Error::new(SqlState::INVALID_PASSWORD, "give a user and a password"));
        }
        methods?;
        if trusted {
            self.require_own_host(request)?;
        } else if peer.tls.is_none() {
            return Err(needs_tls());
        } else if !self.verifier(&user, &account).accepts(&password) {
            tracing::warn!(client = %peer.address, "{}", wrong_password(&user));
            return Err(wrong_password(&user));
        }
        may_watch()
    }

    /// Like [`check_host`], but applies to every client, because a page's GET to its own origin
    /// carries no `Origin` header.
    fn require_own_host(&self, request: &http::request::Parts) -> Result<()> {
        let settings = self.engine.config().current();
        let headers = request.headers.get_all(http::header::HOST);
        let of_headers =
            headers.iter().map(|it| http::uri::Authority::try_from(it.as_bytes()).ok());
        let mut named = of_headers.chain(request.uri.authority().cloned().map(Some));
        let is_own = |host: &str| is_own_name(host) || settings.is_http_host_name(host);
        match named.all(|authority| authority.is_some_and(|it| is_own(it.host()))) {
            true => Ok(()),
            false => Err(refusal("the request's host is not this server's")
                .hint("Call it localhost, use its address, or add the name to http_host_names.")),
        }
    }

    fn log_in(&self, peer: &Peer, request: LoginRequest) -> Result<LoginResponse> {
        let LoginRequest { user, message, bound } = request;
        if user.len() + message.len() > LOGIN_BYTES_MAX {
            return Err(violation("the login request is too long"));
        }
        if user.is_empty() {
            let begun = peer.exchange.lock().take();
            let (user, role, exchange) = begun.ok_or_else(|| violation("no login has begun"))?;
            let proof = exchange.finish(&message)?.ok_or_else(|| {
                tracing::warn!(client = %peer.address, "{}", wrong_password(&user));
                wrong_password(&user)
            })?;
            *peer.proven.lock() = role;
            return Ok(LoginResponse { message: proof.into() });
        }
        let (role, verifier) = if user == MEMBER_USER {
            self.gate.require_known(peer.address.ip())?;
            let key = self.roles.member_key().ok_or_else(Session::stranger)?;
            (Some(MEMBER_ROLE), Verifier::of_secret(&key.member_password()))
        } else {
            let account = self.engine.admission().account(&user);
            // Start an exchange only if a rule asks for a password, so that passwords cannot be
            // guessed from other addresses.
            if !self.methods(peer, &user, &account, None)?.contains(&Method::Scram) {
                return Ok(LoginResponse::default());
            }
            (account.role, self.verifier(&user, &account))
        };
        if message.is_empty() {
            return Ok(LoginResponse::default());
        }
        let exchange = Exchange::begin(verifier, &message, bound, peer.binding.as_deref())?;
        let response = LoginResponse { message: exchange.challenge().to_vec() };
        *peer.exchange.lock() = Some((user, role, exchange));
        Ok(response)
    }
}

#[tonic::async_trait]
impl access_server::Access for Services {
    async fn login(
        &self,
        request: Request<LoginRequest>,
    ) -> Result<Response<LoginResponse>, Status> {
        let response = self.log_in(&Credentials::of(&request).peer, request.into_inner());
        response.map(Response::new).map_err(|error| to_status(&error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_browser_must_call_the_server_by_its_own_name() {
        for (host, header, foreign) in [
            ("page.example", "origin", true),
            ("page.example", "user-agent", false),
            ("localhost:5432", "origin", false),
            ("[::1]:5432", "origin", false),
        ] {
            let request = http::Request::post(format!("https://{host}/")).header(header, "x");
            let checked = check_host(request.body(()).unwrap());
            assert_eq!(checked.extensions().get::<ForeignHost>().is_some(), foreign, "{host}");
        }
    }
}
