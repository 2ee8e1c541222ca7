//! `wakeline sql` on a terminal, which util-linux's `script` provides; and shell completions.

use std::fs;
use std::io::{PipeWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::*;

const UP: &str = "\x1b[A";
const CTRL_A: &str = "\x01";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
/// The editor turns bracketed paste on as it begins to read a line.
const READING: &str = "\x1b[?2004h";

struct Terminal {
    process: Process,
    keyboard: PipeWriter,
    lines: usize,
}

impl Terminal {
    fn open(node: &Node) -> Terminal {
        let (input, keyboard) = std::io::pipe().unwrap();
        let mut script = isolated("script");
        script.args(["-qec", r#"exec "$PROGRAM" sql"#, "/dev/null"]).stdin(input);
        script.envs([("PROGRAM", env!("CARGO_BIN_EXE_wakeline")), ("TERM", "xterm")]);
        script.env("SHELL", "/bin/sh").env("PGPORT", node.port.to_string());
        script.env("HOME", node.scratch.path()).env_remove("WAKELINE_HISTORY");
        Terminal { process: Process::spawn(&mut script), keyboard, lines: 0 }
    }

    /// Waits for the next prompt, which must be this one, and types there.
    #[track_caller]
    fn answer(&mut self, prompt: &str, keys: &str) {
        self.lines += 1;
        eventually(prompt, || {
            let screen = self.process.stdout();
            let is_asked =
                screen.split(READING).nth(self.lines).is_some_and(|it| it.contains(prompt));
            if is_asked { Ok(()) } else { Err(screen) }
        });
        self.press(keys);
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }
}

#[test]
fn lines_are_edited_and_statements_are_remembered_whole_but_for_passwords() {
    let primary = Node::primary();
    let mut terminal = Terminal::open(&primary);
    terminal.answer("postgres=> ", "CREATE ROLE r PASSWORD 'secret';\r");
    terminal.answer("postgres=> ", &format!("INTO notes{CTRL_A}INSERT \r"));
    terminal.answer("postgres-> ", "SELECT count(*), 'a;' FROM notes;\r");
    terminal.answer("postgres=> ", CTRL_D);
    terminal.process.succeeds();
    let history = primary.scratch.path().join(".wakeline_history");
    assert!(!fs::read_to_string(&history).unwrap().contains("secret"));
    assert_eq!(history.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let mut terminal = Terminal::open(&primary);
    terminal.answer("postgres=> ", &format!("{UP}\r"));
    terminal.answer("postgres=> ", "\\q\r");
    terminal.process.succeeds();
    assert_eq!(primary.ids(), "0 1");
}

#[test]
fn ctrl_c_discards_what_is_typed_or_cancels_what_runs_and_the_session_goes_on() {
    let primary = Node::primary();
    let mut terminal = Terminal::open(&primary);
    terminal.answer("postgres=> ", "INSERT INTO notes VALUES (1, 'never')\r");
    terminal.answer("postgres-> ", CTRL_C);
    terminal.answer("postgres=> ", "BEGIN;\r");
    terminal.answer("postgres=*> ", "SELECT pg_sleep(600); ROLLBACK;\r");
    primary.wait_for_waiters("PgSleep", 1);
    terminal.press(CTRL_C);
    terminal.answer("postgres=!> ", "ROLLBACK; INSERT INTO notes VALUES (2, 'after');\r");
    terminal.answer("postgres=> ", "quit\r");
    assert_contains(&terminal.process.succeeds(), "57014");
    assert_eq!(primary.ids(), "2");
}

#[test]
fn a_copy_is_refused_and_the_session_goes_on() {
    let primary = Node::primary();
    primary.insert(1, "x");
    let mut terminal = Terminal::open(&primary);
    terminal.answer("postgres=> ", "COPY notes FROM STDIN;\r");
    terminal.answer("postgres=> ", "COPY notes TO STDOUT;\r");
    terminal.answer("postgres=> ", "INSERT INTO notes VALUES (2, 'y');\r");
    primary.wait_for("SELECT count(*) FROM notes", "2");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = Process::spawn(&mut wakeline(&["completions", "bash"])).succeeds();
    let complete = |words: &str| {
        let ask = format!(
            "{script}\nCOMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))\n\
             _wakeline wakeline \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[@]}}\""
        );
        Process::spawn_with_input(&mut Command::new("bash"), ask.as_bytes()).succeeds()
    };
    assert_eq!(complete("wakeline wal"), "waldump\n");
    assert_eq!(complete("wakeline cluster up --sy"), "--sync\n");
    for shell in ["zsh", "fish"] {
        assert_contains(
            &Process::spawn(&mut wakeline(&["completions", shell])).succeeds(),
            "waldump",
        );
    }
}
