//! Starts processes, talks to them, and waits for them.

mod access;
mod browser;
mod cluster;
mod generated;
mod http;
mod load;
mod node;
mod past;
mod postgresql;
mod process;
mod quota;
mod replication;
mod rig;
pub mod seaweed;
mod wire;

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

pub use access::{ALLOWED, write_private};
pub use browser::Browser;
pub use generated::compare_generated_queries;
pub use http::basic;
pub use load::{Load, all_hosts, stream_from};
pub use node::{Node, Port};
pub use postgresql::{PostgreSql, stock};
pub use process::{Process, isolated, wakeline};
pub use quota::Quota;
pub use replication::{Consumer, Frame};
pub use rig::Rig;
pub use rustix::process::Signal;
pub use wakeline_types::Lsn;
pub use wire::{Answer, Connection};

/// An expression for 40,000 bytes of text that the store cannot compress, and that differ with `g`.
pub const NOISY_BODY: &str =
    "(SELECT string_agg(md5(g || '.' || n), '') FROM generate_series(1, 1250) n)";

/// Long enough for an unoptimised build on a busy machine. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const MB: u64 = 1 << 20;

/// The table that most stories need.
pub const CREATE_NOTES: &str = "CREATE TABLE notes (id int PRIMARY KEY, body text)";

/// Repeats `attempt` until it succeeds. Its last error says what was seen instead.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Ok(result) => return result,
            Err(seen) => assert!(Instant::now() < deadline, "waited for {what}; last saw {seen:?}"),
        }
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || if condition() { Ok(()) } else { Err(false) });
}

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

/// The line that `test_decoding` gives for a new row of `notes`.
pub fn inserted(id: u32, body: &str) -> String {
    format!("table public.notes: INSERT: id[integer]:{id} body[text]:'{body}'")
}
