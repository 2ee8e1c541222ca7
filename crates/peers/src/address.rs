//! Who a node is, and where its peers reach it.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use wakeline_settings::{ConnInfo, Settings};
use wakeline_types::random_u64;

/// Identifies one data directory. Names and addresses can be shared or reused, and this cannot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    /// Never zero, which a message uses for "none".
    pub fn random() -> NodeId {
        NodeId(random_u64().max(1))
    }

    /// The physical slot through which this node streams, as a member of a group.
    pub fn member_slot(self) -> String {
        format!("member_{self}")
    }

    /// Whether `name` is the [`member_slot`](Self::member_slot) of some id.
    pub fn is_member_slot(name: &str) -> bool {
        let id = name.strip_prefix("member_").and_then(|id| u64::from_str_radix(id, 16).ok());
        id.is_some_and(|id| NodeId(id).member_slot() == name)
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl Address {
    /// The address in a connection string that names one server.
    pub fn of(server: &ConnInfo) -> Address {
        Address { host: server.host().to_owned(), port: server.port() }
    }

    /// Whether it leads to the node only from the node's own machine.
    pub fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost")
            || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Address { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// What a node says of its own address. It knows its host only from `advertised_address`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    pub host: Option<String>,
    pub port: u16,
}

impl Contact {
    pub fn of(settings: &Settings) -> Contact {
        let (host, port) = settings.advertised_host_and_port();
        Contact { host, port }
    }

    /// The address, if the node has given all of it.
    pub fn advertised(&self) -> Option<Address> {
        self.host.clone().map(|host| Address { host, port: self.port })
    }

    /// The address of a node whose connection comes from `source`.
    pub fn seen_from(&self, source: IpAddr) -> Address {
        let seen = || Address { host: source.to_canonical().to_string(), port: self.port };
        self.advertised().unwrap_or_else(seen)
    }
}
