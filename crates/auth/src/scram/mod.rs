//! SCRAM-SHA-256 (RFC 5802 and RFC 7677), and the keys that both ends derive. It does no I/O.

mod client;
mod server;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use wakeline_types::{Error, Result, SqlState};

pub use self::client::{Binding, Claim, ExpectedProof};
pub use self::server::{Exchange, Verifier, wrong_password};

const NONCE_BYTES: usize = 18;

type Key = [u8; 32];

fn sign(key: &[u8], message: &[u8]) -> Key {
    let keyed = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    keyed.chain_update(message).finalize().into_bytes().into()
}

fn exclusive_or(one: Key, other: Key) -> Key {
    std::array::from_fn(|at| one[at] ^ other[at])
}

/// Compares every byte, so that the time taken reveals nothing about the keys.
fn are_equal(one: Key, other: Key) -> bool {
    exclusive_or(one, other).into_iter().fold(0, |all, difference| all | difference) == 0
}

fn decode_key(text: &str) -> Option<Key> {
    BASE64.decode(text).ok()?.try_into().ok()
}

fn new_nonce() -> Result<String> {
    let mut nonce = [0; NONCE_BYTES];
    getrandom::fill(&mut nonce).map_err(|cause| {
        Error::new(SqlState::INTERNAL_ERROR, format!("could not make a nonce: {cause}"))
    })?;
    Ok(BASE64.encode(nonce))
}

fn malformed(detail: &str) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, "malformed SCRAM message").detail(detail)
}

/// The client key and the server key, both derived from the password.
struct Keys {
    client: Key,
    server: Key,
}

impl Keys {
    /// Derives the keys from a password. As in PostgreSQL, a password that SASLprep cannot
    /// normalise is used unchanged.
    fn derive(password: &[u8], salt: &[u8], iterations: u32) -> Keys {
        let normalised = str::from_utf8(password).ok().and_then(|it| stringprep::saslprep(it).ok());
        let normalised = normalised.filter(|text| !text.is_empty());
        let password = normalised.as_deref().map_or(password, str::as_bytes);
        let salted: Key = pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(password, salt, iterations);
        Keys { client: sign(&salted, b"Client Key"), server: sign(&salted, b"Server Key") }
    }
}
