//! Proving who is at each end of a connection: passwords, SCRAM and TLS, with libpq's options.
//!
//! A server asks its [`Gate`] how each [`Attempt`] must prove itself, and runs an [`Exchange`].
//!
//! A blocking client of the PostgreSQL protocol calls [`with_encryption`]. Within it, it opens a
//! [`socket`], passes it to [`Stream::negotiate`], sends its start-up packet, and offers each message
//! to [`Login::answer`]. An asynchronous one gives [`ClientTls`] to `tokio-rustls`.
//!
//! Invariants:
//! - A password is sent only inside TLS, and is part of no error and no `Debug` output.
//! - An option that asks for protection is honoured or refused, never ignored.
//! - A handshake that fails is an error. Only a server that has no TLS, or whose rules refuse it, is
//!   then tried in the clear.
//!
//! Lock order: the gate's two locks are leaves.

mod certificate;
mod client_tls;
mod der;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod gate;
pub mod hosts;
mod login;
mod password;
mod pem;
mod rules;
mod scram;
mod signatures;
pub mod socket;
mod stream;
mod trust;
mod verifier;
mod version1;

pub use certificate::channel_binding;
pub use client_tls::{
    ClientTls, Encryption, HTTP1_ALPN, HTTP2_ALPN, POSTGRESQL_ALPN, with_encryption,
};
pub use gate::{Gate, ServerTls, describe_tls};
pub use login::{Login, check_method};
pub use password::{Password, password, password_file_warning};
pub use rules::{Attempt, Method, RULES_FILE, Rule, RulesFile, SAMPLE_RULES, Target};
pub use scram::{Binding, Claim, Exchange, ExpectedProof, Verifier, wrong_password};
pub use stream::{Stream, offers_tls};
