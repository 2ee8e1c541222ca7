//! History, and the archive of `archive_url`.

use std::process::Command;

use super::{MB, Node, wakeline};

impl Node {
    /// A time after every commit so far, and before every later one.
    pub fn moment(&self) -> String {
        self.sql("SELECT clock_timestamp()")
    }

    /// Moves the log on by `segments`, and frees all that can be freed.
    pub fn churn(&self, segments: u64) {
        self.write_log(segments * MB);
        self.sql("TRUNCATE ballast");
        self.sql("VACUUM");
        self.sql("CHECKPOINT");
    }

    pub fn rewind_to(&self, slot: &str, time: &str) {
        self.sql(&format!("SELECT wakeline_rewind_slot('{slot}', wakeline_lsn_at('{time}'))"));
    }

    /// The changes to `notes` that a slot has yet to deliver.
    #[track_caller]
    pub fn pending_notes(&self, slot: &str) -> Vec<String> {
        let mut changes = self.pending_changes(slot);
        changes.retain(|line| line.starts_with("table public.notes"));
        changes
    }

    /// Waits until the archive has a backup, and all that this primary has written.
    #[track_caller]
    pub fn wait_for_archive(&self) {
        let end = self.end_of_log();
        self.sql("SELECT pg_switch_wal()");
        let is_archived = format!("archived_lsn >= '{end}' AND newest_backup_time IS NOT NULL");
        self.wait_for(&format!("SELECT {is_archived} FROM wakeline_history"), "t");
    }

    /// How many segments it has on disk, up to the end of its log.
    pub fn segments_kept(&self) -> u64 {
        self.metric("wakeline_log_kept_bytes") as u64 / MB
    }

    pub fn restore_command(&self, url: &str, flags: &[&str]) -> Command {
        let mut command = wakeline(&["restore", "--from", url, "-D"]);
        command.arg(&self.directory).args(flags);
        command
    }
}
