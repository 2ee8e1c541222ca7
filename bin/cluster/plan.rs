//! The file `wakeline.cluster`: what `wakeline cluster up` was asked for.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::{Deserialize, Serialize};
use wakeline_types::IoContext;
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::sealed::Format;

use super::node::Node;
use super::rig::wrong_state;
use crate::failure::{Failure, Outcome};

pub const PLAN_FILE: &str = "wakeline.cluster";
const FORMAT: Format = Format { kind: "cluster", version: 1 };

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub ports: Vec<u16>,
    /// In a group, the port of the proxy that leads to each node. Otherwise empty.
    #[serde(default)]
    pub proxy_ports: Vec<u16>,
    pub sync: bool,
    pub settings: Vec<(String, String)>,
}

pub fn no_cluster(directory: &Path) -> Failure {
    let hint = "Make one with \"wakeline cluster up\", or name its directory with -D.";
    wrong_state(format!("there is no cluster in {directory:?}"), hint)
}

impl Plan {
    pub fn exists(directory: &Path) -> bool {
        directory.join(PLAN_FILE).exists()
    }

    pub fn read(directory: &Path) -> Outcome<Plan> {
        let path = directory.join(PLAN_FILE);
        match fs::read(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Err(no_cluster(directory)),
            read => Ok(FORMAT.open(&read.on("read file", &path)?, &path)?),
        }
    }

    pub fn write(&self, directory: &Path) -> Outcome {
        Ok(OsDisk.replace(&directory.join(PLAN_FILE), &FORMAT.seal(self))?)
    }

    /// Whether the nodes are members, which elect their primary.
    pub fn is_group(&self) -> bool {
        !self.proxy_ports.is_empty()
    }

    pub fn nodes(&self, directory: &Path) -> Vec<Node> {
        let node = |(index, &port): (usize, &u16)| {
            let name = format!("node{}", index + 1);
            let peer_port = self.proxy_ports.get(index).copied().unwrap_or(port);
            Node { directory: directory.join(&name), name, port, peer_port }
        };
        self.ports.iter().enumerate().map(node).collect()
    }
}
