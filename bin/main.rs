//! The `wakeline` command: the server, and the small clients that make it usable by itself.
//!
//! Invariants:
//! - Standard output carries results only. Progress, notices and errors go to standard error.
//! - Every way to fail is a [`Failure`], which decides the exit status. Neither output is ever
//!   written with `println!`, which panics when the reader has gone.

mod basebackup;
mod check;
mod children;
mod cluster;
mod completions;
mod connect;
mod demo;
mod failure;
mod member;
mod moment;
mod progress;
mod restore;
mod roles;
mod runtime;
mod server;
mod signals;
mod slot;
mod sql;
mod status;
mod stream;
mod target;
mod text;
mod waldump;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::failure::Failure;

const EXAMPLES: &str = "\
A failover to watch, or a local cluster to try things on:
  wakeline demo
  wakeline cluster up --sync

A primary, a standby and a change stream, each in its own terminal:
  wakeline start -D primary -p 5433
  wakeline start -D standby -p 5434 --follow 'host=localhost port=5433 user=postgres'
  wakeline stream -d 'host=localhost port=5434 user=postgres' --slot demo --create-slot
  wakeline sql -p 5433 -c \"CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)\"

Exit status: 0 success, 1 error, 2 wrong usage, 3 no connection, 4 damage found,
5 status has warnings, 130 interrupted, 141 output closed.";

/// A small PostgreSQL-compatible server built around its change stream.
#[derive(Parser)]
#[command(name = "wakeline", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a new data directory
    Init(server::InitArguments),
    /// Run a primary or a standby, in the foreground
    Start(server::StartArguments),
    /// Show the cluster: its nodes, their lag and slots, and what needs attention
    Status(status::Arguments),
    /// Run SQL statements, from arguments, a file or a prompt
    Sql(sql::Arguments),
    /// Print committed changes as lines of JSON
    Stream(stream::Arguments),
    /// List, create, drop, advance and rewind replication slots
    Slot(slot::Arguments),
    /// List and remove the members of a group
    Member(member::Arguments),
    /// Make a standby the primary, when the primary is lost
    Promote(roles::PromoteArguments),
    /// Swap a running primary with one of its standbys
    Switchover(roles::SwitchoverArguments),
    /// Copy a running server's data directory
    Basebackup(basebackup::Arguments),
    /// Rebuild a node from an archive, as it was last or at some time
    Restore(restore::Arguments),
    /// Show the records of the log
    Waldump(waldump::Arguments),
    /// Look for damage in a stopped server's data directory, a base backup or an archive
    Check(check::Arguments),
    /// Show a change stream surviving a failover, in a temporary directory
    Demo(demo::Arguments),
    /// Run a cluster on this machine, and make it fail, to test a consumer
    Cluster(cluster::Arguments),
    /// Print a script that completes these commands in a shell
    Completions(completions::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Init(arguments) => server::init(arguments),
        Command::Start(arguments) => server::start(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Sql(arguments) => sql::run(arguments),
        Command::Stream(arguments) => stream::run(arguments),
        Command::Slot(arguments) => slot::run(arguments),
        Command::Member(arguments) => member::run(arguments),
        Command::Promote(arguments) => roles::promote(arguments),
        Command::Switchover(arguments) => roles::switch_over(arguments),
        Command::Basebackup(arguments) => basebackup::run(arguments),
        Command::Restore(arguments) => restore::run(arguments),
        Command::Waldump(arguments) => waldump::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Demo(arguments) => demo::run(arguments),
        Command::Cluster(arguments) => cluster::run(arguments),
        Command::Completions(arguments) => completions::run(arguments, Arguments::command()),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_clash() {
        super::Arguments::command().debug_assert();
    }
}
