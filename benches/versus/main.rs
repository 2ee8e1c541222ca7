//! Wakeline and PostgreSQL 18 side by side, on the same work and with the same durability.
//!
//! `PG_BINDIR=DIR cargo bench --bench versus [-- WORK...]`. Each run of a work has new servers, the
//! two take turns, and every run checks its results. `RUNS` sets how many each has; 3 by default.
//! `ALONE=1` leaves PostgreSQL's turns out, for a profile, and `CHART=FILE` draws the ratios there.
//! It reads `/proc`, and so needs Linux.

mod chart;
mod clients;
mod decoding;
mod floor;
mod queries;
mod relay;
#[path = "../rig/mod.rs"]
mod rig;
mod standby;
mod subscriber;

use chart::Bar;
use rig::{Kind, Rig};

/// One figure from one run.
pub struct Figure {
    name: &'static str,
    unit: &'static str,
    value: f64,
    more_is_better: bool,
    /// The ratio to reach. A figure with none only explains the others.
    target: Option<f64>,
    /// The same figure for a server that makes only the system calls. It is taken in Wakeline's turn.
    floor: Option<f64>,
}

impl Figure {
    fn rate(
        name: &'static str,
        unit: &'static str,
        count: u64,
        time: std::time::Duration,
    ) -> Figure {
        Figure {
            name,
            unit,
            value: count as f64 / time.as_secs_f64(),
            more_is_better: true,
            target: None,
            floor: None,
        }
    }

    fn cost(name: &'static str, unit: &'static str, value: f64) -> Figure {
        Figure { name, unit, value, more_is_better: false, target: None, floor: None }
    }

    fn with_floor(self, floor: Option<f64>) -> Figure {
        Figure { floor, ..self }
    }

    fn with_target(self, ratio: f64) -> Figure {
        Figure { target: Some(ratio), ..self }
    }
}

type Work = (&'static str, fn(&Rig) -> Vec<Figure>);

const WORKS: &[Work] = &[
    ("backlog", decoding::backlog),
    ("unpublished", decoding::after_unpublished),
    ("latency", decoding::latency),
    ("catch-up", standby::catch_up),
    ("inserts", clients::inserts),
    ("synchronous", standby::synchronous_inserts),
    ("group", standby::group_inserts),
    ("pgbench", clients::pgbench),
    ("clients", clients::many_clients),
    ("memory", clients::little_memory),
    ("queries", queries::twenty),
    ("copy", clients::copy),
    ("start", clients::start),
    ("subscriber", subscriber::copy_and_apply),
    ("relay", relay::sixteen_consumers),
];

fn main() {
    let runs = std::env::var("RUNS").map_or(3, |runs| runs.parse().expect("RUNS is a number"));
    let kinds =
        &[Kind::Wakeline, Kind::PostgreSql][..2 - usize::from(std::env::var_os("ALONE").is_some())];
    println!(
        "| Work | Wakeline: median (range) | PostgreSQL: median (range) | Ratio | Target | Floor, and its ratio |\n|---|---|---|---|---|---|"
    );
    let mut bars = Vec::new();
    for work in rig::chosen(WORKS) {
        let each = |_| kinds.iter().map(|kind| work(&Rig::new(*kind))).collect();
        report(&(0..runs).map(each).collect::<Vec<_>>(), &mut bars);
    }
    if let Some(file) = std::env::var_os("CHART") {
        std::fs::write(file, chart::draw(&bars).unwrap()).expect("CHART names a file to write");
    }
}

/// Each run has the figures of each server.
fn report(runs: &[Vec<Vec<Figure>>], bars: &mut Vec<Bar>) {
    for (index, figure) in runs[0][0].iter().enumerate() {
        let Figure { name, unit, more_is_better, target, .. } = *figure;
        let summary = |side: usize, value: fn(&Figure) -> Option<f64>| {
            let values = runs.iter().map(|run| value(&run.get(side)?[index]));
            let mut values = values.collect::<Option<Vec<_>>>()?;
            values.sort_by(f64::total_cmp);
            let [low, median, high] = [0, values.len() / 2, values.len() - 1].map(|at| values[at]);
            Some((median, format!("{} {unit} ({}–{})", short(median), short(low), short(high))))
        };
        let (ours, our_cell) = summary(0, |it| Some(it.value)).expect("Wakeline has a turn");
        let floor = summary(0, |it| it.floor);
        let Some((theirs, their_cell)) = summary(1, |it| Some(it.value)) else {
            println!("| {name} | {our_cell} | | | | {} |", floor.unwrap_or_default().1);
            continue;
        };
        let ratio_of = |value: f64| if more_is_better { value / theirs } else { theirs / value };
        let ratio = ratio_of(ours);
        let wanted = target.map(|target| format!("{target}x")).unwrap_or_default();
        let floor = floor.map(|(floor, cell)| format!("{cell}, {:.2}x", ratio_of(floor)));
        let floor = floor.unwrap_or_default();
        println!("| {name} | {our_cell} | {their_cell} | {ratio:.2}x | {wanted} | {floor} |");
        bars.extend(target.map(|target| Bar { name, ratio, target }));
    }
}

fn short(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2}M", value / 1e6),
        1e5.. => format!("{:.0}k", value / 1e3),
        1e3.. => format!("{:.1}k", value / 1e3),
        10.0.. => format!("{value:.0}"),
        _ => format!("{value:.2}"),
    }
}
