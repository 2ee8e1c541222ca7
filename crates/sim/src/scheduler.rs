//! Simulated threads, processes and time. One thread runs at a time. When no thread can run, the
//! clock jumps to the next alarm.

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
/// The time that each turn takes, so that no two turns happen at the same instant.
const TICK: Duration = Duration::from_micros(1);
/// A run that exceeds either limit is taken to be stuck, and fails.
const MAX_TURNS: u64 = 3_000_000;
const MAX_TIME: Duration = Duration::from_secs(600);
/// A thread that takes this many locks in one turn is assumed to be busy-waiting, and is preempted.
const MAX_LOCKS_A_TURN: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessId(usize);

impl ProcessId {
    /// The process outside all nodes. It runs the operator, the faults and the consumers.
    pub const OUTSIDE: ProcessId = ProcessId(0);
}

struct Process {
    /// The node that the process runs on.
    machine: Option<usize>,
    alive: bool,
    /// None of its threads runs before this time.
    paused_until: Duration,
}

/// A thread's waker. Ids ascend in the order of `Scheduler::threads`.
struct Woken {
    id: u64,
    is_set: AtomicBool,
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        if !self.is_set.swap(true, Ordering::Relaxed) {
            WOKEN.with_borrow_mut(|ids| ids.push(self.id));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    Parked,
    /// The thread does not run before this time, even if it is woken.
    Stalled(Duration),
    /// The thread found a lock taken when `Scheduler::progress` had this value. It retries once
    /// that changes.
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
    /// The thread's process has died, and the thread is unwinding to release what it holds.
    unwinding: bool,
    held_ranks: HeldRanks,
}

/// The panic payload that unwinds a thread of a dead process.
struct Killed;

#[derive(Default)]
struct Scheduler {
    threads: Vec<Thread>,
    /// For each thread, the nanosecond at which it can next run. It is kept apart from `threads`
    /// because it is searched at every turn.
    due: Vec<u64>,
    threads_started: u64,
    /// Whether any entry of `due` may be out of date, besides those that `WOKEN` lists.
    is_stale: bool,
    processes: Vec<Process>,
    current: usize,
    start: Option<Instant>,
    elapsed: Duration,
    turns: u64,
    /// Counts the turns that may have released a lock.
    progress: u64,
    locks_this_turn: u32,
    /// On average one lock acquisition in this many ends the turn. 0 turns preemption off.
    preemption: usize,
    record: Record,
    tracing: bool,
}

/// The results of a run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// A hash of every turn and every change to a disk.
    pub digest: u64,
    pub violation: Option<String>,
    pub tallies: BTreeMap<&'static str, u64>,
}

thread_local! {
    static SCHEDULER: RefCell<Scheduler> = RefCell::default();
    /// The ids of the threads that have been woken since the last choice.
    static WOKEN: RefCell<Vec<u64>> = RefCell::default();
    /// Idle coroutines. Dropping one would unwind it, which a thread that is ending cannot do.
    static STACKS: RefCell<ManuallyDrop<Vec<Stack>>> = RefCell::default();
}

fn with<T>(act: impl FnOnce(&mut Scheduler) -> T) -> T {
    SCHEDULER.with_borrow_mut(act)
}

impl Scheduler {
    fn current_thread(&mut self) -> &mut Thread {
        &mut self.threads[self.current]
    }

    fn is_current_dead(&self) -> bool {
        !self.processes[self.threads[self.current].process.0].alive
    }

    fn mix(&mut self, word: u64) {
        let digest = &mut self.record.digest;
        *digest = (digest.rotate_left(23) ^ word).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn fail(&mut self, violation: String) {
        self.record.violation.get_or_insert(violation);
        self.kill_all();
    }

    fn kill_all(&mut self) {
        self.processes.iter_mut().for_each(|process| process.alive = false);
        self.is_stale = true;
    }

    fn due_time(&self, thread: &Thread) -> u64 {
        let due = match thread.state {
            State::Parked if !thread.woken.is_set.load(Ordering::Relaxed) => thread.alarm,
            State::Stalled(until) => Some(until),
            State::Locked(seen) if seen == self.progress => None,
            _ => Some(Duration::ZERO),
        };
        let due = due.map(|due| due.max(self.processes[thread.process.0].paused_until));
        due.and_then(|due| due.as_nanos().try_into().ok()).unwrap_or(u64::MAX)
    }

    /// Brings `due` up to date, and returns the threads whose process is dead.
    fn refresh(&mut self) -> Vec<usize> {
        WOKEN.with_borrow_mut(|ids| {
            for id in ids.drain(..) {
                if let Ok(index) = self.threads.binary_search_by_key(&id, |it| it.woken.id) {
                    self.due[index] = self.due_time(&self.threads[index]);
                }
            }
        });
        if !self.is_stale {
            return Vec::new();
        }
        self.due = self.threads.iter().map(|thread| self.due_time(thread)).collect();
        let is_dead = |index: &usize| !self.processes[self.threads[*index].process.0].alive;
        let dead: Vec<_> = (0..self.threads.len()).filter(is_dead).collect();
        // A thread that waits for a lock becomes ready without being woken.
        let awaits_lock = |thread: &Thread| thread.state == State::Locked(self.progress);
        self.is_stale = !dead.is_empty() || self.threads.iter().any(awaits_lock);
        dead
    }

    /// Picks the next thread to run. Threads of dead processes go first, so that a live thread
    /// never sees a process that is partly torn down.
    fn choose(&mut self) -> Option<usize> {
        assert!(self.turns < 2 * MAX_TURNS, "the threads of a dead process do not end");
        loop {
            let dead = self.refresh();
            if !dead.is_empty() {
                return Some(chance::pick(&dead));
            }
            let earliest = Duration::from_nanos(self.due.iter().copied().min()?);
            if earliest > MAX_TIME {
                self.fail("the run is stuck".into());
                continue;
            }
            self.elapsed = self.elapsed.max(earliest);
            let now = self.elapsed.as_nanos() as u64;
            let mut ready = self.due.iter().enumerate().filter(|(_, due)| **due <= now);
            let chosen = chance::below(ready.clone().count());
            let (index, _) = ready.nth(chosen)?;
            if self.turns <= MAX_TURNS {
                return Some(index);
            }
            let busy = &self.threads[index].name;
            self.fail(format!("the run never ends; among the busy is \"{busy}\""));
        }
    }
}

/// Runs `first` outside any node, along with all threads that it starts, until it returns or a
/// check fails.
pub fn run(tracing: bool, first: impl FnOnce() + 'static) -> Record {
    report_panics();
    let processes = vec![Process { machine: None, alive: true, paused_until: Duration::ZERO }];
    let start = Some(Instant::now());
    let preemption = chance::pick(&[0, 400, 100, 25]);
    SCHEDULER.set(Scheduler { processes, start, preemption, tracing, ..Scheduler::default() });
    spawn(ProcessId::OUTSIDE, "scenario", || {
        first();
        with(Scheduler::kill_all);
    });
    while let Some(index) = with(Scheduler::choose) {
        let stack = with(|scheduler| {
            scheduler.current = index;
            scheduler.locks_this_turn = 0;
            scheduler.turns += 1;
            scheduler.elapsed += TICK;
            scheduler.mix(index as u64 ^ (scheduler.elapsed.as_micros() as u64) << 16);
            scheduler.current_thread().stack.take()
        });
        let mut stack = (stack.or_else(|| STACKS.with_borrow_mut(|idle| idle.pop())))
            .unwrap_or_else(|| Gn::new_opt(STACK_WORDS, serve));
        let outside = with(|scheduler| scheduler.current_thread().held_ranks).swap_in();
        stack.resume();
        with(|scheduler| scheduler.current_thread().held_ranks = outside.swap_in());
        with(|scheduler| match scheduler.current_thread().state {
            State::Finished => {
                scheduler.threads.remove(index);
                scheduler.due.remove(index);
                scheduler.progress += 1;
                STACKS.with_borrow_mut(|idle| idle.push(stack));
            }
            state => {
                let awaits_lock = matches!(state, State::Locked(_));
                scheduler.progress += u64::from(!awaits_lock);
                scheduler.is_stale |= awaits_lock;
                scheduler.current_thread().stack = Some(stack);
                scheduler.due[index] = scheduler.due_time(&scheduler.threads[index]);
            }
        });
    }
    let Scheduler { mut record, elapsed, turns, .. } = SCHEDULER.take();
    record.tallies.extend([("simulated ms", elapsed.as_millis() as u64), ("turns", turns)]);
    record
}

/// The body of a coroutine. It runs one simulated thread after another, so that its stack is
/// reused.
fn serve() {
    loop {
        let (work, dead) = with(|scheduler| {
            let dead = scheduler.is_current_dead();
            let thread = scheduler.current_thread();
            thread.unwinding = dead;
            (thread.work.take().expect("a new thread has work"), dead)
        });
        drop(catch_unwind(AssertUnwindSafe(|| if dead { drop(work) } else { work() })));
        with(|scheduler| scheduler.current_thread().state = State::Finished);
        suspend();
    }
}

/// Yields to the scheduler. The scoped replacement for `yield_with` would need its scope passed
/// through all of the server's code.
#[allow(deprecated)]
fn suspend() {
    generator::yield_with(());
}

/// Installs a hook that makes any panic fail the run, even a panic that the server catches.
fn report_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let print = SCHEDULER.with(|scheduler| match scheduler.try_borrow_mut() {
                Ok(mut scheduler) if scheduler.start.is_some() => {
                    scheduler.current_thread().unwinding = true;
                    scheduler.fail(panic.to_string());
                    scheduler.tracing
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
    with(|scheduler| scheduler.current_thread().state = state);
    suspend();
    die_if_killed();
}

/// Unwinds the caller if its process is dead. Returns true if the caller is already unwinding, in
/// which case it must change nothing more.
pub fn die_if_killed() -> bool {
    let was_unwinding = with(|scheduler| {
        let dead = scheduler.is_current_dead();
        dead.then(|| std::mem::replace(&mut scheduler.current_thread().unwinding, true))
    });
    match was_unwinding {
        Some(false) => resume_unwind(Box::new(Killed)),
        unwinding => unwinding.is_some(),
    }
}

pub fn spawn(process: ProcessId, name: &str, work: impl FnOnce() + 'static) {
    let id = with(|scheduler| {
        scheduler.threads_started += 1;
        scheduler.threads_started
    });
    let thread = Thread {
        name: name.to_owned(),
        process,
        state: State::Ready,
        woken: Arc::new(Woken { id, is_set: false.into() }),
        alarm: None,
        work: Some(Box::new(work)),
        stack: None,
        unwinding: false,
        held_ranks: HeldRanks::default(),
    };
    with(|scheduler| {
        scheduler.is_stale |= !scheduler.processes[process.0].alive;
        scheduler.due.push(scheduler.due_time(&thread));
        scheduler.threads.push(thread);
    });
}

pub fn new_process(machine: usize) -> ProcessId {
    with(|scheduler| {
        let alive = !scheduler.is_current_dead();
        let process = Process { machine: Some(machine), alive, paused_until: Duration::ZERO };
        scheduler.processes.push(process);
        ProcessId(scheduler.processes.len() - 1)
    })
}

pub fn process() -> ProcessId {
    with(|scheduler| scheduler.current_thread().process)
}

/// The node that the caller runs on.
pub fn machine() -> Option<usize> {
    with(|scheduler| scheduler.processes[scheduler.threads[scheduler.current].process.0].machine)
}

pub fn pause(process: ProcessId, time: Duration) {
    with(|scheduler| {
        scheduler.processes[process.0].paused_until = scheduler.elapsed + time;
        scheduler.is_stale = true;
    });
}

pub fn start() -> Instant {
    with(|scheduler| scheduler.start.expect("a run has begun"))
}

pub fn is_alive(process: ProcessId) -> bool {
    with(|scheduler| scheduler.processes[process.0].alive)
}

/// Kills a process. Returns once all its threads have ended, or unwinds if the caller is one of
/// them.
pub fn kill(process: ProcessId) {
    with(|scheduler| {
        scheduler.processes[process.0].alive = false;
        scheduler.is_stale = true;
    });
    end_turn(State::Ready);
}

/// Ends the caller's process.
pub fn exit() -> ! {
    kill(process());
    resume_unwind(Box::new(Killed))
}

pub fn elapsed() -> Duration {
    with(|scheduler| scheduler.elapsed)
}

/// Reads the clock and advances it by a tick. A loop that waits for the next microsecond would
/// otherwise never end.
pub fn read_clock() -> Duration {
    with(|scheduler| {
        scheduler.elapsed += TICK;
        scheduler.elapsed
    })
}

pub fn now() -> Instant {
    with(|scheduler| scheduler.start.expect("a run has begun") + scheduler.elapsed)
}

pub fn waker() -> Waker {
    with(|scheduler| scheduler.current_thread().woken.clone().into())
}

pub fn wake_by(deadline: Instant) {
    with(|scheduler| {
        let due = deadline - scheduler.start.expect("a run has begun");
        scheduler.current_thread().alarm =
            Some(scheduler.current_thread().alarm.map_or(due, |earlier| earlier.min(due)));
    });
}

pub fn park() {
    end_turn(State::Parked);
    with(|scheduler| {
        scheduler.current_thread().alarm = None;
        scheduler.current_thread().woken.is_set.store(false, Ordering::Relaxed);
    });
}

/// Delays the caller, as a slow disk or a busy machine would.
pub fn stall(time: Duration) {
    end_turn(State::Stalled(elapsed() + time));
}

pub fn offer_turn() {
    let preempted = with(|scheduler| {
        scheduler.locks_this_turn += 1;
        if scheduler.locks_this_turn > MAX_LOCKS_A_TURN {
            scheduler.turns += u64::from(MAX_LOCKS_A_TURN);
            return true;
        }
        scheduler.is_current_dead()
            || scheduler.preemption > 0 && chance::one_in(scheduler.preemption)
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
    end_turn(State::Locked(with(|scheduler| scheduler.progress)));
}

pub fn mix(word: u64) {
    with(|scheduler| scheduler.mix(word));
}

/// Counts one event of the kind `what`.
pub fn tally(what: &'static str) {
    with(|scheduler| *scheduler.record.tallies.entry(what).or_default() += 1);
}

/// Prints a line, if the run is traced.
pub fn trace(event: impl Display) {
    if with(|scheduler| scheduler.tracing && !scheduler.current_thread().unwinding) {
        let place = machine().map_or("  ".into(), |node| format!("n{node}"));
        let name = with(|scheduler| scheduler.current_thread().name.clone());
        println!("{:11.6} {place} {name:<13} {event}", elapsed().as_secs_f64());
    }
}

/// Ends the run because a check has failed.
pub fn violate(violation: impl Display) -> ! {
    trace(format_args!("VIOLATION: {violation}"));
    let violation = violation.to_string();
    with(|scheduler| scheduler.fail(violation));
    exit()
}

/// Polls `condition` for up to `timeout`. Returns whether it became true.
pub fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let began = elapsed();
    while !condition() {
        let waited = elapsed() - began;
        if waited >= timeout {
            return false;
        }
        stall((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(500)));
    }
    true
}
