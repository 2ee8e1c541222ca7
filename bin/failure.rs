//! How a command fails: what it prints, and its exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use wakeline_types::{Error, SqlState};

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Error(Error),
    /// The server answered with this error. The status is 1 even for a connection error, because
    /// that was a connection of the server's and not ours.
    Refused(Error),
    /// The arguments parsed, but make no sense.
    Usage(Error),
    /// An error that has been printed already.
    Reported,
    /// A check has found damage, and has said where.
    Damaged,
    /// The cluster's status has warnings, which have been printed.
    Warned,
    Interrupted,
    /// Whoever read our output has stopped, as `head` does. That needs no message.
    OutputClosed,
}

impl Failure {
    /// The failure of a write to standard output.
    pub fn output(cause: io::Error) -> Failure {
        match cause.kind() {
            io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Failure::OutputClosed,
            _ => Failure::system("write to standard output", cause),
        }
    }

    /// The failure of a system call; `action` completes "could not ...".
    pub fn system(action: &str, cause: impl Display) -> Failure {
        Error::new(SqlState::IO_ERROR, format!("could not {action}: {cause}")).into()
    }

    pub fn status(&self) -> u8 {
        match self {
            Failure::Error(error) if error.code.is_connection_error() => 3,
            Failure::Error(_) | Failure::Refused(_) | Failure::Reported => 1,
            Failure::Usage(_) => 2,
            Failure::Damaged => 4,
            Failure::Warned => 5,
            // What a shell reports for SIGINT and SIGPIPE.
            Failure::Interrupted => 130,
            Failure::OutputClosed => 141,
        }
    }

    pub fn report(self) -> ExitCode {
        if let Failure::Error(error) | Failure::Refused(error) | Failure::Usage(error) = &self {
            note(describe(error, None));
        }
        ExitCode::from(self.status())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Error(error)
    }
}

/// Writes a line to standard output.
pub fn say(line: impl Display) -> Outcome {
    writeln!(io::stdout(), "{line}").map_err(Failure::output)
}

/// Writes a line to standard error. If that fails there is nowhere left to say so.
pub fn note(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// An error or a notice, with `location` (if any) under its first line.
pub fn describe(error: &Error, location: Option<String>) -> String {
    let mut lines =
        vec![format!("{}:  {} ({})", error.severity.as_str(), error.message, error.code)];
    lines.extend(location);
    lines.extend(error.detail.iter().map(|detail| format!("DETAIL:  {detail}")));
    lines.extend(error.hint.iter().map(|hint| format!("HINT:  {hint}")));
    lines.join("\n")
}
