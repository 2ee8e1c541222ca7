//! Works out what a failover would lose. That takes every report, as each node knows only its part.

use std::cmp::Reverse;

use wakeline_monitor::Report;
use wakeline_monitor::report::{Failover, Loss, Slot, SlotKind};

use super::cluster::{Node, reports};

const SLOTS_NAMED_MAX: usize = 5;

/// Starts from the newest primary's verdict. With no primary, it uses the standby with the most log.
pub fn failover(nodes: &[Node]) -> Failover {
    let best = reports(nodes).max_by_key(|(node, report)| {
        let is_awaited = report.failover.loss == Loss::Nothing;
        (node.is_primary(), report.timeline, report.log.flushed, is_awaited, Reverse(node.depth))
    });
    match best {
        // Nobody has to choose a successor in a group.
        Some((_, report)) if report.group.is_some() => report.failover.clone(),
        Some((node, report)) if node.is_primary() => with_primary(nodes, node, report),
        Some((node, report)) => without_primary(nodes, node, report),
        None => Failover::default(),
    }
}

fn with_primary(nodes: &[Node], primary: &Node, report: &Report) -> Failover {
    let Failover { loss, candidate, summary } = &report.failover;
    let standbys = nodes.iter().filter(|it| it.upstream.as_ref() == Some(&primary.address));
    let mut standbys = standbys.filter_map(|it| Some((it, it.sender.as_ref()?)));
    // The primary knows its standby by one address, and the tree may show another.
    let named = standbys.clone().find(|(_, sender)| sender.address == *candidate);
    let Some((known_as, (named, best))) = candidate.as_ref().zip(named) else {
        return report.failover.clone();
    };
    // On an idle cluster, the primary cannot tell that a standby has frozen. If its candidate gave no
    // report, prefer a standby that did and that is as far along.
    let as_good = standbys.find(|(it, sender)| {
        named.report.is_none()
            && it.report.is_some()
            && sender.is_synchronous() >= best.is_synchronous()
            && sender.flushed >= best.flushed
    });
    let successor = as_good.map_or(named, |(it, _)| it);
    let address = &successor.address;
    let candidate = Some(successor.address.clone());
    if successor.report.is_none() && matches!(loss, Loss::Nothing | Loss::NothingYet) {
        let summary = format!(
            "A failover now might not be possible: {address} had every commit, but gives no status."
        );
        return Failover { loss: Loss::Unknown, candidate, summary };
    }
    let summary = summary.replace(&known_as.to_string(), &address.to_string());
    let slots =
        successor.report.as_ref().and_then(|successor| slots_left_behind(report, successor));
    Failover { loss: *loss, candidate, summary: summary + &slots.unwrap_or_default() }
}

fn slots_left_behind(primary: &Report, successor: &Report) -> Option<String> {
    let is_valid = |slot: &&Slot| slot.invalidation_reason.is_none();
    let is_lost = |slot: &&Slot| match slot.kind {
        SlotKind::Physical => false,
        SlotKind::Local => true,
        SlotKind::Failover => {
            successor.slots.iter().any(|it| it.name == slot.name && !is_valid(&it))
        }
    };
    let lost = primary.slots.iter().filter(is_valid).filter(is_lost);
    let mut names: Vec<_> = lost.map(|slot| format!("\"{}\"", slot.name)).collect();
    if names.len() > SLOTS_NAMED_MAX {
        let others = names.split_off(SLOTS_NAMED_MAX).len();
        names.push(format!("and {others} more"));
    }
    (!names.is_empty())
        .then(|| format!(" These slots would not survive it, though: {}.", names.join(", ")))
}

fn without_primary(nodes: &[Node], best: &Node, report: &Report) -> Failover {
    let feeds_a_standby = |silent: &Node| {
        reports(nodes).any(|(below, report)| {
            below.upstream.as_ref() == Some(&silent.address)
                && report.upstream.as_ref().is_some_and(|upstream| upstream.streaming)
        })
    };
    if let Some(running) = nodes.iter().find(|it| it.report.is_none() && feeds_a_standby(it)) {
        let summary = format!(
            "No primary gave its status, but a standby still streams from {}. Make sure that the \
             primary is down before you promote any.",
            running.address
        );
        return Failover { loss: Loss::Unknown, candidate: None, summary };
    }
    let Failover { loss, summary, .. } = &report.failover;
    let summary = format!(
        "No primary answers among these nodes; if there are others, name them in -d before you \
         promote. Of the standbys that answer, {} has the most log. {summary}",
        best.address
    );
    Failover { loss: *loss, candidate: Some(best.address.clone()), summary }
}
