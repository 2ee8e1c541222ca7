//! Authentication of both ends of a connection: passwords, SCRAM and TLS, with libpq's options.
//!
//! A server asks its [`Gate`] which method a connection [`Attempt`] must authenticate with, and
//! then runs a SCRAM [`Exchange`] if one is needed.
//!
//! A blocking client of the PostgreSQL protocol calls [`with_encryption`]. In the callback, the
//! client opens a [`socket`], passes it to [`Stream::negotiate`], sends its start-up packet, and
//! gives each message from the server to [`Login::answer`]. An asynchronous client gives
//! [`ClientTls`] to `tokio-rustls` instead.
//!
//! Invariants:
//! - A password is sent only inside TLS, and never appears in an error or in `Debug` output.
//! - An option that asks for protection is honoured or refused, never ignored.
//! - A failed TLS handshake is an error. A client retries without TLS only if the server has no
//!   TLS, or if the server's rules refused the encrypted connection.
//!
//! Lock order: no other lock is taken while either of the gate's two locks is held.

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
pub use signatures::install_provider;
pub use stream::{Stream, offers_tls};
