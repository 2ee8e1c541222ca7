//! Puts the nodes' reports together as one tree, with one verdict. This is what `--json` prints.

use std::collections::BTreeMap;

use serde::Serialize;
use wakeline_monitor::Report;
use wakeline_monitor::report::{Address, Concern, Failover, Level, Role, Sender, SenderKind};

use super::crawl::{Visit, from_here};
use super::verdict;

#[derive(Serialize)]
pub struct Cluster {
    /// Each node comes after its upstream.
    pub nodes: Vec<Node>,
    pub failover: Failover,
    /// The warnings come first.
    pub concerns: Vec<Located>,
}

#[derive(Serialize)]
pub struct Node {
    pub address: Address,
    /// How many upstreams are above this node.
    pub depth: usize,
    pub upstream: Option<Address>,
    /// The upstream's report of its stream to this node.
    pub sender: Option<Sender>,
    /// A node has either a report or an error.
    pub report: Option<Report>,
    pub error: Option<String>,
    /// The node itself sent the error, so it is running.
    #[serde(skip)]
    pub refused: bool,
}

#[derive(Serialize)]
pub struct Located {
    pub node: Address,
    #[serde(flatten)]
    pub concern: Concern,
}

impl Node {
    pub fn is_primary(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.role == Role::Primary)
    }

    /// Whether this node is the standby of `sender`, judged by its port and slot and not by its host.
    fn is_fed_by(&self, sender: &Sender) -> bool {
        self.report.as_ref().is_some_and(|report| {
            sender.address.as_ref().is_some_and(|address| address.port == report.port)
                && report.upstream.as_ref().is_some_and(|upstream| {
                    upstream.streaming && upstream.slot.is_some() && upstream.slot == sender.slot
                })
        })
    }
}

/// The nodes, and which of them each address leads to.
#[derive(Default)]
struct Map {
    nodes: Vec<Node>,
    places: BTreeMap<Address, usize>,
}

impl Map {
    fn add(&mut self, Visit { address, outcome }: Visit) {
        let id = outcome.as_ref().ok().map(|report| &report.id);
        let is_same = |node: &Node| id.is_some() && node.report.as_ref().map(|it| &it.id) == id;
        let place = self.nodes.iter().position(is_same).unwrap_or(self.nodes.len());
        self.places.insert(address.clone(), place);
        if place == self.nodes.len() {
            let refused = outcome.as_ref().is_err_and(|error| !error.code.is_connection_error());
            let error = outcome.as_ref().err().map(|error| error.message.clone());
            let report = outcome.ok();
            self.nodes.push(Node {
                address,
                depth: 0,
                upstream: None,
                sender: None,
                report,
                error,
                refused,
            });
        }
    }

    fn place(&self, of: &Node, named: &Address) -> Option<usize> {
        self.places.get(&from_here(&of.address, named)).copied()
    }

    /// Lists the streams to standbys, each as the standby's index, the upstream's index and the sender.
    fn streams(&self) -> Vec<(usize, usize, Sender)> {
        let mut streams = Vec::new();
        for (above, node) in self.nodes.iter().enumerate() {
            let senders = node.report.iter().flat_map(|report| &report.senders);
            for sender in senders.filter(|sender| sender.kind == SenderKind::Standby) {
                let at_address = sender.address.as_ref().and_then(|it| self.place(node, it));
                let answered = at_address.filter(|place| self.nodes[*place].report.is_some());
                let by_slot = || self.nodes.iter().position(|other| other.is_fed_by(sender));
                let below = answered.or_else(by_slot).or(at_address);
                streams.extend(below.map(|below| (below, above, sender.clone())));
            }
        }
        streams
    }

    /// The node that a standby is set to follow. This is used if no upstream reports a stream to it.
    fn wanted_upstream(&self, place: usize) -> Option<usize> {
        let node = &self.nodes[place];
        let servers = node.report.as_ref()?.upstream.as_ref()?.servers.iter();
        let others = servers.filter_map(|it| self.place(node, it)).filter(|it| *it != place);
        others.min_by_key(|it| (!self.nodes[*it].is_primary(), self.nodes[*it].report.is_some()))
    }

    fn into_tree(mut self) -> Vec<Node> {
        let count = self.nodes.len();
        let mut parents: Vec<_> = (0..count).map(|place| self.wanted_upstream(place)).collect();
        let mut aliases = Vec::new();
        for (below, above, sender) in self.streams() {
            let at_address =
                sender.address.as_ref().and_then(|it| self.place(&self.nodes[above], it));
            aliases.extend(at_address.filter(|place| *place != below));
            if !self.nodes[below].is_primary() {
                parents[below] = Some(above);
                self.nodes[below].sender = Some(sender);
            }
        }
        // An address that did not answer is left out if its standby answered at another address.
        aliases.retain(|place| !parents.contains(&Some(*place)));
        let mut order: Vec<_> = (0..count).filter(|place| !aliases.contains(place)).collect();
        // Standbys that follow each other in a ring have no root, and come last.
        order.sort_by_key(|place| {
            let node = &self.nodes[*place];
            (parents[*place].is_some(), !node.is_primary(), node.address.clone())
        });
        let addresses: Vec<_> = self.nodes.iter().map(|node| node.address.clone()).collect();
        let mut left: Vec<_> = self.nodes.into_iter().map(Some).collect();
        let mut tree = Vec::new();
        let mut pending: Vec<_> = order.iter().rev().map(|place| (*place, 0)).collect();
        while let Some((place, depth)) = pending.pop() {
            let Some(node) = left[place].take() else { continue };
            let upstream = parents[place].map(|above| addresses[above].clone());
            tree.push(Node { depth, upstream, ..node });
            let children = order.iter().rev().filter(|child| parents[**child] == Some(place));
            pending.extend(children.map(|child| (*child, depth + 1)));
        }
        tree
    }
}

impl Cluster {
    pub fn of(visits: Vec<Visit>) -> Cluster {
        let mut map = Map::default();
        visits.into_iter().for_each(|visit| map.add(visit));
        let nodes = map.into_tree();
        Cluster { failover: verdict::failover(&nodes), concerns: concerns(&nodes), nodes }
    }
}

pub fn reports(nodes: &[Node]) -> impl Iterator<Item = (&Node, &Report)> {
    nodes.iter().filter_map(|node| Some((node, node.report.as_ref()?)))
}

fn concerns(nodes: &[Node]) -> Vec<Located> {
    let mut all = Vec::<Located>::new();
    let newest = reports(nodes).map(|(_, report)| report.timeline).max();
    let primaries = nodes.iter().filter(|node| node.is_primary()).count();
    for node in nodes {
        let warning = |problem: String, advice: &str| {
            let advice = advice.to_owned();
            Concern { level: Level::Warning, holds: Vec::new(), slot: None, problem, advice }
        };
        let mut found = node.report.iter().flat_map(|it| it.concerns.clone()).collect::<Vec<_>>();
        if let Some(error) = &node.error {
            let advice = match node.refused {
                true => "It is running. Ask it alone, with -d, for the whole error.",
                false => "If it is running, name it in -d by an address that reaches it from here.",
            };
            found.push(warning(format!("It gave no status: {error}."), advice));
        }
        let timeline = node.report.as_ref().map(|report| report.timeline);
        if node.is_primary() && timeline < newest {
            let problem = "It takes writes, but another node is on a newer timeline.".to_owned();
            found
                .push(warning(problem, "Stop it, and start it with --follow and the new primary."));
        } else if node.is_primary() && primaries > 1 {
            let problem = format!("It is one of {primaries} primaries.");
            found.push(warning(problem, "Keep one, and make the others its standbys."));
        }
        all.extend(
            found.into_iter().map(|concern| Located { node: node.address.clone(), concern }),
        );
    }
    all.sort_by_key(|each| each.concern.level);
    all
}

#[cfg(test)]
mod tests {
    use wakeline_monitor::report::UpstreamReport;
    use wakeline_types::{Error, SqlState};

    use super::*;

    fn at(host: &str) -> Address {
        Address { host: host.into(), port: 1 }
    }

    fn standby(host: &str, upstream: &str) -> Visit {
        let servers = vec![at(upstream)];
        let slot = Some(host.to_owned());
        let upstream =
            Some(UpstreamReport { servers, streaming: true, slot, ..UpstreamReport::default() });
        let report =
            Report { id: host.into(), port: 1, role: Role::Standby, upstream, ..Report::default() };
        Visit { address: at(host), outcome: Ok(report) }
    }

    fn shape(visits: Vec<Visit>) -> Vec<String> {
        let nodes = Cluster::of(visits).nodes;
        nodes
            .iter()
            .map(|node| format!("{}{}", "-".repeat(node.depth), node.address.host))
            .collect()
    }

    #[test]
    fn standbys_in_a_ring_are_each_shown_once() {
        assert_eq!(
            shape(vec![standby("a", "b"), standby("b", "a"), standby("c", "c")]),
            ["c", "a", "-b"]
        );
    }

    #[test]
    fn a_standby_behind_a_gateway_is_known_by_its_slot() {
        let sender = serde_json::json!({
            "pid": 1, "kind": "standby", "name": "", "address": at("gateway"),
            "state": "streaming", "sync_state": "async", "slot": "b",
        });
        let senders = vec![serde_json::from_value(sender).unwrap()];
        let primary = Report { id: "a".into(), senders, ..Report::default() };
        let silent = Err(Error::new(SqlState::UNABLE_TO_CONNECT, "no answer"));
        let visits = vec![
            standby("b", "a"),
            Visit { address: at("a"), outcome: Ok(primary) },
            Visit { address: at("gateway"), outcome: silent },
        ];
        assert_eq!(shape(visits), ["a", "-b"]);
    }
}
