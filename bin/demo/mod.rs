//! `wakeline demo`: a failover that nobody performs, under a real stream, with child processes of this same program.

mod load;

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use clap::Args;
use wakeline_pgclient::Connection;
use wakeline_settings::ConnInfo;
use wakeline_types::IoContext;

use self::load::Load;
use crate::children::{Launcher, Process, conninfo, free_ports, program};
use crate::connect::connect;
use crate::failure::{Failure, Outcome, say};

const NAMES: [&str; 3] = ["first", "second", "third"];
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
    /// Leave the three servers running, and print how to connect to them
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
    say("\nStopped the servers and removed their files. With --keep they stay up.")
}

struct Demo<'a> {
    directory: &'a Path,
    keep: bool,
    launcher: Launcher,
}

impl Demo<'_> {
    /// Returns the three servers, still running.
    fn play(&self) -> Outcome<Vec<Process>> {
        let first_port = free_ports(3)?;
        let ports = [first_port, first_port + 1, first_port + 2];
        let all = conninfo(&ports);
        let (mut servers, mut writer) = self.form_group(ports)?;
        writer.query(load::SCHEMA)?;

        say("Streaming changes, with a consumer that is given only the first.")?;
        let mut stream = self.start_stream(&conninfo(&[first_port]), &mut writer)?;
        write(&mut writer, SCHEMA)?;
        for statement in FIRST_WRITES {
            write(&mut writer, statement)?;
            self.print_transaction(&mut stream)?;
        }

        let mut writer = self.fail_over(servers.remove(0), &all, &mut stream)?;
        write(&mut writer, LAST_WRITE)?;
        self.print_transaction(&mut stream)?;

        say("\nStarting the old primary again. It rejoins as a standby.")?;
        let (mut first, mut reader) = self.start_server(NAMES[0], first_port, &[])?;
        let last_row = "SELECT 1 FROM orders WHERE item = 'compass'";
        self.launcher.wait_for(&mut first, || Ok(reader.query(last_row)?.pop()))?;
        servers.push(first);

        if self.keep {
            let program = program()?;
            let directory = self.directory.display();
            let program = program.display();
            let primary_port = writer.value("SHOW port")?;
            let pids = Vec::from_iter(servers.iter().map(|it| it.child.id().to_string())).join(" ");
            say(format_args!(
                "\nThe servers are still running, with their files and logs in {directory}.\n  \
                 Write:  {program} sql -p {primary_port}\n  \
                 Read:   {program} sql -p {first_port}\n  \
                 Stream: {program} stream -p {first_port} --slot demo\n  \
                 Status: {program} status -p {first_port}\n  \
                 Stop:   kill {pids}\n\
                 psql works too: psql '{all} target_session_attrs=primary'"
            ))?;
        }
        Ok(servers)
    }

    /// Returns the members, and a connection to the first, which is the primary.
    fn form_group(&self, ports: [u16; 3]) -> Outcome<(Vec<Process>, Connection)> {
        say(format_args!("Starting a primary on port {}.", ports[0]))?;
        let (mut first, mut primary) = self.start_server(NAMES[0], ports[0], &[])?;
        let join = ["--join", &conninfo(&ports[..1])];
        let mut servers = Vec::new();
        for (name, port) in NAMES.into_iter().zip(ports).skip(1) {
            say(format_args!("Starting a standby on port {port}, which joins it."))?;
            servers.push(self.start_server(name, port, &join)?.0);
        }
        let voters = "SELECT count(*) FROM wakeline_members WHERE voter";
        self.launcher.wait_for(&mut first, || Ok((primary.value(voters)? == "3").then_some(())))?;
        servers.insert(0, first);
        Ok((servers, primary))
    }

    /// Kills the primary under load, and checks what the stream delivered. Returns a connection to
    /// the new primary.
    fn fail_over(&self, primary: Process, all: &str, stream: &mut Stream) -> Outcome<Connection> {
        say(
            "\nWriting as fast as one client can, and killing the primary with SIGKILL meanwhile.",
        )?;
        let any_primary = ConnInfo::parse(&format!("{all} target_session_attrs=primary"))?;
        let load = Load::start(any_primary.clone());
        let mut streamed = Vec::new();
        self.collect(stream, &mut streamed, |ids| ids.len() >= COMMITS_EACH_SIDE)?;
        drop(primary);

        let killed = Instant::now();
        let mut successor =
            self.launcher.wait_for(&mut stream.process, || Ok(connect(&any_primary).ok()))?;
        let pause = killed.elapsed().as_millis();
        let name = successor.value("SHOW cluster_name")?;
        say(format_args!("After {pause} ms, the other two have elected \"{name}\"."))?;
        let wanted = stored_ids(&mut successor)?.len() + COMMITS_EACH_SIDE;
        self.collect(stream, &mut streamed, |ids| ids.len() >= wanted)?;
        say("The writer and the same consumer have carried on by themselves.")?;

        let acknowledged = load.stop()?;
        let stored = stored_ids(&mut successor)?;
        self.collect(stream, &mut streamed, |ids| ids.last() == stored.last())?;
        say(format_args!("\n{}", load::audit(&acknowledged, &streamed, &stored)?))?;
        say("Nothing was lost or repeated, and the order is that of the commits.")?;
        Ok(successor)
    }

    fn start_server(
        &self,
        name: &str,
        port: u16,
        role_flags: &[&str],
    ) -> Outcome<(Process, Connection)> {
        let setting = format!("cluster_name={name}");
        let flags = [&["-c", setting.as_str()], role_flags].concat();
        let mut server = self.launcher.spawn_server(name, port, &flags)?;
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
