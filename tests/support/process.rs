//! Child processes that never outlive their test.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::eventually;

pub fn wakeline(arguments: &[&str]) -> Command {
    let mut command = isolated(env!("CARGO_BIN_EXE_wakeline"));
    command.args(arguments);
    command
}

/// A command that the developer's own `PG*` variables cannot point at another server.
pub fn isolated(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    for (variable, _) in std::env::vars_os() {
        if variable.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(variable);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// A child whose two outputs go to files. It is killed when dropped.
pub struct Process {
    description: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        let stdout = NamedTempFile::new().unwrap();
        Process::with_stdout(command.stdout(stdout.reopen().unwrap()), stdout)
    }

    /// For tests that decide when standard output is read.
    pub fn spawn_piped(command: &mut Command) -> (Process, ChildStdout) {
        let unused = NamedTempFile::new().unwrap();
        let mut process = Process::with_stdout(command.stdout(Stdio::piped()), unused);
        let pipe = process.child.stdout.take().unwrap();
        (process, pipe)
    }

    pub fn spawn_with_input(command: &mut Command, input: &[u8]) -> Process {
        let mut file: File = tempfile::tempfile().unwrap();
        file.write_all(input).unwrap();
        file.rewind().unwrap();
        Process::spawn(command.stdin(file))
    }

    fn with_stdout(command: &mut Command, stdout: NamedTempFile) -> Process {
        let stderr = NamedTempFile::new().unwrap();
        let description = format!("{command:?}");
        let child = command.stderr(stderr.reopen().unwrap()).spawn().expect(&description);
        Process { description, child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the exit status, which is `None` if a signal ended the process.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        let what = format!("{} to end", self.description);
        eventually(&what, || self.child.try_wait().unwrap().ok_or("it running")).code()
    }

    /// Waits for success, and returns standard output.
    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        assert_eq!(self.wait(), Some(0));
        self.stdout()
    }

    /// Waits for this exit status, and returns standard error.
    #[track_caller]
    pub fn fails_with(&mut self, status: i32) -> String {
        assert_eq!(self.wait(), Some(status));
        assert!(!self.stderr().contains("panicked"));
        self.stderr()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.stdout.path()).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.stderr.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_stdout(&mut self, wanted: &str) {
        self.wait_for(wanted, Process::stdout);
    }

    #[track_caller]
    pub fn wait_for_stderr(&mut self, wanted: &str) {
        self.wait_for(wanted, Process::stderr);
    }

    #[track_caller]
    fn wait_for(&mut self, wanted: &str, output: fn(&Process) -> String) {
        super::wait_until(&format!("{wanted:?} from {}", self.description), || {
            let was_running = self.is_running();
            let found = output(self).contains(wanted);
            assert!(found || was_running, "{} ended without {wanted:?}", self.description);
            found
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        const LINES_SHOWN: usize = 40;
        let _ = self.child.kill().and_then(|()| self.child.wait());
        // The test harness shows this only if the test fails.
        let stderr = self.stderr();
        let lines: Vec<_> = stderr.lines().collect();
        let last = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
        println!("--- {}\n{last}", self.description);
    }
}
