//! Threads, processes and the clock. One thread runs at a time, and when none can, time jumps.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use generator::{Generator, Gn};
use wakeline_types::sync::HeldRanks;

use crate::chance;

const STACK_WORDS: usize = 1 << 17;
/// What each turn costs, so that no two things happen at one instant.
const TICK: Duration = Duration::from_micros(1);
/// A run that passes either is going round in circles.
const MAX_TURNS: u64 = 3_000_000;
const MAX_TIME: Duration = Duration::from_secs(600);
/// A thread that takes this many locks in one turn must be waiting for another without saying so.
const MAX_LOCKS_A_TURN: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessId(usize);

impl ProcessId {
    /// The operator, the faults and the consumers.
    pub const OUTSIDE: ProcessId = ProcessId(0);
}

struct Process {
    /// The node that it runs on.
    machine: Option<usize>,
    alive: bool,
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    Parked,
    /// Held up until then, whoever wakes it.
    Stalled(Duration),
    /// It found a lock taken, when the progress made was this.
    Locked(u64),
    Finished,
}

type Stack = Generator<'static, (), ()>;

struct Thread {
    name: String,
    process: ProcessId,
    state: State,
    woken: Arc<Woken>,
    alarm: Option<Duration>,
    work: Option<Box<dyn FnOnce()>>,
    stack: Option<Stack>,
    /// Its process has ended, and it is letting go of what it holds.
    unwinding: bool,
    held_ranks: HeldRanks,
}

/// What a thread of a dead process unwinds with.
struct Killed;

#[derive(Default)]
struct Scheduler {
    threads: Vec<Thread>,
    processes: Vec<Process>,
    current: usize,
    start: Option<Instant>,
    elapsed: Duration,
    turns: u64,
    /// Counts the turns that may have released a lock.
    progress: u64,
    locks_this_turn: u32,
    /// One lock in this many ends the turn, or none if it is 0.
    preemption: usize,
    record: Record,
    tracing: bool,
}

/// What a run leaves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Of every turn, every message and every change to a disk.
    pub digest: u64,
    pub violation: Option<String>,
    pub tallies: BTreeMap<&'static str, u64>,
}

thread_local! {
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
    /// Idle coroutines. Dropping one would unwind it, which a thread that is ending cannot do.
    static STACKS: RefCell<ManuallyDrop<Vec<Stack>>> = RefCell::default();
}

fn with<T>(act: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(act)
}

impl Scheduler {
    fn me(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    fn am_dead(&self) -> bool {
        !self.processes[self.threads[self.current].process.0].alive
    }

    fn mix(&mut self, word: u64) {
        let digest = &mut self.record.digest;
        *digest = (digest.rotate_left(23) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn fail(&mut self, violation: String) {
        self.record.violation.get_or_insert(violation);
        self.processes.iter_mut().for_each(|process| process.alive = false);
    }

    /// The dead go first, so that nothing alive ever meets a part of a dead process.
    fn choose(&mut self) -> Option<usize> {
        let mut ready = Vec::with_capacity(16);
        loop {
            let (mut next_alarm, mut dead) = (Duration::MAX, 0);
            for (index, thread) in self.threads.iter().enumerate() {
                if !self.processes[thread.process.0].alive {
                    ready.truncate(dead);
                    dead += 1;
                    ready.push(index);
                }
                let due = match thread.state {
                    _ if dead > 0 => continue,
                    State::Parked if !thread.woken.0.load(Ordering::Relaxed) => thread.alarm,
                    State::Stalled(until) => Some(until),
                    State::Locked(seen) if seen == self.progress => None,
                    _ => Some(Duration::ZERO),
                };
                match due {
                    Some(due) if due <= self.elapsed => ready.push(index),
                    Some(due) => next_alarm = next_alarm.min(due),
                    None => {}
                }
            }
            assert!(self.turns < 2 * MAX_TURNS, "the threads of a dead process do not end");
            if self.threads.is_empty() {
                return None;
            } else if dead == 0 && self.turns > MAX_TURNS {
                let busy = &self.threads[ready.first().copied().unwrap_or(0)].name;
                self.fail(format!("the run never ends; among the busy is \"{busy}\""));
            } else if !ready.is_empty() {
                return Some(chance::pick(&ready));
            } else if next_alarm > MAX_TIME {
                self.fail("the run is stuck".into());
            } else {
                self.elapsed = next_alarm;
            }
            ready.clear();
        }
    }
}

/// Runs `first` outside any node, and whatever it starts, until it returns or a check fails.
pub fn run(tracing: bool, first: impl FnOnce() + 'static) -> Record {
    report_panics();
    let processes = vec![Process { machine: None, alive: true }];
    let (start, preemption) = (Some(Instant::now()), chance::pick(&[0, 400, 100, 25]));
    SCHEDULER.set(Scheduler { processes, start, preemption, tracing, ..Scheduler::default() });
    spawn(ProcessId::OUTSIDE, "scenario", || {
        first();
        with(|all| all.processes.iter_mut().for_each(|process| process.alive = false));
    });
    while let Some(index) = with(Scheduler::choose) {
        let stack = with(|all| {
            (all.current, all.locks_this_turn) = (index, 0);
            (all.turns, all.elapsed) = (all.turns + 1, all.elapsed + TICK);
            all.mix(index as u64 ^ (all.elapsed.as_micros() as u64) << 16);
            all.me().stack.take()
        });
        let mut stack = (stack.or_else(|| STACKS.with_borrow_mut(|idle| idle.pop())))
            .unwrap_or_else(|| Gn::new_opt(STACK_WORDS, serve));
        let outside = with(|all| all.me().held_ranks).swap_in();
        stack.resume();
        with(|all| all.me().held_ranks = outside.swap_in());
        with(|all| match all.me().state {
            State::Finished => {
                all.threads.remove(index);
                all.progress += 1;
                STACKS.with_borrow_mut(|idle| idle.push(stack));
            }
            state => {
                all.progress += u64::from(!matches!(state, State::Locked(_)));
                all.me().stack = Some(stack);
            }
        });
    }
    let Scheduler { mut record, elapsed, turns, .. } = SCHEDULER.take();
    record.tallies.extend([("simulated ms", elapsed.as_millis() as u64), ("turns", turns)]);
    record
}

/// The life of a coroutine: one thread after another.
fn serve() {
    loop {
        let (work, dead) = with(|all| {
            all.me().unwinding = all.am_dead();
            (all.me().work.take().expect("a new thread has work"), all.am_dead())
        });
        drop(catch_unwind(AssertUnwindSafe(|| if dead { drop(work) } else { work() })));
        with(|all| all.me().state = State::Finished);
        suspend();
    }
}

/// The scoped form would have to be handed down through all of the server's code.
#[allow(deprecated)]
fn suspend() {
    generator::yield_with(());
}

/// A panic is a failed check, even one that the server catches.
fn report_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let print = SCHEDULER.with(|all| match all.try_borrow_mut() {
                Ok(mut all) if all.start.is_some() => {
                    all.me().unwinding = true;
                    all.fail(panic.to_string());
                    all.tracing
                }
                _ => true,
            });
            if print {
                usual(panic);
            }
        }));
    });
}

fn end_turn(state: State) {
    die_if_killed();
    with(|all| all.me().state = state);
    suspend();
    die_if_killed();
}

/// Returns whether the caller is already unwinding, and so must change nothing any more.
pub fn die_if_killed() -> bool {
    match with(|all| all.am_dead().then(|| std::mem::replace(&mut all.me().unwinding, true))) {
        Some(false) => resume_unwind(Box::new(Killed)),
        unwinding => unwinding.is_some(),
    }
}

pub fn spawn(process: ProcessId, name: &str, work: impl FnOnce() + 'static) {
    let thread = Thread {
        name: name.to_owned(),
        process,
        state: State::Ready,
        woken: Arc::default(),
        alarm: None,
        work: Some(Box::new(work)),
        stack: None,
        unwinding: false,
        held_ranks: HeldRanks::default(),
    };
    with(|all| all.threads.push(thread));
}

pub fn new_process(machine: usize) -> ProcessId {
    with(|all| {
        all.processes.push(Process { machine: Some(machine), alive: !all.am_dead() });
        ProcessId(all.processes.len() - 1)
    })
}

pub fn process() -> ProcessId {
    with(|all| all.me().process)
}

/// The node that the caller runs on.
pub fn machine() -> Option<usize> {
    with(|all| all.processes[all.threads[all.current].process.0].machine)
}

pub fn is_alive(process: ProcessId) -> bool {
    with(|all| all.processes[process.0].alive)
}

/// Returns once all its threads have gone, unless the caller is one of them.
pub fn kill(process: ProcessId) {
    with(|all| all.processes[process.0].alive = false);
    end_turn(State::Ready);
}

/// Ends the caller's process.
pub fn exit() -> ! {
    kill(process());
    resume_unwind(Box::new(Killed))
}

pub fn elapsed() -> Duration {
    with(|all| all.elapsed)
}

/// Time passes, or a loop that waits for the very next microsecond would never end.
pub fn read_clock() -> Duration {
    with(|all| {
        all.elapsed += TICK;
        all.elapsed
    })
}

pub fn now() -> Instant {
    with(|all| all.start.expect("a run has begun") + all.elapsed)
}

pub fn waker() -> Waker {
    with(|all| all.me().woken.clone().into())
}

pub fn wake_by(deadline: Instant) {
    with(|all| {
        let due = deadline - all.start.expect("a run has begun");
        all.me().alarm = Some(all.me().alarm.map_or(due, |earlier| earlier.min(due)));
    });
}

pub fn park() {
    end_turn(State::Parked);
    with(|all| {
        all.me().alarm = None;
        all.me().woken.0.store(false, Ordering::Relaxed);
    });
}

/// Holds the caller up, as a slow disk or a busy machine would.
pub fn stall(time: Duration) {
    end_turn(State::Stalled(elapsed() + time));
}

pub fn offer_turn() {
    let preempted = with(|all| {
        all.locks_this_turn += 1;
        if all.locks_this_turn > MAX_LOCKS_A_TURN {
            all.turns += u64::from(MAX_LOCKS_A_TURN);
            return true;
        }
        all.am_dead() || all.preemption > 0 && chance::one_in(all.preemption)
    });
    if preempted && !die_if_killed() {
        stall(match chance::below(64) {
            0 => chance::millis(1..30),
            1..8 => chance::micros(0..2000),
            _ => Duration::ZERO,
        });
    }
}

pub fn await_unlock() {
    end_turn(State::Locked(with(|all| all.progress)));
}

pub fn mix(word: u64) {
    with(|all| all.mix(word));
}

/// Counts something that the run has done.
pub fn tally(what: &'static str) {
    with(|all| *all.record.tallies.entry(what).or_default() += 1);
}

/// Prints a line, if the run is traced.
pub fn trace(event: impl Display) {
    if with(|all| all.tracing && !all.me().unwinding) {
        let place = machine().map_or("  ".into(), |node| format!("n{node}"));
        let name = with(|all| all.me().name.clone());
        println!("{:11.6} {place} {name:<13} {event}", elapsed().as_secs_f64());
    }
}

/// Ends the run: a check has failed.
pub fn violate(violation: impl Display) -> ! {
    trace(format_args!("VIOLATION: {violation}"));
    let violation = violation.to_string();
    with(|all| all.fail(violation));
    exit()
}

/// Tests `condition` now and then, for `patience`. Returns whether it came true.
pub fn wait_until(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = elapsed();
    while !condition() {
        let waited = elapsed() - began;
        if waited >= patience {
            return false;
        }
        stall((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(500)));
    }
    true
}
