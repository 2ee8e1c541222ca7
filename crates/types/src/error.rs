//! The one error type, shaped like a PostgreSQL ErrorResponse. Notices use it too.

use std::ops::Deref;
use std::path::Path;
use std::{fmt, io};

use crate::SqlState;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The text of the last error in a library's chain of sources, which is the one that names the cause.
pub fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Notice,
    Warning,
    /// Ends the statement.
    Error,
    /// Ends the connection.
    Fatal,
}

impl Severity {
    pub fn as_str(self) -> &'static str {
        match self {
            Severity::Notice => "NOTICE",
            Severity::Warning => "WARNING",
            Severity::Error => "ERROR",
            Severity::Fatal => "FATAL",
        }
    }
}

/// What an [`Error`] says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub severity: Severity,
    pub code: SqlState,
    /// Short, lower case, and naming the object.
    pub message: String,
    /// Whole sentences, as is the hint.
    pub detail: Option<String>,
    pub hint: Option<String>,
    /// What was being done, such as the line of a `COPY`.
    pub context: Option<String>,
    /// The character of the query text at which the fault lies, counted from 1.
    pub position: Option<u32>,
    /// The schema, table and name of the constraint that was violated.
    pub constraint: Option<[String; 3]>,
    /// The schema, table and name of the column that is at fault.
    pub column: Option<[String; 3]>,
    /// PostgreSQL's name for where the error arose, in the cases that drivers match on.
    pub routine: Option<&'static str>,
}

/// Boxed, so that a `Result` stays small on paths that run once for each row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Report>);

impl Error {
    #[cold]
    pub fn new(code: SqlState, message: impl Into<String>) -> Error {
        Error(Box::new(Report {
            severity: Severity::Error,
            code,
            message: message.into(),
            detail: None,
            hint: None,
            context: None,
            position: None,
            constraint: None,
            column: None,
            routine: None,
        }))
    }

    /// Refuses `feature` by name.
    pub fn unsupported(feature: impl fmt::Display) -> Error {
        Error::new(SqlState::FEATURE_NOT_SUPPORTED, format!("{feature} is not supported"))
    }

    /// Stored or received bytes are not what was written.
    pub fn corrupt(message: impl Into<String>) -> Error {
        Error::new(SqlState::DATA_CORRUPTED, message)
    }

    /// A file operation failed; `action` completes "could not ...".
    pub fn io(action: &str, path: &Path, cause: &io::Error) -> Error {
        use io::ErrorKind::{FileTooLarge, NotFound, PermissionDenied, QuotaExceeded, StorageFull};
        let error =
            |code| Error::new(code, format!("could not {action} \"{}\": {cause}", path.display()));
        match cause.kind() {
            StorageFull | QuotaExceeded => error(SqlState::DISK_FULL).hint("Free some disk space."),
            FileTooLarge => {
                error(SqlState::DISK_FULL).hint("Raise the limit on the size of files.")
            }
            NotFound => error(SqlState::UNDEFINED_FILE),
            PermissionDenied => error(SqlState::INSUFFICIENT_PRIVILEGE),
            _ => error(SqlState::IO_ERROR),
        }
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Error {
        self.0.detail = Some(detail.into());
        self
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Error {
        self.0.hint = Some(hint.into());
        self
    }

    pub fn position(mut self, character: u32) -> Error {
        self.0.position = Some(character);
        self
    }

    pub fn constraint(mut self, schema: &str, table: &str, name: &str) -> Error {
        self.0.constraint = Some([schema, table, name].map(str::to_owned));
        self
    }

    /// For a fault in some other text than the query's.
    pub fn without_position(mut self) -> Error {
        self.0.position = None;
        self
    }

    pub fn without_detail(mut self) -> Error {
        self.0.detail = None;
        self
    }

    pub fn context(mut self, context: impl Into<String>) -> Error {
        self.0.context = Some(context.into());
        self
    }

    pub fn column(mut self, schema: &str, table: &str, name: &str) -> Error {
        self.0.column = Some([schema, table, name].map(str::to_owned));
        self
    }

    pub fn routine(mut self, routine: &'static str) -> Error {
        self.0.routine = Some(routine);
        self
    }

    pub fn severity(mut self, severity: Severity) -> Error {
        self.0.severity = severity;
        self
    }

    pub fn fatal(self) -> Error {
        self.severity(Severity::Fatal)
    }

    pub fn is_fatal(&self) -> bool {
        self.severity == Severity::Fatal
    }
}

impl Deref for Error {
    type Target = Report;

    fn deref(&self) -> &Report {
        &self.0
    }
}

/// One line for a log. Control characters are escaped, so that a user's text cannot forge a line.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_escaped(f, &self.message)?;
        write!(f, " ({})", self.code)?;
        for (label, text) in [(" DETAIL: ", &self.0.detail), (" HINT: ", &self.0.hint)] {
            if let Some(text) = text {
                f.write_str(label)?;
                write_escaped(f, text)?;
            }
        }
        Ok(())
    }
}

fn write_escaped(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    text.chars().try_for_each(|character| match character.is_control() {
        true => write!(f, "{}", character.escape_default()),
        false => write!(f, "{character}"),
    })
}

impl std::error::Error for Error {}

/// Names the file and the action in an I/O error.
pub trait IoContext<T> {
    fn on(self, action: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn on(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(action, path, &cause))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_line_cannot_be_forged() {
        let error = Error::unsupported("a\nERROR b").hint("Try\tthis.");
        assert_eq!(error.to_string(), r"a\nERROR b is not supported (0A000) HINT: Try\tthis.");
    }
}
