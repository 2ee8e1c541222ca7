//! Measures real server processes: the wait for a logical slot on a standby, peak memory, and the
//! pause of a switchover.
//!
//! `cargo bench --bench footprint [-- slots | memory | switchover]`. It reads `/proc`, and so needs
//! Linux.

mod client;
mod cluster;
mod memory;
mod slots;
mod switchover;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` also starts this program, but without the flag.
    if !arguments.iter().any(|argument| argument == "--bench") {
        return;
    }
    let filters: Vec<_> = arguments.iter().filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in
        [("slots", slots::run as fn()), ("memory", memory::run), ("switchover", switchover::run)]
    {
        if filters.is_empty() || filters.iter().any(|filter| name.contains(*filter)) {
            run();
        }
    }
}
