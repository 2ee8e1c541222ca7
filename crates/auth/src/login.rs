//! A client's side of authentication in the PostgreSQL protocol. It does no I/O.

use std::io;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{SCRAM_SHA_256, SCRAM_SHA_256_PLUS};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::{Binding, Claim, ExpectedProof, Password, Stream, password};

/// Marks an error in which the client refuses the server, rather than the other way round.
pub(crate) const CLIENTS_REFUSAL: &str = "check_method";

pub struct Login {
    server: ConnInfo,
    encrypted: bool,
    binding: Option<Vec<u8>>,
    /// The SCRAM state while the client waits for the server's challenge.
    claim: Option<Claim>,
    /// The SCRAM state while the client waits for the server's proof.
    expected: Option<ExpectedProof>,
    method: &'static str,
    bound: bool,
    accepted: bool,
}

impl Login {
    pub fn new(server: &ConnInfo, stream: &Stream) -> Login {
        let wanted = server.get("channel_binding") != Some("disable");
        Login {
            server: server.clone(),
            encrypted: stream.is_encrypted(),
            binding: stream.channel_binding().filter(|_| wanted),
            claim: None,
            expected: None,
            method: "none",
            bound: false,
            accepted: false,
        }
    }

    /// Handles one message from the server. Call this for every message up to the first
    /// `ReadyForQuery`.
    ///
    /// Returns whether the message was part of authentication. If it was, the caller must send the
    /// contents of `reply`, which may be empty.
    pub fn answer(&mut self, message: &Message, reply: &mut BytesMut) -> Result<bool> {
        match message {
            Message::ErrorResponse(_) | Message::NoticeResponse(_) => return Ok(false),
            _ if self.accepted => return Ok(false),
            Message::AuthenticationOk if self.claim.is_none() && self.expected.is_none() => {
                self.agree_to(self.method)?;
                self.accepted = true;
            }
            Message::AuthenticationSasl(offer) => {
                let offered: Vec<_> = offer.mechanisms().collect().map_err(failed)?;
                self.begin_scram(&offered, reply)?;
            }
            Message::AuthenticationSaslContinue(challenge) => {
                let claim = self.claim.take().ok_or_else(unexpected_message)?;
                let (proof, expected) = claim.prove(challenge.data())?;
                frontend::sasl_response(&proof, reply).map_err(failed)?;
                self.expected = Some(expected);
            }
            Message::AuthenticationSaslFinal(proof) => {
                self.expected.take().ok_or_else(unexpected_message)?.check(proof.data())?;
            }
            Message::AuthenticationMd5Password(challenge) => {
                let password = self.password_for("md5")?;
                let user = self.server.user();
                let hash = md5_hash(user.as_bytes(), password.expose(), challenge.salt());
                frontend::password_message(hash.as_bytes(), reply).map_err(failed)?;
            }
            Message::AuthenticationCleartextPassword if self.encrypted => {
                let password = self.password_for("password")?;
                frontend::password_message(password.expose(), reply).map_err(failed)?;
            }
            Message::AuthenticationCleartextPassword => {
                return Err(refusal("the server asked for a password in the clear")
                    .hint("Use scram-sha-256 in its pg_hba.conf, or connect with TLS."));
            }
            Message::AuthenticationGss | Message::AuthenticationSspi => {
                return Err(Error::unsupported("the server's authentication method"));
            }
            _ => return Err(unexpected_message()),
        }
        Ok(true)
    }

    fn begin_scram(&mut self, offered: &[&str], reply: &mut BytesMut) -> Result<()> {
        let (mechanism, binding) = match self.binding.take() {
            Some(data) if offered.contains(&SCRAM_SHA_256_PLUS) => {
                (SCRAM_SHA_256_PLUS, Binding::To(data))
            }
            Some(_) => (SCRAM_SHA_256, Binding::NotOffered),
            None => (SCRAM_SHA_256, Binding::Without),
        };
        if !offered.contains(&mechanism) {
            return Err(Error::unsupported("the server's authentication method"));
        }
        self.bound = mechanism == SCRAM_SHA_256_PLUS;
        let claim = Claim::new(self.password_for("scram-sha-256")?, binding)?;
        frontend::sasl_initial_response(mechanism, &claim.first_message(), reply)
            .map_err(failed)?;
        self.claim = Some(claim);
        Ok(())
    }

    fn password_for(&mut self, method: &'static str) -> Result<Password> {
        if std::mem::replace(&mut self.method, method) != "none" {
            return Err(unexpected_message());
        }
        self.agree_to(method)?;
        password(&self.server).ok_or_else(|| {
            Error::new(
                SqlState::INVALID_PASSWORD,
                "the server wants a password, and none was given",
            )
            .hint("Give it with password=, PGPASSWORD or a line in ~/.pgpass.")
        })
    }

    fn agree_to(&self, method: &str) -> Result<()> {
        check_method(&self.server, method, self.bound)
    }
}

/// Fails unless `require_auth` and `channel_binding` allow authentication by `method`.
pub fn check_method(server: &ConnInfo, method: &str, bound: bool) -> Result<()> {
    if let Some(list) = server.get("require_auth") {
        // A list such as `!password,!md5` names the methods that are forbidden.
        let is_deny_list = list.starts_with('!');
        let is_listed = list.split(',').any(|part| part.trim_start_matches('!') == method);
        let is_allowed = if is_deny_list { !is_listed } else { is_listed };
        if !is_allowed {
            let message =
                format!("authentication by \"{method}\" does not meet require_auth={list}");
            return Err(refusal(message).routine(CLIENTS_REFUSAL));
        }
    }
    if server.get("channel_binding") == Some("require") && !bound {
        return Err(refusal("channel binding is required, but the server did not use it")
            .hint("It needs TLS and scram-sha-256.")
            .routine(CLIENTS_REFUSAL));
    }
    Ok(())
}

fn refusal(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
}

fn unexpected_message() -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, "unexpected message during authentication")
}

fn failed(cause: io::Error) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, format!("could not authenticate: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    /// Feeds these authentication requests to a client without TLS, and returns its replies.
    fn answer(options: &str, requests: &[&[u8]]) -> Result<BytesMut> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = Stream::Plain(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let mut login = Login::new(&options.parse()?, &stream);
        let mut reply = BytesMut::new();
        for body in requests {
            let frame = [b"R", &(body.len() as u32 + 4).to_be_bytes()[..], body].concat();
            login.answer(&Message::parse(&mut frame[..].into()).unwrap().unwrap(), &mut reply)?;
        }
        Ok(reply)
    }

    #[test]
    fn a_server_gets_no_clear_password_and_cannot_skip_its_proof() {
        let ok = b"\0\0\0\0";
        let clear = b"\0\0\0\x03";
        let scram = b"\0\0\0\x0aSCRAM-SHA-256\0\0";
        let code = |options: &str, requests: &[&[u8]]| {
            answer(options, requests).unwrap_err().code.to_string()
        };
        assert!(answer("password=p", &[ok]).unwrap().is_empty());
        assert_eq!(code("password=p", &[clear]), "28000");
        assert_eq!(code("password=p", &[scram, ok]), "08P01");
        assert_eq!(code("require_auth=scram-sha-256", &[ok]), "28000");
        assert_eq!(code("password=p channel_binding=require", &[scram]), "28000");
    }
}
