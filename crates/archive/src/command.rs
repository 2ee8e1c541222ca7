//! Runs the shell command that a setting holds.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use wakeline_types::{Backend, Error, IoContext, Result, SqlState, WaitEvent};

const SHELL: &str = "/bin/sh";

pub(crate) struct ShellCommand {
    setting: &'static str,
    line: String,
}

impl ShellCommand {
    /// `values` gives the text for each placeholder's letter.
    pub fn new(setting: &'static str, template: &str, values: &[(char, &str)]) -> ShellCommand {
        let mut line = String::new();
        let mut rest = template.chars();
        while let Some(next) = rest.next() {
            let letter = (next == '%').then(|| rest.next()).flatten();
            match values.iter().find(|(known, _)| Some(*known) == letter) {
                Some((_, value)) => line.push_str(value),
                None => line.push(next),
            }
        }
        ShellCommand { setting, line }
    }

    /// Fails only if the shell cannot be started, or `backend` is interrupted.
    pub fn run(
        &self,
        directory: &Path,
        backend: &Backend,
        event: &'static str,
    ) -> Result<ExitStatus> {
        backend.check()?;
        let mut shell = Command::new(SHELL);
        // The shell gets its own process group, so that it can be killed with its children and
        // Ctrl-C reaches only the server.
        shell.args(["-c", &self.line]).current_dir(directory).stdin(Stdio::null()).process_group(0);
        let mut child = shell.spawn().on("run", Path::new(SHELL))?;
        wait(&mut child, backend, WaitEvent::new("IPC", event)).inspect_err(|_| {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            drop(child.wait());
        })
    }

    pub fn succeed(&self, directory: &Path, backend: &Backend, event: &'static str) -> Result<()> {
        let status = self.run(directory, backend, event)?;
        if status.success() { Ok(()) } else { Err(self.failure(status)) }
    }

    pub fn failure(&self, status: ExitStatus) -> Error {
        Error::new(SqlState::IO_ERROR, format!("{} failed with {status}", self.setting))
            .detail(format!("The command was: {}", self.line))
    }
}

fn wait(child: &mut Child, backend: &Backend, event: WaitEvent) -> Result<ExitStatus> {
    let pid = Pid::from_child(child);
    let latch = backend.latch().clone();
    let watch = move || {
        // `NOWAIT` leaves the child unreaped, so its pid cannot be reused while we may still kill
        // it.
        let exited = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let _ = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), exited));
        latch.set();
    };
    std::thread::Builder::new()
        .name("command".into())
        .spawn(watch)
        .on("watch", Path::new(SHELL))?;
    loop {
        if let Some(status) = child.try_wait().on("wait for", Path::new(SHELL))? {
            return Ok(status);
        }
        backend.sleep(event, None)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_replaced_once() {
        let command = ShellCommand::new("c", "%p %%p %%%f é", &[('p', "%f"), ('f', "name")]);
        assert_eq!(command.line, "%f %p %name é");
    }
}
