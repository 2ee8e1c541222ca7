//! Making a client prove who it is, as `pg_hba.conf` says.

use std::time::Instant;

use wakeline_auth::{Attempt, Exchange, Gate, Method, Target, Verifier, wrong_password};
use wakeline_engine::Engine;
use wakeline_types::Result;

use crate::startup::Startup;
use crate::wire::{Fields, Wire, client_left, violation};

const SCRAM: &str = "SCRAM-SHA-256";
const BOUND_SCRAM: &str = "SCRAM-SHA-256-PLUS";

/// The numbers of the authentication messages of SASL.
const OFFER: u32 = 10;
const CHALLENGE: u32 = 11;
const PROOF: u32 = 12;

pub(crate) fn authenticate(
    engine: &Engine,
    gate: &Gate,
    wire: &mut Wire,
    startup: &Startup,
    deadline: Instant,
) -> Result<()> {
    let (user, account) = (&startup.user, engine.account(&startup.user));
    let attempt = Attempt {
        address: wire.peer().ok_or_else(client_left)?.ip(),
        encrypted: wire.tls().is_some(),
        user,
        groups: &account.groups,
        target: startup.database().map_or(Target::Replication, Target::Database),
    };
    if gate.method(&attempt)? == Method::Trust {
        return Ok(());
    }

    let binding = wire.binding.clone();
    let mechanisms = if binding.is_some() { &[BOUND_SCRAM, SCRAM][..] } else { &[SCRAM] };
    wire.outbox.authentication(OFFER, (mechanisms.join("\0") + "\0\0").as_bytes());
    let choice = wire.ask(deadline)?;
    let mut fields = Fields::new(&choice);
    let (mechanism, first) = (fields.string()?, fields.value()?.unwrap_or_default());
    fields.end()?;
    if !mechanisms.contains(&mechanism) {
        return Err(violation("client selected an invalid SASL authentication mechanism"));
    }
    let secret = engine.wal().segments().system().0;
    let verifier = Verifier::of(user, account.verifier.as_deref(), secret);
    let exchange = Exchange::begin(verifier, first, mechanism == BOUND_SCRAM, binding.as_deref())?;
    wire.outbox.authentication(CHALLENGE, exchange.challenge());
    let proof = exchange.finish(&wire.ask(deadline)?)?;
    // The name may have passed to another role while the client took its time.
    let proof = proof.filter(|_| engine.account(user).role == account.role);
    wire.outbox.authentication(PROOF, proof.ok_or_else(|| wrong_password(user))?.as_bytes());
    Ok(())
}
