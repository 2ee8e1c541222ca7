//! The seeded random generator that makes every choice in a run.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use wakeline_types::world;

thread_local! {
    static RNG: RefCell<Rng> = const { RefCell::new(Rng::with_seed(0)) };
}

pub fn reseed(seed: u64) {
    // Scramble the seed first, or neighbouring seeds would make similar first choices.
    RNG.set(Rng::with_seed(Rng::with_seed(seed).u64(..)));
}

pub fn any() -> u64 {
    RNG.with_borrow_mut(|rng| rng.u64(..))
}

pub fn below(limit: usize) -> usize {
    (any() % limit as u64) as usize
}

pub fn one_in(odds: usize) -> bool {
    below(odds) == 0
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[below(choices.len())].clone()
}

pub fn micros(range: Range<usize>) -> Duration {
    Duration::from_micros((range.start + below(range.len())) as u64)
}

pub fn millis(range: Range<usize>) -> Duration {
    micros(range.start * 1000..range.end * 1000)
}

/// Sleeps for a random number of milliseconds in `range`.
pub fn pause(range: Range<usize>) {
    world::sleep(millis(range));
}
