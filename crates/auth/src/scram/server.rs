//! The server's side of SCRAM, and the verifiers that it stores.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use sha2::{Digest, Sha256};
use wakeline_types::{Error, Result, SqlState};

use super::{Key, Keys, are_equal, decode_key, exclusive_or, malformed, new_nonce, sign};

const PREFIX: &str = "SCRAM-SHA-256$";
const ITERATIONS: u32 = 4096;
/// The limit on a verifier's iterations. To check a password that arrives in a request header, the
/// server itself must compute that many hashes.
const ITERATIONS_MAX: u32 = 1_000_000;
const SALT_BYTES: usize = 16;
const PASSWORD_BYTES_MAX: usize = 1024;
const VERIFIER_BYTES_MAX: usize = 512;

/// The error for a failed login. It is the same for a wrong password, a role without a password and
/// an unknown role, so that it does not reveal which roles exist.
pub fn wrong_password(user: &str) -> Error {
    let message = format!("password authentication failed for user \"{user}\"");
    Error::new(SqlState::INVALID_PASSWORD, message)
}

/// The stored form of a password. It can check a client's proof, but cannot produce one.
#[derive(Clone)]
pub struct Verifier {
    iterations: u32,
    salt: Vec<u8>,
    stored_key: Key,
    server_key: Key,
}

impl Verifier {
    /// Returns the verifier to store for `PASSWORD 'given'`. `given` may already be a verifier,
    /// which a client computes so that it never has to send the password.
    pub fn to_store(given: &str) -> Result<String> {
        let limit_error =
            |message: String| Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        let digits = given.strip_prefix("md5").filter(|digits| digits.len() == 32);
        match Verifier::parse(given) {
            Some(made) if made.iterations > ITERATIONS_MAX || given.len() > VERIFIER_BYTES_MAX => {
                limit_error(format!(
                    "a verifier has at most {ITERATIONS_MAX} iterations and {VERIFIER_BYTES_MAX} bytes"
                ))
            }
            Some(_) => Ok(given.to_owned()),
            None if given.len() > PASSWORD_BYTES_MAX => {
                limit_error(format!("a password has at most {PASSWORD_BYTES_MAX} bytes"))
            }
            None if digits.is_some_and(|it| it.bytes().all(|byte| byte.is_ascii_hexdigit())) => {
                Err(Error::unsupported("an MD5 password")
                    .hint("Set it anew with psql's \\password."))
            }
            None => Ok(postgres_protocol::password::scram_sha_256(given.as_bytes())),
        }
    }

    /// Whether `given` is the empty password, or a verifier for the empty password.
    pub fn is_of_nothing(given: &str) -> bool {
        let made = Verifier::parse(given).filter(|made| made.iterations <= ITERATIONS_MAX);
        given.is_empty() || made.is_some_and(|made| made.accepts(b""))
    }

    fn parse(text: &str) -> Option<Verifier> {
        let (derivation, keys) = text.strip_prefix(PREFIX)?.split_once('$')?;
        let (iterations, salt) = derivation.split_once(':')?;
        let (stored_key, server_key) = keys.split_once(':')?;
        Some(Verifier {
            iterations: iterations.parse().ok().filter(|count| *count > 0)?,
            salt: BASE64.decode(salt).ok()?,
            stored_key: decode_key(stored_key)?,
            server_key: decode_key(server_key)?,
        })
    }

    /// Returns the user's `stored` verifier or, if there is none, a mock verifier that accepts no
    /// proof. The mock's salt is derived from the user's name and the cluster's `secret`. It is
    /// therefore the same on every attempt, like a real salt, and does not reveal whether the role
    /// exists.
    pub fn of(user: &str, stored: Option<&str>, secret: u64) -> Verifier {
        stored.and_then(Verifier::parse).unwrap_or_else(|| Verifier {
            iterations: ITERATIONS,
            salt: sign(&secret.to_be_bytes(), user.as_bytes())[..SALT_BYTES].to_vec(),
            // No input is known to hash to this.
            stored_key: Key::default(),
            server_key: Key::default(),
        })
    }

    /// A verifier for a password that is as random as a key, and so needs no stretching.
    pub fn of_secret(secret: &str) -> Verifier {
        let salt = vec![0; SALT_BYTES];
        let keys = Keys::derive(secret.as_bytes(), &salt, 1);
        let stored_key = Sha256::digest(keys.client).into();
        Verifier { iterations: 1, salt, stored_key, server_key: keys.server }
    }

    /// Checks a plain-text password. This takes milliseconds at the usual number of iterations.
    pub fn accepts(self, password: &[u8]) -> bool {
        self.matches_client_key(Keys::derive(password, &self.salt, self.iterations).client)
    }

    fn matches_client_key(&self, client_key: Key) -> bool {
        are_equal(Sha256::digest(client_key).into(), self.stored_key)
    }
}

/// The server's state in one SCRAM exchange, between its challenge and the client's proof.
pub struct Exchange {
    verifier: Verifier,
    client_first: String,
    challenge: String,
    /// The required prefix of the client's final message: the channel binding and the nonce.
    expected: String,
}

impl Exchange {
    /// Handles the client's first message. `bound` says whether the client chose
    /// `SCRAM-SHA-256-PLUS`, which the server offers if the connection has channel `binding` data.
    pub fn begin(
        verifier: Verifier,
        message: &[u8],
        bound: bool,
        binding: Option<&[u8]>,
    ) -> Result<Exchange> {
        let text = str::from_utf8(message).map_err(|_| malformed("It is not UTF-8."))?;
        let [flag, "", client_first] = text.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return Err(malformed("It has no header, or names another identity."));
        };
        let data = match (flag, bound, binding) {
            ("p=tls-server-end-point", true, Some(data)) => data,
            ("n", false, _) | ("y", false, None) => &[],
            // The flag "y" says that the client saw no offer of channel binding. If the server made
            // one, an attacker has removed it.
            _ => return Err(malformed("Its channel binding is not what the server offered.")),
        };
        let mut attributes = client_first.split(',');
        let nonce = (attributes.next().filter(|name| name.starts_with("n=")))
            .and_then(|_| attributes.next()?.strip_prefix("r="))
            .filter(|nonce| nonce.bytes().all(|byte| byte.is_ascii_graphic()))
            .ok_or_else(|| malformed("It needs a name and then a nonce."))?;
        let nonce = nonce.to_owned() + &new_nonce()?;
        let salt = BASE64.encode(&verifier.salt);
        let channel = BASE64.encode([flag.as_bytes(), b",,", data].concat());
        Ok(Exchange {
            client_first: client_first.to_owned(),
            challenge: format!("r={nonce},s={salt},i={}", verifier.iterations),
            expected: format!("c={channel},r={nonce},"),
            verifier,
        })
    }

    pub fn challenge(&self) -> &[u8] {
        self.challenge.as_bytes()
    }

    /// Checks the client's proof. Returns the server's own proof, or `None` if the client's is
    /// wrong.
    pub fn finish(self, message: &[u8]) -> Result<Option<String>> {
        let text = str::from_utf8(message).ok().filter(|text| text.starts_with(&self.expected));
        let text = text.ok_or_else(|| malformed("Its channel binding or its nonce is wrong."))?;
        let (signed, proof) = text.rsplit_once(",p=").unwrap_or_default();
        let proof = decode_key(proof).ok_or_else(|| malformed("It has no proof."))?;
        let transcript = format!("{},{},{signed}", self.client_first, self.challenge);
        let Verifier { stored_key, server_key, .. } = self.verifier;
        let signature = sign(&stored_key, transcript.as_bytes());
        if !self.verifier.matches_client_key(exclusive_or(proof, signature)) {
            return Ok(None);
        }
        let server_proof = sign(&server_key, transcript.as_bytes());
        Ok(Some(format!("v={}", BASE64.encode(server_proof))))
    }
}

#[cfg(test)]
mod tests {
    use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

    use super::*;

    fn verifier(password: &str) -> Verifier {
        Verifier::of("ann", Some(&Verifier::to_store(password).unwrap()), 0)
    }

    #[test]
    fn only_the_password_fits_and_nothing_fits_a_stranger() {
        assert!(verifier("pässword").accepts("pa\u{308}ssword".as_bytes()));
        assert!(!verifier("password").accepts(b"Password"));
        assert!(!Verifier::of("nobody", None, 7).accepts(b""));
        assert_eq!(Verifier::of("nobody", None, 7).salt, Verifier::of("nobody", None, 7).salt);
    }

    #[test]
    fn a_proof_for_another_channel_or_a_hidden_offer_is_refused() {
        let attempt = |seen: ChannelBinding, bound| {
            let mut client = ScramSha256::new(b"p", seen);
            let exchange = Exchange::begin(verifier("p"), client.message(), bound, Some(b"ours"))?;
            client.update(exchange.challenge()).unwrap();
            let proof = exchange.finish(client.message())?.unwrap();
            Ok::<_, Error>(client.finish(proof.as_bytes()).is_ok())
        };
        assert_eq!(attempt(ChannelBinding::tls_server_end_point(b"ours".into()), true), Ok(true));
        assert!(attempt(ChannelBinding::tls_server_end_point(b"theirs".into()), true).is_err());
        assert!(attempt(ChannelBinding::unrequested(), false).is_err());
    }
}
