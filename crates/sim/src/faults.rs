//! Injects random faults. They are independent of the operator, so they also strike in the middle
//! of its operations.

use std::time::Duration;

use wakeline_node::Request;

use crate::chance;
use crate::cluster::cluster;
use crate::disk::{Mishap, Unsynced};
use crate::scheduler::{elapsed, tally, trace};

#[derive(Clone, Copy, Debug)]
enum Fault {
    PowerLoss,
    /// Every node loses power at once.
    Blackout,
    Kill,
    Shutdown,
    /// A mishap at one of the next calls to the disk.
    Trap,
    FullDisk,
    Partition,
    /// One direction of one link is cut.
    OneWay,
    Reset,
    Delay,
    /// Two nodes cannot reach each other, and both reach the rest.
    Partial,
    Pause,
    SlowDisk,
    Archive,
}

fn unsynced() -> Option<Unsynced> {
    Some(chance::pick(&[Unsynced::Dropped, Unsynced::Kept, Unsynced::Torn, Unsynced::Torn]))
}

pub fn blackout() {
    cluster().all().for_each(|node| cluster().crash(node, unsynced()));
}

/// Injects faults until `end`. Each run uses only some kinds of fault, so that in some runs the
/// rare kinds are frequent.
pub fn strike_until(end: Duration) {
    use Fault::*;
    let every = [
        PowerLoss, Blackout, Kill, Shutdown, Trap, Trap, Trap, FullDisk, Partition, OneWay, Reset,
        Delay,
    ];
    let mut kinds: Vec<_> = every.into_iter().filter(|_| chance::one_in(2)).collect();
    kinds.push(chance::pick(&every));
    if cluster().scenario.is_group {
        kinds.extend([Partial, Partial, Pause, SlowDisk].into_iter().filter(|_| chance::one_in(2)));
    }
    if crate::archive::is_in_use() {
        kinds.extend([Archive, Archive]);
    }
    let spacing = chance::pick(&[250, 500, 1000]);
    loop {
        chance::pause(0..spacing);
        if elapsed() >= end {
            return;
        }
        strike(chance::pick(&kinds));
    }
}

fn strike(fault: Fault) {
    let cluster = cluster();
    let node = chance::below(cluster.nodes.len());
    let time = chance::millis(1..if chance::one_in(6) { 3000 } else { 600 });
    trace(format_args!("{fault:?} of n{node}"));
    cluster.calm_from.set(cluster.calm_from.get().max(elapsed() + time));
    let disk = &cluster.nodes[node].disk;
    let network = &cluster.network;
    match fault {
        Fault::PowerLoss => cluster.crash(node, unsynced()),
        Fault::Blackout => blackout(),
        Fault::Kill => cluster.crash(node, None),
        Fault::Shutdown => {
            cluster.spawn_on(node, "signal", |running| running.signals.send(Request::Stop))
        }
        Fault::Trap => {
            let calls = chance::below(chance::pick(&[4, 16, 64]));
            disk.borrow_mut().trap = Some((calls, chance::pick(&Mishap::ALL)));
        }
        Fault::FullDisk => {
            cluster.slots.borrow_mut().log_was_short = true;
            disk.borrow_mut().full_until = elapsed() + time;
        }
        Fault::Partition => network.borrow_mut().isolate(node, time),
        Fault::OneWay => {
            network.borrow_mut().cut(Some(node), Some(chance::pick(&cluster.others(node))), time)
        }
        Fault::Reset => network.borrow_mut().reset(node),
        Fault::Delay => network.borrow_mut().slow_until = elapsed() + time,
        Fault::Partial => {
            let other = Some(chance::pick(&cluster.others(node)));
            network.borrow_mut().cut(Some(node), other, time);
            network.borrow_mut().cut(other, Some(node), time);
        }
        Fault::Pause => crate::group::pause(node, time),
        Fault::Archive => crate::archive::strike(time),
        Fault::SlowDisk => {
            tally("slow disks");
            cluster.nodes[node].disk_slow_until.set(elapsed() + time);
        }
    }
    if matches!(
        fault,
        Fault::Partition | Fault::OneWay | Fault::Reset | Fault::Delay | Fault::Partial
    ) {
        tally("network faults");
    }
}
