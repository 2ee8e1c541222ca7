//! `wakeline demo`: a real primary, standby and stream, as child processes of this same program.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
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

use crate::client::Client;
use crate::failure::{Failure, Outcome};
use crate::signals;

const PATIENCE: Duration = Duration::from_secs(60);
/// The children cannot wake us when they are ready, so we look this often.
const GLANCE: Duration = Duration::from_millis(10);

const SCHEMA: &str = "CREATE TABLE orders (id serial PRIMARY KEY, item text, quantity int)";
const FIRST_WRITES: &[&str] = &[
    "INSERT INTO orders (item, quantity) VALUES ('rope', 2), ('lantern', 1)",
    "UPDATE orders SET quantity = 3 WHERE id = 1; DELETE FROM orders WHERE id = 2",
];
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
    /// Returns the primary and the standby, still running.
    fn play(&self) -> Outcome<[Process; 2]> {
        let [primary_port, standby_port] = free_ports()?;
        let upstream = conninfo(primary_port);
        say(format_args!("Starting a primary on port {primary_port}."))?;
        let (primary, mut writer) = self.start_server("primary", primary_port, &[])?;
        writer.query(SCHEMA)?;
        say(format_args!("Starting a standby on port {standby_port}, from a base backup."))?;
        let start_standby = || self.start_server("standby", standby_port, &["--follow", &upstream]);
        let (standby, mut reader) = start_standby()?;

        say("Streaming changes from a slot on the standby.")?;
        let mut stream = self.start_stream(standby_port, &mut reader)?;
        say(format_args!("\nprimary> {SCHEMA}"))?;
        for statement in FIRST_WRITES {
            write(&mut writer, statement)?;
            self.print_transaction(&mut stream)?;
        }

        say("\nKilling the standby with SIGKILL, and writing while it is down.")?;
        drop(standby);
        write(&mut writer, LAST_WRITE)?;
        say("Starting it again. The stream reconnects, and misses nothing.")?;
        let (standby, _) = start_standby()?;
        self.print_transaction(&mut stream)?;

        if self.keep {
            let (program, directory) = (program()?, self.directory.display());
            let (program, pids) = (program.display(), [primary.child.id(), standby.child.id()]);
            say(format_args!(
                "\nBoth servers are still running, with their files and logs in {directory}.\n  \
                 Write:  {program} sql -p {primary_port}\n  \
                 Read:   {program} sql -p {standby_port}\n  \
                 Stream: {program} stream -p {standby_port} --slot demo\n  \
                 Stop:   kill {} {}\n\
                 psql works too: psql '{upstream}'",
                pids[0], pids[1]
            ))?;
        }
        Ok([primary, standby])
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
    fn start_stream(&self, port: u16, standby: &mut Client) -> Outcome<Stream> {
        const SLOT_IS_READY: &str = "SELECT 1 FROM pg_replication_slots \
            WHERE slot_name = 'demo' AND confirmed_flush_lsn IS NOT NULL";
        let mut command = Command::new(program()?);
        command.args(["stream", "-d", &conninfo(port), "--slot", "demo", "--create-slot"]);
        let mut process = self.spawn("stream", command.stdout(Stdio::piped()))?;
        let output = BufReader::new(process.child.stdout.take().expect("it was piped"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|l| sender.send(l))
        });
        self.wait_for(&mut process, || Ok(standby.query(SLOT_IS_READY)?.pop()))?;
        Ok(Stream { process, lines })
    }

    fn print_transaction(&self, stream: &mut Stream) -> Outcome {
        loop {
            let line = self.wait_for(&mut stream.process, || Ok(stream.lines.try_recv().ok()))?;
            say(format_args!("  {line}"))?;
            if line.starts_with(r#"{"op":"commit""#) {
                return Ok(());
            }
        }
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

fn say(line: impl Display) -> Outcome {
    writeln!(io::stdout(), "{line}").map_err(Failure::output)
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
