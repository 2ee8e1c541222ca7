//! The conversation on a terminal: line editing, history, and a prompt that shows the state.

use std::path::{Path, PathBuf};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use wakeline_pgclient::TransactionStatus;

use super::Session;
use super::script::Script;
use crate::failure::{Failure, Outcome, describe, note};
use crate::text::printable;

const HISTORY_ENTRIES: usize = 1000;
const HELP: &str = "End each statement with a semicolon. Ctrl-C cancels, Ctrl-R searches the \
    history, and Ctrl-D or \\q quits.";

pub fn converse(session: &mut Session, database: &str) -> Outcome {
    let mut terminal = Terminal::open().map_err(unusable)?;
    note(HELP);
    let new_script = || Script::new(Path::new("standard input"));
    let mut script = new_script();
    // This holds what has been typed since the last whole statement, and becomes a history entry.
    let mut entry = String::new();
    while !script.has_ended() {
        let prompt =
            prompt(database, script.is_within_statement(), session.client.transaction_status());
        match terminal.editor.readline(&prompt) {
            Ok(typed) if entry.is_empty() && ["quit", "exit"].contains(&typed.trim()) => break,
            Ok(typed) if entry.is_empty() && ["help", "\\?"].contains(&typed.trim()) => note(HELP),
            // A paste, or an entry of the history, can be several lines.
            Ok(typed) => {
                for line in typed.split('\n').map(|line| format!("{line}\n")) {
                    if let Err(error) = script.add_line(line.as_bytes()) {
                        note(describe(&error, None));
                    }
                    entry += &line;
                }
            }
            Err(ReadlineError::Interrupted) => {
                script = new_script();
                entry.clear();
            }
            Err(ReadlineError::Eof) => script.end(),
            Err(ReadlineError::Io(cause)) if cause.kind() == std::io::ErrorKind::InvalidData => {
                note("That line is not UTF-8, and was left out.");
            }
            Err(cause) => return Err(unusable(cause)),
        }
        if !script.is_within_statement() {
            terminal.remember(std::mem::take(&mut entry).trim_end());
        }
        while let Some(statement) = script.take_statement() {
            match session.run(&statement.text, None) {
                Ok(()) | Err(Failure::Reported) => {}
                Err(Failure::Interrupted) => {
                    script = new_script();
                    entry.clear();
                }
                Err(failure) => return Err(failure),
            }
        }
    }
    Ok(())
}

/// The prompt has the marks of psql. `-` means within a statement, `*` means in a transaction, and
/// `!` means in a transaction that has failed.
fn prompt(database: &str, within_statement: bool, status: TransactionStatus) -> String {
    let block = match status {
        TransactionStatus::Idle => "",
        TransactionStatus::Open => "*",
        TransactionStatus::Failed => "!",
    };
    format!("{}{}{block}> ", printable(database), if within_statement { '-' } else { '=' })
}

fn unusable(cause: ReadlineError) -> Failure {
    Failure::system("read from the terminal", cause)
}

struct Terminal {
    editor: DefaultEditor,
    history_file: Option<PathBuf>,
}

impl Terminal {
    fn open() -> rustyline::Result<Terminal> {
        // The prompt goes to the terminal even when the results go to a file.
        let config = Config::builder().behavior(Behavior::PreferTerm);
        let mut editor =
            DefaultEditor::with_config(config.max_history_size(HISTORY_ENTRIES)?.build())?;
        let history_file = match std::env::var_os("WAKELINE_HISTORY") {
            Some(path) => Some(PathBuf::from(path)).filter(|path| !path.as_os_str().is_empty()),
            None => std::env::home_dir().map(|home| home.join(".wakeline_history")),
        };
        // Saving sets the file's mode, which must not be done to /dev/null.
        let history_file = history_file.filter(|path| path.is_file() || !path.exists());
        if let Some(path) = history_file.as_ref().filter(|path| path.exists())
            && let Err(cause) = editor.load_history(path)
        {
            note(format_args!(
                "The history in {path:?} cannot be read, and is left alone: {cause}"
            ));
            return Ok(Terminal { editor, history_file: None });
        }
        Ok(Terminal { editor, history_file })
    }

    /// Adds a history entry and saves it at once, so that it is kept however the session ends.
    fn remember(&mut self, entry: &str) {
        if may_hold_password(entry) || !self.editor.add_history_entry(entry).unwrap_or(false) {
            return;
        }
        if let Some(path) = &self.history_file
            && let Err(cause) = self.editor.append_history(path)
        {
            note(format_args!("The history cannot be saved in {path:?}: {cause}"));
            self.history_file = None;
        }
    }
}

/// Whether the entry may have a role's password, or one in a connection string or a URL.
fn may_hold_password(entry: &str) -> bool {
    entry.to_lowercase().contains("password") || (entry.contains("://") && entry.contains('@'))
}
