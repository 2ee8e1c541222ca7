//! `wakeline demo`: a failover under a real stream, with child processes of this same program.

mod load;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use clap::Args;
use wakeline_pgclient::Connection;
use wakeline_settings::ConnInfo;
use wakeline_types::IoContext;

use self::load::Load;
use crate::children::{Launcher, Process, conninfo, free_ports, program};
use crate::failure::{Failure, Outcome, say};

const SCHEMA: &str = "CREATE TABLE orders (id serial PRIMARY KEY, item text, quantity int)";
const FIRST_WRITES: &[&str] = &[
    "INSERT INTO orders (item, quantity) VALUES ('rope', 2), ('lantern', 1)",
    "UPDATE orders SET quantity = 3 WHERE id = 1; DELETE FROM orders WHERE id = 2",
];
/// How many of the load's commits the stream must show, on each side of the failover.
const COMMITS_EACH_SIDE: usize = 100;
const LAST_WRITE: &str = "INSERT INTO orders (item, quantity) VALUES ('compass', 1)";

#[derive(Args)]
pub struct Arguments {
    /// Leave the two servers running, and print how to connect to them
    #[arg(long)]
    keep: bool,
}

pub fn run(arguments: Arguments) -> Outcome {
    // The directory is declared first, so that it is removed after the children have been ended.
    let directory = tempfile::Builder::new().prefix("wakeline-demo-").tempdir();
    let mut directory = directory.on("create a directory in", &std::env::temp_dir())?;
    let launcher = Launcher::new(directory.path(), arguments.keep)?;
    let demo = Demo { directory: directory.path(), keep: arguments.keep, launcher };
    let servers = match demo.play() {
        // Ctrl-C stops the children too, so the errors that follow it are not worth reporting.
        Err(_) if demo.launcher.is_interrupted() => return Err(Failure::Interrupted),
        outcome => outcome?,
    };
    if arguments.keep {
        servers.into_iter().for_each(Process::leave_running);
        directory.disable_cleanup(true);
        return Ok(());
    }
    drop((servers, directory));
    say("\nStopped both servers and removed their files. With --keep they stay up.")
}

struct Demo<'a> {
    directory: &'a Path,
    keep: bool,
    launcher: Launcher,
}

impl Demo<'_> {
    /// Returns the two servers, still running.
    fn play(&self) -> Outcome<[Process; 2]> {
        let first_port = free_ports(2)?;
        let second_port = first_port + 1;
        let both = conninfo(&[first_port, second_port]);
        say(format_args!("Starting a primary on port {first_port}."))?;
        // A flag is not copied by the backup, so the standby's commits wait for nobody once promoted.
        let synchronous = ["-c", "synchronous_standby_names=second"];
        let (first, mut writer) = self.start_server("first", first_port, &synchronous)?;
        say(format_args!("Starting a standby on port {second_port}. Commits will wait for it."))?;
        let follow = ["--follow", &conninfo(&[first_port]), "-c", "cluster_name=second"];
        let (second, mut survivor) = self.start_server("second", second_port, &follow)?;
        writer.query(load::SCHEMA)?;

        say("Streaming changes, with a consumer that names both servers.")?;
        let mut stream = self.start_stream(&both, &mut writer)?;
        write(&mut writer, SCHEMA)?;
        for statement in FIRST_WRITES {
            write(&mut writer, statement)?;
            self.print_transaction(&mut stream)?;
        }

        self.fail_over(first, &both, second_port, &mut survivor, &mut stream)?;
        write(&mut survivor, LAST_WRITE)?;
        self.print_transaction(&mut stream)?;

        say("\nStarting the old primary with --follow. It rejoins as a standby.")?;
        let follow = ["--follow", &conninfo(&[second_port])];
        let (mut first, mut reader) = self.start_server("first", first_port, &follow)?;
        let last_row = "SELECT 1 FROM orders WHERE item = 'compass'";
        self.launcher.wait_for(&mut first, || Ok(reader.query(last_row)?.pop()))?;

        if self.keep {
            let program = program()?;
            let directory = self.directory.display();
            let program = program.display();
            let pids = [first.child.id(), second.child.id()];
            say(format_args!(
                "\nBoth servers are still running, with their files and logs in {directory}.\n  \
                 Write:  {program} sql -p {second_port}\n  \
                 Read:   {program} sql -p {first_port}\n  \
                 Stream: {program} stream -d '{both}' --slot demo\n  \
                 Swap:   {program} switchover -d '{both}'\n  \
                 Stop:   kill {} {}\n\
                 psql works too: psql '{both} target_session_attrs=primary'",
                pids[0], pids[1]
            ))?;
        }
        Ok([first, second])
    }

    /// Kills the primary under load, promotes the standby, and checks what the stream delivered.
    fn fail_over(
        &self,
        primary: Process,
        both: &str,
        standby_port: u16,
        standby: &mut Connection,
        stream: &mut Stream,
    ) -> Outcome {
        say(
            "\nWriting as fast as one client can, and killing the primary with SIGKILL meanwhile.",
        )?;
        let load = Load::start(ConnInfo::parse(&format!("{both} target_session_attrs=primary"))?);
        let mut streamed = Vec::new();
        self.collect(stream, &mut streamed, |ids| ids.len() >= COMMITS_EACH_SIDE)?;
        drop(primary);

        say(format_args!("\n$ wakeline promote -p {standby_port}"))?;
        let mut command = Command::new(program()?);
        command.args(["promote", "-d", &conninfo(&[standby_port])]);
        let mut promotion = self.launcher.spawn("promotion", &mut command)?;
        if !promotion.child.wait().is_ok_and(|status| status.success()) {
            return Err(promotion.failure("failed"));
        }
        let wanted = stored_ids(standby)?.len() + COMMITS_EACH_SIDE;
        self.collect(stream, &mut streamed, |ids| ids.len() >= wanted)?;
        say("The writer and the same consumer have carried on by themselves.")?;

        let acknowledged = load.stop()?;
        let stored = stored_ids(standby)?;
        self.collect(stream, &mut streamed, |ids| ids.last() == stored.last())?;
        say(format_args!("\n{}", load::audit(&acknowledged, &streamed, &stored)?))?;
        say("Nothing was lost or repeated, and the order is that of the commits.")
    }

    fn start_server(
        &self,
        name: &str,
        port: u16,
        flags: &[&str],
    ) -> Outcome<(Process, Connection)> {
        let mut server = self.launcher.spawn_server(name, port, flags)?;
        let client = self.launcher.connect(&mut server, port)?;
        Ok((server, client))
    }

    /// Returns once the slot exists, since changes made before that are not streamed.
    fn start_stream(&self, hosts: &str, primary: &mut Connection) -> Outcome<Stream> {
        const SLOT_IS_READY: &str = "SELECT 1 FROM pg_replication_slots \
            WHERE slot_name = 'demo' AND confirmed_flush_lsn IS NOT NULL";
        let mut command = Command::new(program()?);
        command.args(["stream", "-d", hosts, "--slot", "demo", "--create-slot"]);
        let mut process = self.launcher.spawn("stream", command.stdout(Stdio::piped()))?;
        let output = BufReader::new(process.child.stdout.take().expect("it was piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        self.launcher.wait_for(&mut process, || Ok(primary.query(SLOT_IS_READY)?.pop()))?;
        Ok(Stream { process, lines })
    }

    /// Reads the lines up to the next commit.
    fn next_transaction(&self, stream: &mut Stream) -> Outcome<Vec<String>> {
        let mut lines: Vec<String> = Vec::new();
        while !lines.last().is_some_and(|line| line.starts_with(r#"{"op":"commit""#)) {
            lines.push(
                self.launcher.wait_for(&mut stream.process, || Ok(stream.lines.try_recv().ok()))?,
            );
        }
        Ok(lines)
    }

    fn print_transaction(&self, stream: &mut Stream) -> Outcome {
        self.next_transaction(stream)?.iter().try_for_each(|line| say(format_args!("  {line}")))
    }

    /// Adds the ids that the stream delivers, until there are `enough`.
    fn collect(
        &self,
        stream: &mut Stream,
        ids: &mut Vec<u64>,
        enough: impl Fn(&[u64]) -> bool,
    ) -> Outcome {
        while !enough(ids) {
            let lines = self.next_transaction(stream)?;
            ids.extend(lines.iter().filter_map(|line| load::streamed_id(line)));
        }
        Ok(())
    }
}

struct Stream {
    process: Process,
    lines: Receiver<String>,
}

fn write(primary: &mut Connection, statement: &str) -> Outcome {
    say(format_args!("\nprimary> {statement}"))?;
    Ok(primary.query(statement).map(drop)?)
}

fn stored_ids(server: &mut Connection) -> Outcome<Vec<u64>> {
    let rows = server.query("SELECT id FROM ticks ORDER BY id")?;
    Ok(rows.into_iter().flat_map(|row| row.0).filter_map(|id| id?.parse().ok()).collect())
}
