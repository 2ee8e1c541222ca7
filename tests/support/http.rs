//! HTTP/1 requests, written byte for byte.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use base64::Engine;
use serde_json::Value;
use tokio_rustls::rustls::{ClientConnection, StreamOwned};
use wakeline_auth::{ClientTls, HTTP1_ALPN};
use wakeline_settings::ConnInfo;

use super::{Node, PATIENCE};

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub headers: String,
    pub body: String,
}

/// The value of an `Authorization` header.
pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", base64::prelude::BASE64_STANDARD.encode(format!("{user}:{password}")))
}

#[track_caller]
fn exchange(mut stream: impl Read + Write, request: &str) -> Reply {
    stream.write_all(request.as_bytes()).unwrap();
    let mut bytes = Vec::new();
    // A server that refuses a request before its end resets the connection after its answer.
    let ending = stream.read_to_end(&mut bytes);
    let text = String::from_utf8(bytes).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("{ending:?} {text}"));
    let status = head.split(' ').nth(1).unwrap().parse().unwrap();
    Reply { status, headers: head.to_lowercase(), body: body.to_owned() }
}

fn get(path: &str, authorization: Option<String>) -> String {
    let header = authorization.map(|value| format!("Authorization: {value}\r\n"));
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{}\r\n", header.unwrap_or_default())
}

impl Node {
    pub fn socket(&self) -> TcpStream {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    #[track_caller]
    pub fn http(&self, request: &str) -> Reply {
        exchange(self.socket(), request)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.http(&get(path, None))
    }

    #[track_caller]
    pub fn get_as(&self, path: &str, user: &str, password: &str) -> Reply {
        self.http(&get(path, Some(basic(user, password))))
    }

    #[track_caller]
    pub fn get_with_tls(&self, path: &str, login: Option<(&str, &str)>) -> Reply {
        let server = ConnInfo::parse("host=localhost sslmode=require").unwrap();
        let ClientTls { config, name } = ClientTls::new(&server, HTTP1_ALPN).unwrap();
        let stream = StreamOwned::new(ClientConnection::new(config, name).unwrap(), self.socket());
        exchange(stream, &get(path, login.map(|(user, password)| basic(user, password))))
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        serde_json::from_str(&self.get("/status.json").body).unwrap()
    }

    /// The value of the one sample whose line begins with `series`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").body;
        let found: Vec<_> = text.lines().filter(|line| line.starts_with(series)).collect();
        assert_eq!(found.len(), 1, "{series} in:\n{text}");
        found[0].rsplit(' ').next().unwrap().parse().unwrap()
    }
}
