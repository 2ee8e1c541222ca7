//! What real server processes cost, and how that grows.
//!
//! `cargo bench --bench footprint [-- NAME...]`. It reads `/proc`, and so needs Linux.

mod elections;
mod history;
mod large;
mod memory;
mod rest;
#[path = "../rig/mod.rs"]
mod rig;
#[path = "../../tests/support/seaweed.rs"]
mod seaweed;
mod slots;
mod steady;
mod store;
mod switchover;
mod tenfold;

const MEASUREMENTS: &[(&str, fn())] = &[
    ("slots", slots::run),
    ("memory", memory::run),
    ("switchover", switchover::run),
    ("failover", elections::failover),
    ("saturated", elections::saturated),
    ("store", store::alone),
    ("writes", store::writes),
    ("stalls", store::stalls),
    ("tenfold", tenfold::run),
    ("large", large::run),
    ("history", history::replay),
    ("archiving", history::archiving),
    ("steady", steady::run),
    ("recovery", rest::recovery),
    ("idle", rest::idle),
];

fn main() {
    rig::chosen(MEASUREMENTS).into_iter().for_each(|run| run());
}
