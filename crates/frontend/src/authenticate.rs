//! Authenticates a client as `pg_hba.conf` requires.

use std::time::Instant;

use wakeline_auth::{Attempt, Exchange, Gate, Method, Target, Verifier, wrong_password};
use wakeline_engine::{Account, Engine};
use wakeline_types::{Error, Result, SqlState};

use crate::port::{Fields, Port, client_left, violation};
use crate::startup::Startup;

const SCRAM: &str = "SCRAM-SHA-256";
const BOUND_SCRAM: &str = "SCRAM-SHA-256-PLUS";

/// The codes of AuthenticationSASL, AuthenticationSASLContinue and AuthenticationSASLFinal.
const OFFER: u32 = 10;
const CHALLENGE: u32 = 11;
const PROOF: u32 = 12;

/// What an authenticated client may do beyond its own database.
pub(crate) struct Login {
    /// Whether a `replication` line admits the client too. Without one it may read neither the raw
    /// log nor a base backup, which hold every database and the cluster key.
    pub physical_replication: Result<()>,
}

pub(crate) fn authenticate(
    engine: &Engine,
    gate: &Gate,
    port: &mut Port,
    startup: &Startup,
    deadline: Instant,
) -> Result<Login> {
    let user = &startup.user;
    let account = engine.admission().account(user);
    let attempt = Attempt {
        address: port.peer().ok_or_else(client_left)?.ip(),
        encrypted: port.tls().is_some(),
        user,
        groups: &account.groups,
        target: startup.database().map_or(Target::Replication, Target::Database),
    };
    let method = gate.method(&attempt)?;
    if method != Method::Trust {
        check_password(engine, port, user, &account, deadline)?;
    }
    let physical = gate.method(&Attempt { target: Target::Replication, ..attempt });
    let physical_replication = physical.and_then(|needed| {
        if needed == Method::Trust || method != Method::Trust {
            return Ok(());
        }
        let message = "pg_hba.conf asks for a password for physical replication";
        Err(Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message))
    });
    let hint = "Base backups and physical replication need a \"replication\" line in pg_hba.conf. \
                Connect with replication=true.";
    Ok(Login { physical_replication: physical_replication.map_err(|error| error.hint(hint)) })
}

/// Carries out a SCRAM exchange.
fn check_password(
    engine: &Engine,
    port: &mut Port,
    user: &str,
    account: &Account,
    deadline: Instant,
) -> Result<()> {
    let binding = port.binding.clone();
    let mechanisms = if binding.is_some() { &[BOUND_SCRAM, SCRAM][..] } else { &[SCRAM] };
    port.outbox.authentication(OFFER, (mechanisms.join("\0") + "\0\0").as_bytes());
    let choice = port.read_auth_response(deadline)?;
    let mut fields = Fields::new(&choice);
    let mechanism = fields.string()?;
    let first = fields.value()?.unwrap_or_default();
    fields.end()?;
    if !mechanisms.contains(&mechanism) {
        return Err(violation("client selected an invalid SASL authentication mechanism"));
    }
    let secret = engine.wal().segments().system().0;
    let verifier = Verifier::of(user, account.verifier.as_deref(), secret);
    let exchange = Exchange::begin(verifier, first, mechanism == BOUND_SCRAM, binding.as_deref())?;
    port.outbox.authentication(CHALLENGE, exchange.challenge());
    let proof = exchange.finish(&port.read_auth_response(deadline)?)?;
    // The role may have been dropped or renamed during the exchange, and another given its name.
    let proof = proof.filter(|_| engine.admission().account(user).role == account.role);
    port.outbox.authentication(PROOF, proof.ok_or_else(|| wrong_password(user))?.as_bytes());
    Ok(())
}
