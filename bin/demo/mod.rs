//! `wakeline demo`: a failover under a real stream, with child processes of this same program.

mod load;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use tokio::signal::unix::SignalKind;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, IoContext, SqlState};

use self::load::Load;
use crate::client::Client;
use crate::failure::{Failure, Outcome, say};
use crate::signals;

const PATIENCE: Duration = Duration::from_secs(60);
/// The children cannot wake us when they are ready, so we look this often.
const GLANCE: Duration = Duration::from_millis(10);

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
    let interrupted = Arc::new(AtomicBool::new(false));
    let flag = interrupted.clone();
    signals::on_stop(&[SignalKind::hangup()], move || flag.store(true, Ordering::SeqCst))?;
    // Declared first, so that it is removed after the children that use it have been ended.
    let directory = tempfile::Builder::new().prefix("wakeline-demo-").tempdir();
    let mut directory = directory.on("create a directory in", &std::env::temp_dir())?;
    let demo = Demo { directory: directory.path(), keep: arguments.keep, interrupted };
    let servers = match demo.play() {
        // Ctrl-C reaches the children too, and what then fails is no news.
        Err(_) if demo.is_interrupted() => return Err(Failure::Interrupted),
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
    interrupted: Arc<AtomicBool>,
}

impl Demo<'_> {
    /// Returns the two servers, still running.
    fn play(&self) -> Outcome<[Process; 2]> {
        let [first_port, second_port] = free_ports()?;
        let both =
            format!("host=localhost,localhost port={first_port},{second_port} user=postgres");
        say(format_args!("Starting a primary on port {first_port}."))?;
        // As a flag it stays out of the backup, so the standby waits for nobody once promoted.
        let synchronous = ["-c", "synchronous_standby_names=second"];
        let (first, mut writer) = self.start_server("first", first_port, &synchronous)?;
        say(format_args!("Starting a standby on port {second_port}. Commits will wait for it."))?;
        let follow = ["--follow", &conninfo(first_port), "-c", "cluster_name=second"];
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
        let follow = ["--follow", &conninfo(second_port)];
        let (mut first, mut reader) = self.start_server("first", first_port, &follow)?;
        let last_row = "SELECT 1 FROM orders WHERE item = 'compass'";
        self.wait_for(&mut first, || Ok(reader.query(last_row)?.pop()))?;

        if self.keep {
            let (program, directory) = (program()?, self.directory.display());
            let (program, pids) = (program.display(), [first.child.id(), second.child.id()]);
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
        standby: &mut Client,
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
        command.args(["promote", "-d", &conninfo(standby_port)]);
        let mut promotion = self.spawn("promotion", &mut command)?;
        if !promotion.child.wait().is_ok_and(|status| status.success()) {
            return Err(promotion.failure("failed"));
        }
        let wanted = stored_ids(standby)?.len() + COMMITS_EACH_SIDE;
        self.collect(stream, &mut streamed, |ids| ids.len() >= wanted)?;
        say("The writer and the same consumer have carried on by themselves.")?;

        let (acknowledged, stored) = (load.stop()?, stored_ids(standby)?);
        self.collect(stream, &mut streamed, |ids| ids.last() == stored.last())?;
        say(format_args!("\n{}", load::audit(&acknowledged, &streamed, &stored)?))?;
        say("Nothing was lost or repeated, and the order is that of the commits.")
    }

    fn start_server(&self, name: &str, port: u16, flags: &[&str]) -> Outcome<(Process, Client)> {
        let mut command = Command::new(program()?);
        command.args(["start", "-p", &port.to_string(), "-D"]).arg(self.directory.join(name));
        command.args(flags).stdout(Stdio::null());
        if self.keep {
            // Out of reach of the Ctrl-C that ends the next command in this terminal.
            command.process_group(0);
        }
        let mut server = self.spawn(name, &mut command)?;
        let info = ConnInfo::parse(&conninfo(port))?;
        let client = self.wait_for(&mut server, || Ok(Client::connect(&info).ok()))?;
        Ok((server, client))
    }

    /// Returns once the slot exists, since changes made before that are not streamed.
    fn start_stream(&self, hosts: &str, primary: &mut Client) -> Outcome<Stream> {
        const SLOT_IS_READY: &str = "SELECT 1 FROM pg_replication_slots \
            WHERE slot_name = 'demo' AND confirmed_flush_lsn IS NOT NULL";
        let mut command = Command::new(program()?);
        command.args(["stream", "-d", hosts, "--slot", "demo", "--create-slot"]);
        let mut process = self.spawn("stream", command.stdout(Stdio::piped()))?;
        let output = BufReader::new(process.child.stdout.take().expect("it was piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        self.wait_for(&mut process, || Ok(primary.query(SLOT_IS_READY)?.pop()))?;
        Ok(Stream { process, lines })
    }

    /// The lines up to the next commit.
    fn next_transaction(&self, stream: &mut Stream) -> Outcome<Vec<String>> {
        let mut lines: Vec<String> = Vec::new();
        while !lines.last().is_some_and(|line| line.starts_with(r#"{"op":"commit""#)) {
            lines.push(self.wait_for(&mut stream.process, || Ok(stream.lines.try_recv().ok()))?);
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

    fn spawn(&self, name: &str, command: &mut Command) -> Outcome<Process> {
        let log_path = self.directory.join(format!("{name}.log"));
        let log = File::options().create(true).append(true).open(&log_path);
        command.stdin(Stdio::null()).stderr(log.on("create file", &log_path)?);
        // The user's own connection defaults must not redirect the demo to another server.
        for (variable, _) in std::env::vars_os() {
            if variable.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(variable);
            }
        }
        let child = command.spawn().map_err(|cause| Failure::system("start a process", cause))?;
        Ok(Process { name: name.to_owned(), child, log_path, kill_on_drop: true })
    }

    /// Waits for `attempt` to give something, for as long as `process` lives.
    fn wait_for<T>(
        &self,
        process: &mut Process,
        mut attempt: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<T> {
        let deadline = Instant::now() + PATIENCE;
        while !self.is_interrupted() {
            if let Some(result) = attempt()? {
                return Ok(result);
            } else if let Ok(Some(status)) = process.child.try_wait() {
                return Err(process.failure(&format!("ended unexpectedly ({status})")));
            } else if Instant::now() > deadline {
                return Err(process.failure(&format!("did not answer in {PATIENCE:?}")));
            }
            thread::sleep(GLANCE);
        }
        Err(Failure::Interrupted)
    }

    fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::SeqCst)
    }
}

struct Stream {
    process: Process,
    lines: Receiver<String>,
}

/// A child that is killed when dropped, on whatever path the demo ends.
struct Process {
    name: String,
    child: Child,
    log_path: PathBuf,
    kill_on_drop: bool,
}

impl Process {
    fn leave_running(mut self) {
        self.kill_on_drop = false;
    }

    /// Quotes the log, which is about to be removed.
    fn failure(&self, what: &str) -> Failure {
        let log = fs::read_to_string(&self.log_path).unwrap_or_default();
        let error = Error::new(SqlState::INTERNAL_ERROR, format!("the {} {what}", self.name));
        error.detail(format!("Its log:\n{}", log.trim_end())).into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.kill_on_drop {
            // These fail only if it has gone already.
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
    }
}

fn write(primary: &mut Client, statement: &str) -> Outcome {
    say(format_args!("\nprimary> {statement}"))?;
    Ok(primary.query(statement).map(drop)?)
}

fn stored_ids(server: &mut Client) -> Outcome<Vec<u64>> {
    let rows = server.query("SELECT id FROM ticks ORDER BY id")?;
    Ok(rows.into_iter().flatten().filter_map(|id| id?.parse().ok()).collect())
}

fn conninfo(port: u16) -> String {
    format!("host=localhost port={port} user=postgres")
}

fn program() -> Outcome<PathBuf> {
    std::env::current_exe().map_err(|cause| Failure::system("find this program's file", cause))
}

/// Both are held until both are chosen, so that they differ.
fn free_ports() -> Outcome<[u16; 2]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let choose = || {
        let (first, second) = (bind()?, bind()?);
        Ok([first.local_addr()?.port(), second.local_addr()?.port()])
    };
    choose().map_err(|cause: io::Error| Failure::system("find a free port", cause))
}
