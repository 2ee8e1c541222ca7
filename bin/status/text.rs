//! Formats the cluster's status for a terminal.

use unicode_width::UnicodeWidthStr;
use wakeline_monitor::report::{
    Election, GroupMember, Held, Lag, Level, RelayedTable, Role, Slot, SlotKind,
};
use wakeline_monitor::words::{count, duration, size};

use super::cluster::{Cluster, Located, Node, reports};
use crate::text::printable;

const NONE: &str = "-";

pub fn describe(cluster: &Cluster) -> String {
    let mut parts = vec![nodes(&cluster.nodes)];
    parts.extend(group(&cluster.nodes));
    parts.extend(relay(&cluster.nodes));
    parts.extend(slots(&cluster.nodes));
    parts.extend(history(&cluster.nodes));
    parts.push(printable(&cluster.failover.summary).replace(". ", ".\n"));
    parts.extend(cluster.concerns.iter().map(concern));
    if cluster.concerns.is_empty() {
        parts.push("Nobody is holding back clean-up or release.".to_owned());
    }
    parts.join("\n\n")
}

fn table<const N: usize>(headings: [&str; N], rows: Vec<[String; N]>) -> String {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = std::iter::once(headings.map(str::to_owned)).chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded =
            |(cell, width): (&String, usize)| cell.clone() + &" ".repeat(width + 2 - cell.width());
        row.iter().zip(widths).map(padded).collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn or_none(cell: Option<impl ToString>) -> String {
    cell.map_or(NONE.to_owned(), |cell| cell.to_string())
}

/// The branches to the left of a node, given the nodes that come after it.
fn branches(depth: usize, later: &[Node]) -> String {
    let goes_on =
        |level| later.iter().find(|it| it.depth <= level).is_some_and(|it| it.depth == level);
    let branch = |level| match (level == depth, goes_on(level)) {
        (true, true) => "├─ ",
        (true, false) => "└─ ",
        (false, true) => "│  ",
        (false, false) => "   ",
    };
    (1..=depth).map(branch).collect()
}

fn nodes(nodes: &[Node]) -> String {
    let row = |(index, node): (usize, &Node)| {
        let report = node.report.as_ref();
        let sender = node.sender.as_ref();
        let own_name = report.map(|it| &*it.name).filter(|name| !name.is_empty());
        let name = sender.map(|it| &*it.name).filter(|name| *name != "walreceiver").or(own_name);
        [
            format!("{}{}", branches(node.depth, &nodes[index + 1..]), node.address),
            or_none(name),
            or_none(report.map(|it| it.role).or(sender.map(|_| Role::Standby)).map(Role::as_str)),
            or_none(report.map(|it| it.timeline)),
            or_none(
                report
                    .map(|it| it.log.applied)
                    .or(sender.and_then(|it| it.replayed))
                    .map(String::from),
            ),
            or_none(lag(node)),
            state(node),
        ]
    };
    let headings = ["NODE", "NAME", "ROLE", "TIMELINE", "POSITION", "LAG", "STATE"];
    table(headings, nodes.iter().enumerate().map(row).collect())
}

/// The members and the last election, as the primary or else the most advanced node knows them.
fn group(nodes: &[Node]) -> Option<String> {
    let best = reports(nodes).max_by_key(|(node, report)| (node.is_primary(), report.timeline));
    let (_, report) = best?;
    let group = report.group.as_ref()?;
    let yes_or_no = |is_so: bool| if is_so { "yes" } else { "no" };
    let row = |member: &GroupMember| {
        let role = if member.primary { Role::Primary } else { Role::Standby };
        [
            member.name.clone(),
            member.address.to_string(),
            role.as_str().to_owned(),
            yes_or_no(member.voter).to_owned(),
            or_none(member.healthy.map(yes_or_no)),
        ]
    };
    let headings = ["MEMBER", "ADDRESS", "ROLE", "VOTER", "HEALTHY"];
    let mut text = table(headings, group.members.iter().map(row).collect());
    if let Some(Election { winner, timeline, cause, time }) = &group.last_election {
        let age = duration((report.time - time).max(0.0));
        let line = format!("\"{winner}\" was elected {age} ago, for timeline {timeline}: {cause}.");
        text += &format!("\n\n{}", printable(&line));
    }
    Some(text)
}

/// A relay's lag, and the tables that cannot be read. The JSON form lists the others too.
fn relay(nodes: &[Node]) -> Option<String> {
    let (_, report) =
        reports(nodes).max_by_key(|(node, report)| (node.is_primary(), report.timeline))?;
    let relay = report.subscriptions.iter().find_map(|it| it.relay.as_ref())?;
    let mut text = match relay.lag {
        Some(lag) => format!("The relay is behind its source by {lag}."),
        None => "The relay is not reading its source.".to_owned(),
    };
    text.extend(
        relay.held_bytes.map(|held| format!(" Its slot keeps {} of log there.", size(held))),
    );
    let row = |it: &RelayedTable| {
        Some([format!("{}.{}", it.schema, it.name), it.state.clone(), it.reason.clone()?])
    };
    let rows: Vec<_> = relay.tables.iter().filter_map(row).collect();
    let all = relay.tables.len();
    text += &format!("\nTables whose copy is current: {} of {all}.", all - rows.len());
    if !rows.is_empty() {
        text += &format!("\n\n{}", table(["TABLE", "STATE", "REASON"], rows));
    }
    Some(text)
}

/// How far back history reaches, and how far the archive has got.
fn history(nodes: &[Node]) -> Option<String> {
    let (_, report) =
        reports(nodes).max_by_key(|(node, report)| (node.is_primary(), report.timeline))?;
    let age = |time: f64| duration((report.time - time).max(0.0));
    let history = report.history.as_ref().map(|history| {
        let (age, bytes) = (age(history.oldest_time), size(history.bytes));
        format!("History reaches back {age}, over {bytes} of log.")
    });
    let archive = report.archive.as_ref().map(|archive| {
        let behind = archive.lag.filter(|lag| !lag.has_no_commit());
        let behind = behind.map(|lag| format!(", and is behind by {lag}")).unwrap_or_default();
        let backup = match archive.newest_backup_time {
            Some(time) => format!("Its newest backup is {} old.", age(time)),
            None => "It has no backup yet.".to_owned(),
        };
        format!("The archive has the log up to {}{behind}. {backup}", archive.archived.0)
    });
    history.into_iter().chain(archive).reduce(|first, second| format!("{first}\n{second}"))
}

/// How far a standby is behind its own upstream. This is unknown while it is not streaming.
fn lag(node: &Node) -> Option<Lag> {
    let own = || node.report.as_ref()?.upstream.as_ref().filter(|it| it.streaming).map(|it| it.lag);
    node.sender.as_ref().and_then(|sender| sender.lag).or_else(own)
}

fn state(node: &Node) -> String {
    let upstream = node.report.as_ref().and_then(|report| report.upstream.as_ref());
    let mut words = Vec::new();
    words.extend(node.report.is_none().then_some("NO STATUS"));
    words.extend(node.report.as_ref().filter(|_| upstream.is_none()).map(|report| {
        match report.commits_blocked {
            true => "COMMITS WAIT",
            false => "taking writes",
        }
    }));
    match (&node.sender, upstream) {
        (_, Some(upstream)) if !upstream.streaming => words.push("NOT STREAMING"),
        (Some(sender), _) => words.extend([&*sender.state, &*sender.sync_state]),
        (None, upstream) => words.extend(upstream.map(|_| "streaming")),
    }
    words.extend(upstream.filter(|upstream| upstream.paused).map(|_| "PAUSED"));
    words.join(", ")
}

fn slots(nodes: &[Node]) -> Option<String> {
    let mut shown = Vec::<(&Node, &Slot)>::new();
    for node in nodes {
        for slot in node.report.iter().flat_map(|report| &report.slots) {
            let is_copy = |(_, it): &(&Node, &Slot)| {
                [it.kind, slot.kind] == [SlotKind::Failover; 2] && it.name == slot.name
            };
            match shown.iter().position(is_copy) {
                // A failover slot is shown once, at the lowest node that uses it, where its reader is.
                Some(first) if slot.reader.is_some() => shown[first] = (node, slot),
                Some(_) => {}
                None => shown.push((node, slot)),
            }
        }
    }
    let row = |(node, slot): &(&Node, &Slot)| {
        let rows = slot.rows_age.filter(|age| *age > 0);
        let rows = rows.map(|age| format!(", rows of {}", count(age, "transaction")));
        let catalog = slot.catalog_age.map(|_| ", catalog".to_owned());
        let state = match (&slot.invalidation_reason, slot.reader.as_deref()) {
            (Some(reason), _) => format!("INVALID: {reason}"),
            (None, Some("")) => "in use".to_owned(),
            (None, Some(reader)) => format!("in use by {reader}"),
            (None, None) => format!("unused for {}", duration(slot.idle_seconds.unwrap_or(0.0))),
        };
        [
            slot.name.clone(),
            node.address.to_string(),
            slot.kind.as_str().to_owned(),
            or_none(slot.database.as_ref()),
            or_none(slot.lag),
            format!("{} of log{}", size(slot.retained_bytes), rows.or(catalog).unwrap_or_default()),
            state,
        ]
    };
    let headings = ["SLOT", "NODE", "KIND", "DATABASE", "LAG", "RETAINS", "STATE"];
    (!shown.is_empty()).then(|| table(headings, shown.iter().map(row).collect()))
}

fn concern(Located { node, concern }: &Located) -> String {
    let level = if concern.level == Level::Warning { "WARNING" } else { "NOTE" };
    let held = concern.holds.iter().map(|held| match held {
        Held::Log => "old log",
        Held::CleanUp => "clean-up",
        Held::Release => "release",
    });
    let held = held.collect::<Vec<_>>().join(" and ");
    let holding = if held.is_empty() { held } else { format!(", holding back {held}") };
    let lines =
        [format!("{level} on {node}{holding}:"), concern.problem.clone(), concern.advice.clone()];
    lines.map(|line| printable(&line)).join("\n  ")
}
