//! The simulator's command line. `tests/simulate` builds it optimised, and runs it.

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::{Args, Parser, ValueEnum};
use wakeline_sim::{Drill, Mishap, Operation, Outcome, Scenario, Strike, run, run_all, sweep};
use wakeline_types::world::Safeguard;

/// Runs Wakeline clusters under simulated faults.
#[derive(Parser)]
enum Command {
    /// Runs many seeds, and lists those that fail.
    Seeds {
        count: u64,
        #[arg(long, default_value_t = 0)]
        from: u64,
        #[command(flatten)]
        kind: Kind,
    },
    /// Runs one seed, and prints all that happens.
    Replay {
        seed: u64,
        #[command(flatten)]
        kind: Kind,
        #[arg(long, conflicts_with_all = ["group", "drill"])]
        without: Option<Omission>,
        #[command(flatten)]
        detail: Detail,
    },
    /// Strikes each call to the disk of each operation, with each mishap.
    Sweep { only: Option<Operation> },
    /// Runs one strike of a sweep, and prints all that happens.
    Strike {
        operation: Operation,
        call: usize,
        /// From 0: a power loss that drops, one that tears, a failure, a kill, a power loss that
        /// keeps, or a kill and then a power loss.
        #[arg(value_parser = clap::value_parser!(u8).range(..Mishap::ALL.len() as i64))]
        mishap: u8,
        #[command(flatten)]
        detail: Detail,
    },
    /// Takes away each safeguard in turn, and fails unless some seed notices.
    Sabotage {
        #[arg(default_value_t = 1000)]
        count: u64,
        only: Vec<Omission>,
    },
}

#[derive(Args, Clone, Copy)]
struct Kind {
    /// Runs groups that elect their primary.
    #[arg(long)]
    group: bool,
    /// Runs a group through a script of faults.
    #[arg(long)]
    drill: Option<Drill>,
}

impl Kind {
    fn scenario(self, seed: u64) -> Scenario {
        match self.drill {
            Some(drill) => Scenario::of_drill(drill, seed),
            None => Scenario { is_group: self.group, ..Scenario::of(seed) },
        }
    }
}

#[derive(Args)]
struct Detail {
    /// Prints each call to a disk too.
    #[arg(long)]
    disk: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Omission {
    Sync,
    Release,
    Reservation,
    PromiseCount,
    PromiseKept,
    Fetch,
    Admission,
    StepDown,
    CopyTimeline,
    CopyApart,
    Majority,
    FirstRecord,
    VoteOnce,
    CompareLogs,
    SyncVote,
    OneChange,
    PreVote,
    CheckMajority,
    StandAgain,
    ApplyCommitted,
    SlotMajority,
    SendFlushed,
    FetchBack,
}

impl From<Omission> for Safeguard {
    fn from(omission: Omission) -> Safeguard {
        match omission {
            Omission::Sync => Safeguard::LogSync,
            Omission::Release => Safeguard::ReleaseCheck,
            Omission::Reservation => Safeguard::Reservation,
            Omission::PromiseCount => Safeguard::PromiseCount,
            Omission::PromiseKept => Safeguard::PromiseKept,
            Omission::Fetch => Safeguard::Fetch,
            Omission::Admission => Safeguard::Admission,
            Omission::StepDown => Safeguard::StepDown,
            Omission::CopyTimeline => Safeguard::CopyTimeline,
            Omission::CopyApart => Safeguard::CopyApart,
            Omission::Majority => Safeguard::Majority,
            Omission::FirstRecord => Safeguard::FirstRecord,
            Omission::VoteOnce => Safeguard::VoteOnce,
            Omission::CompareLogs => Safeguard::CompareLogs,
            Omission::SyncVote => Safeguard::SyncVote,
            Omission::OneChange => Safeguard::OneChange,
            Omission::PreVote => Safeguard::PreVote,
            Omission::CheckMajority => Safeguard::CheckMajority,
            Omission::StandAgain => Safeguard::StandAgain,
            Omission::ApplyCommitted => Safeguard::ApplyCommitted,
            Omission::SlotMajority => Safeguard::SlotMajority,
            Omission::SendFlushed => Safeguard::SendFlushed,
            Omission::FetchBack => Safeguard::FetchBack,
        }
    }
}

fn main() -> ExitCode {
    let passed = match Command::parse() {
        Command::Seeds { count, from, kind } => seeds(from..from.saturating_add(count), kind),
        Command::Replay { seed, kind, without: None, detail } => {
            replay(kind.scenario(seed), detail)
        }
        Command::Replay { seed, without: Some(omission), detail, .. } => {
            replay(Scenario::without(omission.into(), seed), detail)
        }
        Command::Sweep { only } => {
            let chosen = Operation::value_variants()
                .iter()
                .filter(|it| only.is_none_or(|only| only == **it));
            chosen.filter(|operation| !sweep_whole(**operation)).count() == 0
        }
        Command::Strike { operation, call, mishap, detail } => {
            let strike = Strike { operation, call, mishap: Mishap::ALL[usize::from(mishap)] };
            replay(Scenario { sweep: Some(strike), ..Scenario::default() }, detail)
        }
        Command::Sabotage { count, only } => {
            let chosen = if only.is_empty() { Omission::value_variants() } else { &only };
            chosen.iter().filter(|it| !is_caught(**it, count)).count() == 0
        }
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("none is hidden").get_name().to_owned()
}

/// Prints a failure with the arguments that reproduce it. Returns whether the run failed.
fn report(Outcome { scenario, violation, .. }: &Outcome) -> bool {
    let Some(violation) = violation else { return false };
    let seed = scenario.seed;
    match (scenario.sweep, scenario.drill) {
        (None, Some(drill)) => println!("replay {seed} --drill {}: {violation}", name_of(drill)),
        (None, None) if scenario.is_group => println!("replay {seed} --group: {violation}"),
        (None, None) => println!("replay {seed}: {violation}"),
        (Some(Strike { operation, call, mishap }), _) => {
            let mishap = Mishap::ALL.iter().take_while(|each| **each != mishap).count();
            println!("strike {} {call} {mishap}: {violation}", name_of(operation));
        }
    }
    true
}

fn seeds(range: std::ops::Range<u64>, kind: Kind) -> bool {
    let mut failed = 0;
    let mut totals = BTreeMap::<_, u64>::new();
    run_all(range.clone().map(|seed| kind.scenario(seed)), |outcome| {
        failed += u64::from(report(&outcome));
        outcome
            .tallies
            .into_iter()
            .for_each(|(what, count)| *totals.entry(what).or_default() += count);
        true
    });
    totals.iter().for_each(|(what, count)| println!("{count:>12} {what}"));
    println!("{failed} of {} seeds failed", range.end - range.start);
    failed == 0
}

fn sweep_whole(operation: Operation) -> bool {
    let outcomes = sweep(operation, |_| Mishap::ALL.into());
    let failed = outcomes.iter().filter(|outcome| report(outcome)).count();
    let calls = outcomes.len() / Mishap::ALL.len();
    println!("{}: {calls} calls, {failed} of {} runs failed", name_of(operation), outcomes.len());
    failed == 0
}

fn is_caught(omission: Omission, count: u64) -> bool {
    let mut caught = BTreeMap::new();
    run_all((0..count).map(|seed| Scenario::without(omission.into(), seed)), |outcome| {
        caught.extend(outcome.violation.map(|violation| (outcome.scenario.seed, violation)));
        true
    });
    let name = name_of(omission);
    println!("without the {name}, {} of {count} seeds fail", caught.len());
    for (seed, violation) in caught.iter().take(3) {
        println!("  replay {seed} --without {name}: {violation:.150}");
    }
    !caught.is_empty()
}

/// Puts the nodes' own log lines into the trace.
struct Trace;

impl std::io::Write for Trace {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        wakeline_sim::trace(String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn replay(scenario: Scenario, detail: Detail) -> bool {
    tracing_subscriber::fmt().without_time().with_target(false).with_writer(|| Trace).init();
    let outcome = run(Scenario { traces: true, traces_disk: detail.disk, ..scenario });
    println!("digest {:016x}", outcome.digest);
    !report(&outcome)
}
