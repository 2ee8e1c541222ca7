//! The secret that the nodes of a cluster share, and how they prove that they hold it.

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState, random_u64};

/// The name under which members stream from each other. No role can have a name that begins with
/// `pg_`, and the password follows from the cluster key, so a group needs no role set up for it.
pub const MEMBER_USER: &str = "pg_wakeline_member";

/// The key is kept in the log, so exactly those who hold the data hold it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterKey([u64; 4]);

impl ClusterKey {
    pub fn random() -> ClusterKey {
        ClusterKey(std::array::from_fn(|_| random_u64()))
    }

    /// The password of [`MEMBER_USER`]. The key cannot be worked out from it.
    pub fn member_password(self) -> String {
        let digest = self.mac().chain_update(MEMBER_USER).finalize().into_bytes();
        digest.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// Adds the password to a connection string that names [`MEMBER_USER`]. Settings never hold it,
    /// because roles that may not read the data can read those.
    pub fn sign(self, mut server: ConnInfo) -> Result<ConnInfo> {
        if server.get("user") == Some(MEMBER_USER) {
            server.set("password", &self.member_password())?;
        }
        Ok(server)
    }

    fn mac(self) -> Hmac<Sha256> {
        let key = self.0.map(u64::to_le_bytes);
        Hmac::new_from_slice(key.as_flattened()).expect("HMAC takes any key")
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterKey(hidden)")
    }
}

/// A random number that one end of a conversation picks, so that no proof can be used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nonce(pub [u8; 16]);

impl Nonce {
    pub fn random() -> Nonce {
        Nonce((u128::from(random_u64()) << 64 | u128::from(random_u64())).to_le_bytes())
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Nonce> {
        bytes.try_into().map(Nonce).map_err(|_| {
            Error::new(SqlState::PROTOCOL_VIOLATION, "the peer's challenge is not 16 bytes long")
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaker {
    Caller,
    Callee,
}

/// One end of a conversation between two peers.
///
/// Each proof covers both nonces, the speaker and the message's place in the conversation. So a
/// message cannot be replayed, reordered or sent back to its author.
pub struct Session {
    key: ClusterKey,
    caller: Nonce,
    callee: Nonce,
    messages: u64,
}

impl Session {
    pub fn new(key: ClusterKey, caller: Nonce, callee: Nonce) -> Session {
        Session { key, caller, callee, messages: 0 }
    }

    /// The proof for the next message, which consists of `parts`.
    pub fn prove(&mut self, speaker: Speaker, parts: &[&[u8]]) -> Vec<u8> {
        self.next_mac(speaker, parts).finalize().into_bytes().to_vec()
    }

    /// Fails unless `proof` is the one for the next message.
    pub fn verify(&mut self, speaker: Speaker, parts: &[&[u8]], proof: &[u8]) -> Result<()> {
        self.next_mac(speaker, parts).verify_slice(proof).map_err(|_| Session::stranger())
    }

    /// The error for a node that does not hold this cluster's key.
    pub fn stranger() -> Error {
        let message = "the two nodes do not share a cluster key";
        Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
            .hint("They belong to different clusters, or one of them is a copy.")
    }

    fn next_mac(&mut self, speaker: Speaker, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.key.mac();
        mac.update(&self.caller.0);
        mac.update(&self.callee.0);
        mac.update(&[speaker as u8]);
        mac.update(&self.messages.to_le_bytes());
        for part in parts {
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        self.messages += 1;
        mac
    }
}
