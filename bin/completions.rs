//! `wakeline completions`: prints a completion script for a shell.

use std::io::{self, Write};

use clap::{Args, Command};
use clap_complete::Shell;

use crate::failure::{Failure, Outcome};

#[derive(Args)]
#[command(after_help = "\
Examples:
  source <(wakeline completions bash)
  wakeline completions zsh > ~/.zfunc/_wakeline
  wakeline completions fish > ~/.config/fish/completions/wakeline.fish")]
pub struct Arguments {
    /// The shell to write it for
    shell: Shell,
}

pub fn run(Arguments { shell }: Arguments, mut command: Command) -> Outcome {
    // The script goes through a buffer, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "wakeline", &mut script);
    io::stdout().write_all(&script).map_err(Failure::output)
}
