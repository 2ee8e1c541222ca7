//! A working directory for `wakeline cluster`, whose nodes never outlive their test.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::{Process, wakeline};

pub struct Rig(pub TempDir);

impl Rig {
    pub fn vacant() -> Rig {
        Rig(tempfile::tempdir().unwrap())
    }

    pub fn directory(&self) -> PathBuf {
        self.0.path().join("wakeline-cluster")
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = wakeline(&["cluster"]);
        command.args(arguments).current_dir(&self.0).env_remove("WAKELINE_CLUSTER");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Process {
        Process::spawn(&mut self.command(arguments))
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // It fails if the test has taken the cluster down itself.
        let _ = self.command(&["down"]).output();
    }
}
