//! The client's side of SCRAM. The implementation in `postgres-protocol` is not used because it
//! allows at most 100,000 iterations, and servers often set `scram_iterations` higher.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use sha2::{Digest, Sha256};
use wakeline_types::{Error, Result, SqlState};

use super::{Key, Keys, are_equal, decode_key, exclusive_or, malformed, new_nonce, sign};
use crate::Password;

/// Hashing cannot be interrupted, so a server must not be able to ask for hours of it.
const ITERATIONS_MAX: u32 = 10_000_000;

/// Whether the exchange is tied to the server's certificate.
pub enum Binding {
    /// The exchange is bound to the certificate that has this hash.
    To(Vec<u8>),
    /// The client supports channel binding, but the server did not offer it.
    NotOffered,
    Without,
}

/// The client's state in one SCRAM exchange, between its first message and the server's challenge.
pub struct Claim {
    password: Password,
    header: &'static str,
    channel: Vec<u8>,
    nonce: String,
}

impl Claim {
    pub fn new(password: Password, binding: Binding) -> Result<Claim> {
        let (header, channel) = match binding {
            Binding::To(hash) => ("p=tls-server-end-point,,", hash),
            Binding::NotOffered => ("y,,", Vec::new()),
            Binding::Without => ("n,,", Vec::new()),
        };
        Ok(Claim { password, header, channel, nonce: new_nonce()? })
    }

    /// The first message without its header. The user name is empty, because the server already
    /// knows it from the start of the connection.
    fn first_without_header(&self) -> String {
        format!("n=,r={}", self.nonce)
    }

    pub fn first_message(&self) -> Vec<u8> {
        (self.header.to_owned() + &self.first_without_header()).into_bytes()
    }

    /// Computes the client's proof, and the proof that the server must send back. This is the slow
    /// step, because it hashes the password.
    pub fn prove(self, challenge: &[u8]) -> Result<(Vec<u8>, ExpectedProof)> {
        let challenge = str::from_utf8(challenge).map_err(|_| malformed("It is not UTF-8."))?;
        let mut attributes = challenge.split(',');
        let mut next = |name| attributes.next().and_then(|it| it.strip_prefix(name));
        let nonce = next("r=").filter(|nonce| nonce.starts_with(&self.nonce));
        let nonce = nonce.ok_or_else(|| malformed("Its nonce is not the client's."))?;
        let salt = next("s=").and_then(|salt| BASE64.decode(salt).ok());
        let salt = salt.ok_or_else(|| malformed("It has no salt."))?;
        let iterations = next("i=").and_then(|count| count.parse().ok()).filter(|it| *it > 0);
        let iterations = iterations.ok_or_else(|| malformed("It has no count of iterations."))?;
        if iterations > ITERATIONS_MAX {
            let message = format!("the server asks for {iterations} iterations of SCRAM");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message).hint(format!(
                "Set the password again, with scram_iterations at most {ITERATIONS_MAX}."
            )));
        }
        let keys = Keys::derive(self.password.expose(), &salt, iterations);
        let channel = BASE64.encode([self.header.as_bytes(), &self.channel].concat());
        let signed = format!("c={channel},r={nonce}");
        let transcript = format!("{},{challenge},{signed}", self.first_without_header());
        let signature = sign(&Sha256::digest(keys.client), transcript.as_bytes());
        let proof = BASE64.encode(exclusive_or(keys.client, signature));
        let expected = ExpectedProof(sign(&keys.server, transcript.as_bytes()));
        Ok((format!("{signed},p={proof}").into_bytes(), expected))
    }
}

/// The server signature that the client expects. Only a server that has the password's verifier can
/// compute it.
pub struct ExpectedProof(Key);

impl ExpectedProof {
    pub fn check(self, message: &[u8]) -> Result<()> {
        let first = str::from_utf8(message).ok().and_then(|text| text.split(',').next());
        match first.and_then(|attribute| decode_key(attribute.strip_prefix("v=")?)) {
            Some(proof) if are_equal(proof, self.0) => Ok(()),
            _ => Err(malformed("The server did not prove that it knows the password.")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Exchange, Verifier};

    fn claim(password: &str) -> Claim {
        Claim::new(Password::new(password.as_bytes()), Binding::To(b"ours".into())).unwrap()
    }

    #[test]
    fn both_ends_prove_themselves_and_a_stale_proof_does_not_pass() {
        let stored = Verifier::to_store("pässword").unwrap();
        let attempt = |password| {
            let claim = claim(password);
            let verifier = Verifier::of("ann", Some(&stored), 0);
            let exchange = Exchange::begin(verifier, &claim.first_message(), true, Some(b"ours"));
            let exchange = exchange.unwrap();
            let (proof, expected) = claim.prove(exchange.challenge()).unwrap();
            (exchange.finish(&proof).unwrap(), expected)
        };
        let (answer, expected) = attempt("pa\u{308}ssword");
        let answer = answer.unwrap();
        assert_eq!(expected.check(answer.as_bytes()), Ok(()));
        assert!(attempt("pässword").1.check(answer.as_bytes()).is_err());
        assert_eq!(attempt("password").0, None);
    }

    #[test]
    fn a_faulty_or_endless_challenge_is_refused() {
        for (challenge, code) in [
            ("r=other,s=c2FsdA==,i=1", "08P01"),
            ("r=NONCEx,s=!,i=1", "08P01"),
            ("r=NONCEx,s=c2FsdA==,i=0", "08P01"),
            ("r=NONCEx,s=c2FsdA==,i=2147483647", "54000"),
        ] {
            let claim = claim("p");
            let challenge = challenge.replace("NONCE", &claim.nonce);
            assert_eq!(claim.prove(challenge.as_bytes()).err().unwrap().code.as_str(), code);
        }
    }
}
