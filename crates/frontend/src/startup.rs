//! The packets that open a connection.

use std::time::Instant;

use wakeline_auth::ServerTls;
use wakeline_types::{Error, Pid, Result, SqlState};
use wakeline_value::{Style, Type, Value, truncate_name};

use crate::port::{Fields, Port};

/// A first packet begins with a protocol version, or with one of these in its place.
const CANCEL_REQUEST: (u16, u16) = (1234, 5678);
const SSL_REQUEST: (u16, u16) = (1234, 5679);
const GSS_REQUEST: (u16, u16) = (1234, 5680);

const MAJOR_VERSION: u16 = 3;

/// Parameters with this prefix ask for extensions of the protocol.
const EXTENSION_PREFIX: &str = "_pq_.";

#[derive(Debug)]
pub(crate) enum Request {
    Start(Startup),
    Cancel { pid: Pid, secret: u32 },
}

/// What the `replication` parameter asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Sql,
    /// Replication commands, in no database.
    Physical,
    /// Replication commands and SQL.
    Logical,
}

#[derive(Debug)]
pub(crate) struct Startup {
    pub user: String,
    pub mode: Mode,
    pub parameters: Vec<(String, String)>,
    /// The protocol extensions that the client asked for. The server supports none.
    extensions: Vec<String>,
}

/// Reads packets until a start-up or a cancel request arrives. Declines newer protocol versions,
/// GSS encryption, and TLS if `tls` is `None`.
pub(crate) fn read_request(
    port: &mut Port,
    tls: Option<ServerTls>,
    deadline: Instant,
) -> Result<Request> {
    let mut answered = Vec::new();
    loop {
        let packet = port.read_first_packet(deadline)?;
        let mut fields = Fields::new(&packet);
        match (fields.u16()?, fields.u16()?) {
            request @ (SSL_REQUEST | GSS_REQUEST)
                if !answered.contains(&request) && port.tls().is_none() =>
            {
                fields.end()?;
                answered.push(request);
                match tls.clone().filter(|_| request == SSL_REQUEST) {
                    Some(tls) => port.start_tls(tls)?,
                    None => port.outbox.answer_encryption(false),
                }
            }
            CANCEL_REQUEST => {
                let pid = Pid(fields.u32()?.cast_signed());
                let secret = fields.u32()?;
                return fields.end().map(|()| Request::Cancel { pid, secret });
            }
            (MAJOR_VERSION, minor) => {
                let startup = Startup::parse(fields)?;
                if minor > 0 || !startup.extensions.is_empty() {
                    port.outbox.negotiate_version((MAJOR_VERSION, 0), &startup.extensions);
                }
                return Ok(Request::Start(startup));
            }
            (major, minor) => {
                return Err(Error::unsupported(format!("frontend protocol {major}.{minor}"))
                    .hint("The server speaks protocol 3.0."));
            }
        }
    }
}

impl Startup {
    pub fn parse(mut fields: Fields<'_>) -> Result<Startup> {
        let mut parameters = Vec::new();
        let mut extensions = Vec::new();
        loop {
            let name = fields.string()?.to_owned();
            if name.is_empty() {
                break fields.end()?;
            }
            let value = match name.as_str() {
                "application_name" => application_name(fields.string_bytes()?),
                _ => fields.string()?.to_owned(),
            };
            if name.starts_with(EXTENSION_PREFIX) {
                extensions.push(name);
            } else {
                parameters.push((name, value));
            }
        }
        let user = value_of(&parameters, "user")
            .map(|name| truncate_name(name).to_owned())
            .ok_or_else(|| {
                let message = "no user name specified in startup packet";
                Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
            })?;
        let mode = value_of(&parameters, "replication").map_or(Ok(Mode::Sql), Mode::parse)?;
        Ok(Startup { user, mode, parameters, extensions })
    }

    /// The database to connect to. It is `None` for a physical connection: tools name a database
    /// there too, but it need not exist.
    pub fn database(&self) -> Option<&str> {
        let name = value_of(&self.parameters, "database").unwrap_or(&self.user);
        (self.mode != Mode::Physical).then_some(name)
    }
}

/// Decodes `application_name`, which a subscriber sends in its own encoding. Bytes that are not
/// UTF-8 are escaped and not refused, since anything but ASCII is shown escaped anyway.
fn application_name(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
}

/// The last value given for a parameter. An empty value counts as absent.
fn value_of<'a>(parameters: &'a [(String, String)], wanted: &str) -> Option<&'a str> {
    let (_, value) = parameters.iter().rfind(|(name, _)| name == wanted)?;
    (!value.is_empty()).then_some(value)
}

impl Mode {
    fn parse(text: &str) -> Result<Mode> {
        match Value::parse(Type::Bool, text, &Style::default()) {
            Ok(Value::Bool(true)) => Ok(Mode::Physical),
            Ok(_) => Ok(Mode::Sql),
            Err(_) if text == "database" => Ok(Mode::Logical),
            Err(_) => {
                let message = format!("invalid value for parameter \"replication\": \"{text}\"");
                Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
                    .hint("Use \"true\", \"false\" or \"database\"."))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::time::Duration;

    use super::*;
    use crate::port::testing::connected;

    const SSL: &[u8] = b"\x04\xd2\x16\x2f";

    /// What the server makes of these packets, and what it has answered by then.
    fn exchange(packets: &[&[u8]]) -> (Result<Request>, Vec<u8>) {
        let (mut port, mut client) = connected();
        for packet in packets {
            client
                .write_all(&[&(packet.len() as u32 + 4).to_be_bytes(), *packet].concat())
                .unwrap();
        }
        let request = read_request(&mut port, None, Instant::now() + Duration::from_millis(300));
        port.send_now().unwrap();
        port.close();
        let mut answer = Vec::new();
        client.read_to_end(&mut answer).unwrap();
        (request, answer)
    }

    #[test]
    fn encryption_and_newer_protocols_are_declined() {
        let (request, answer) = exchange(&[SSL, b"\0\x03\0\x02user\0ann\0_pq_.x\0on\0\0"]);
        let Ok(Request::Start(startup)) = request else { panic!("{request:?}") };
        assert_eq!((startup.database(), startup.parameters.len()), (Some("ann"), 1));
        assert_eq!(answer, b"Nv\0\0\0\x13\0\x03\0\0\0\0\0\x01_pq_.x\0");
    }

    #[test]
    fn a_physical_connection_has_no_database() {
        let (request, _) = exchange(&[b"\0\x03\0\0user\0a\0database\0b\0replication\0yes\0\0"]);
        assert!(matches!(request, Ok(Request::Start(startup)) if startup.database().is_none()));
    }

    #[test]
    fn a_bad_or_missing_packet_has_its_code() {
        let cases: [(&[&[u8]], &str); 6] = [
            (&[b"\0\x09\0\0user\0a\0\0"], "0A000"),
            (&[SSL, SSL], "0A000"),
            (&[b"\0\x03\0\0\0"], "28000"),
            (&[b"\0\x03\0\0user\0a"], "08P01"),
            (&[b"\0\x03\0\0user\0a\0replication\0maybe\0\0"], "22023"),
            (&[], "57014"),
        ];
        for (packets, code) in cases {
            assert_eq!(exchange(packets).0.unwrap_err().code.as_str(), code);
        }
    }
}
