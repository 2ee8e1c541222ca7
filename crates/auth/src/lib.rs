//! Proving who is at each end of a connection: passwords, SCRAM and TLS, with libpq's options.
//!
//! A blocking client of the PostgreSQL protocol calls [`with_encryption`]. Within it, it opens a
//! socket, passes it to [`Stream::negotiate`], sends its start-up packet, and offers each message
//! to [`Login::answer`]. An asynchronous one gives [`ClientTls`] to `tokio-rustls`.
//!
//! Invariants:
//! - A password is sent only inside TLS, and is part of no error and no `Debug` output.
//! - An option that asks for protection is honoured or refused, never ignored.
//!
//! No locks.

mod certificate;
mod client_tls;
mod login;
mod password;
mod stream;

pub use certificate::channel_binding;
pub use client_tls::{ClientTls, Encryption, POSTGRESQL_ALPN, with_encryption};
pub use login::{Login, check_method};
pub use password::{Password, password};
pub use stream::Stream;
