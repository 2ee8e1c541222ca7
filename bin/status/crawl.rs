//! Asks the named nodes for their reports, then their upstreams and standbys, and so on.

use std::collections::BTreeSet;
use std::net::IpAddr;

use tokio::task::JoinSet;
use wakeline_auth::hosts::none_would_do;
use wakeline_client::peer::promptly;
use wakeline_monitor::Report;
use wakeline_monitor::report::{Address, SenderKind};
use wakeline_proto::monitor_client::MonitorClient;
use wakeline_proto::{Client, DescribeRequest, from_status};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

const ADDRESSES_MAX: usize = 2048;
/// This leaves room for a report with tens of thousands of slots.
const REPORT_BYTES_MAX: usize = 64 << 20;

/// What came of asking one address. Several addresses may lead to one node.
pub struct Visit {
    pub address: Address,
    pub outcome: Result<Report>,
}

/// Visits every node that can be found, the named ones first. Fails if none of them gave a report.
pub async fn crawl(hosts: &ConnInfo) -> Result<Vec<Visit>> {
    let mut visits = Vec::<Visit>::new();
    let mut asked = BTreeSet::new();
    let mut round = hosts.servers()?;
    let mut first = None;
    while !round.is_empty() {
        let mut asking = JoinSet::new();
        for (rank, server) in round.drain(..).enumerate() {
            let address = Address { host: server.host().to_owned(), port: server.port() };
            if asked.len() < ADDRESSES_MAX && asked.insert(address.clone()) {
                asking.spawn(async move { (rank, Visit { address, outcome: ask(&server).await }) });
            }
        }
        let mut answers = asking.join_all().await;
        answers.sort_by_key(|(rank, _)| *rank);
        for (_, Visit { address, outcome }) in answers {
            let outcome = outcome.and_then(|report| require_member(&mut first, report));
            for next in outcome.iter().flat_map(|report| neighbours(&address, report)) {
                // An invalid address is not asked. That node is shown from its neighbour's report.
                round.extend(hosts.at(&next.host, &next.port.to_string()).ok());
            }
            visits.push(Visit { address, outcome });
        }
    }
    if first.is_some() {
        return Ok(visits);
    }
    let failures: Vec<_> = visits.into_iter().filter_map(|visit| visit.outcome.err()).collect();
    let refusal = failures.iter().find(|error| !error.code.is_connection_error()).cloned();
    Err(refusal.unwrap_or_else(|| none_would_do(failures)))
}

async fn ask(server: &ConnInfo) -> Result<Report> {
    let describe = async {
        let service = MonitorClient::new(wakeline_proto::connect(server).await?);
        let request = DescribeRequest { client: Some(Client::new(server, "")) };
        match service.max_decoding_message_size(REPORT_BYTES_MAX).describe(request).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => {
                Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, "the server gives no status")
                    .hint("It runs an older release."))
            }
            answer => answer.map_err(from_status),
        }
    };
    let description = promptly(server, describe).await?.into_inner();
    serde_json::from_str(&description.json).map_err(|cause| {
        Error::new(SqlState::PROTOCOL_VIOLATION, format!("could not read the report: {cause}"))
    })
}

/// The first report decides which cluster this is about. A copy has its original's system
/// identifier, and is told from it by the fork at which it was made.
fn require_member(first: &mut Option<Report>, report: Report) -> Result<Report> {
    let first = first.get_or_insert_with(|| report.clone());
    let copied_at = |report: &Report| report.forks.iter().rfind(|fork| fork.copy).cloned();
    let message = if first.system_id != report.system_id {
        format!("it belongs to another cluster, {}", report.system_id)
    } else if copied_at(first) != copied_at(&report) {
        "it belongs to another cluster, as one of the two began as a copy".to_owned()
    } else {
        return Ok(report);
    };
    Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
}

fn neighbours(at: &Address, report: &Report) -> Vec<Address> {
    let above = report.upstream.iter().flat_map(|upstream| &upstream.servers);
    let standbys = report.senders.iter().filter(|sender| sender.kind == SenderKind::Standby);
    let below = standbys.filter_map(|sender| sender.address.as_ref());
    let members = report.group.iter().flat_map(|group| &group.members).map(|it| &it.address);
    above.chain(below).chain(members).map(|named| from_here(at, named)).collect()
}

/// Translates an address that the node `at` reported into one that works from this machine. A
/// loopback address in its report means that node's own machine.
pub fn from_here(at: &Address, named: &Address) -> Address {
    let is_loopback = named.host.eq_ignore_ascii_case("localhost")
        || named.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    Address { host: if is_loopback { at } else { named }.host.clone(), port: named.port }
}
