//! The node-wide values: read from the files at start, read again on reload, edited by
//! `ALTER SYSTEM`.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use wakeline_types::disk::{Disk, OsDisk};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Notifier, Result, SqlState};

use crate::definition::Parameter;
use crate::file::{self, Assignment, Reader, assignment_line};
use crate::foreign::{has_no_effect, is_skipped};
use crate::{Context, Settings, definitions};

/// The file that people edit.
pub const CONFIG_FILE: &str = "postgresql.conf";
/// The file that `ALTER SYSTEM` and `pg_basebackup -R` edit. It is read after [`CONFIG_FILE`], so
/// its values take precedence.
pub const AUTO_CONFIG_FILE: &str = "postgresql.auto.conf";

pub struct Config {
    /// `None` if the values did not come from files.
    sources: Option<Sources>,
    /// Held across a change to the values or the files, so that no change is lost. Readers never
    /// take it, so they never wait for the disk.
    writer: Mutex<Option<PinnedUpstream>>,
    current: RwLock<Arc<Settings>>,
    changed: Notifier,
}

/// The upstream that an election has chosen for a member, which outranks the files.
#[derive(Clone, Debug, Default)]
pub struct PinnedUpstream {
    pub conninfo: String,
    pub slot: String,
}

struct Sources {
    directory: PathBuf,
    overrides: Vec<Assignment>,
}

impl Sources {
    fn lines(&self) -> Result<impl DoubleEndedIterator<Item = Assignment>> {
        let mut reader = Reader::default();
        reader.read(&self.directory.join(CONFIG_FILE))?;
        reader.read(&self.directory.join(AUTO_CONFIG_FILE))?;
        Ok(reader.assignments.into_iter().chain(self.overrides.iter().cloned()))
    }

    /// The last assignment to each name, in the order in which those assignments were written.
    fn read(&self) -> Result<Vec<(Parameter, Assignment)>> {
        let mut seen = HashSet::new();
        let mut winners = Vec::new();
        for line in self.lines()?.rev().filter(|line| !is_skipped(&line.name, &line.value)) {
            let parameter = Parameter::find(&line.name).map_err(|error| line.blame(error))?;
            parameter.check_changeable(Context::Start).map_err(|error| line.blame(error))?;
            if seen.insert(parameter.name().to_owned()) {
                winners.push((parameter, line));
            }
        }
        winners.reverse();
        Ok(winners)
    }
}

impl Config {
    /// Reads the files in `directory`, either of which may be absent, and then `overrides`.
    pub fn load(directory: &Path, overrides: &[(String, String)]) -> Result<Config> {
        let overrides = overrides.iter().map(|(name, value)| Assignment {
            name: name.replace('-', "_"),
            value: value.clone(),
            origin: "the command line".to_owned(),
        });
        let sources = Sources { directory: directory.to_owned(), overrides: overrides.collect() };
        let mut settings = Settings::default();
        for (parameter, line) in sources.read()? {
            parameter.assign(&mut settings, &line.value).map_err(|error| line.blame(error))?;
        }
        Ok(Config { sources: Some(sources), ..Config::fixed(settings) })
    }

    /// The sorted names of the settings in the files that have an effect only in PostgreSQL.
    pub fn passed_over(&self) -> BTreeSet<String> {
        let lines = self.sources.iter().filter_map(|sources| sources.lines().ok()).flatten();
        let idle = lines.filter(|line| has_no_effect(&line.name, &line.value));
        idle.map(|line| line.name.to_ascii_lowercase()).collect()
    }

    /// Creates a configuration from given values, with no files.
    pub fn fixed(settings: Settings) -> Config {
        Config {
            sources: None,
            writer: Mutex::new(None),
            current: RwLock::new(Arc::new(settings)),
            changed: Notifier::default(),
        }
    }

    pub fn current(&self) -> Arc<Settings> {
        self.current.read().clone()
    }

    /// Notified after each change has been published.
    pub fn changed(&self) -> &Notifier {
        &self.changed
    }

    /// Changes the values directly, without validating them. A reload undoes the change, except in
    /// settings that a reload cannot change.
    pub fn update(&self, change: impl FnOnce(&mut Settings)) {
        let writer = self.writer.lock();
        let mut settings = Settings::clone(&self.current());
        change(&mut settings);
        if let Some(pinned) = &*writer {
            settings.primary_conninfo.clone_from(&pinned.conninfo);
            settings.primary_slot_name.clone_from(&pinned.slot);
        }
        *self.current.write() = Arc::new(settings);
        drop(writer);
        self.changed.notify();
    }

    /// Fixes `primary_conninfo` and `primary_slot_name`, whatever a reload finds. With `None`, the
    /// files decide again from the next reload on.
    pub fn pin_upstream(&self, upstream: Option<PinnedUpstream>) {
        *self.writer.lock() = upstream;
        self.update(|_| {});
    }

    /// Sets a read-only setting that reports a fact about the node, such as `in_hot_standby`.
    /// Panics if `name` or `value` is invalid.
    pub fn set_internal(&self, name: &str, value: &str) {
        self.update(|settings| {
            let outcome = Parameter::find(name).and_then(|fact| fact.assign(settings, value));
            outcome.expect("the node reports valid facts");
        });
    }

    /// Reads the files again, and returns the problems to log. A setting with an invalid value
    /// keeps its old value. After a syntax error or an unknown name nothing changes, because the
    /// line might have been meant for any setting.
    pub fn reload(&self) -> Vec<Error> {
        let Some(sources) = &self.sources else { return Vec::new() };
        let mut problems = Vec::new();
        self.update(|settings| match sources.read() {
            Ok(assignments) => *settings = reloaded(settings, &assignments, &mut problems),
            Err(error) => problems.push(error.detail("No setting was changed.")),
        });
        problems
    }

    /// Sets a value in [`AUTO_CONFIG_FILE`], or removes it if `value` is `None`. The change applies
    /// at the next reload.
    pub fn alter_system(&self, name: &str, value: Option<&str>) -> Result<()> {
        let parameter = Parameter::find(name);
        if let Some(value) = value {
            let parameter = parameter.as_ref().map_err(Error::clone)?;
            parameter.check_changeable(Context::Start)?;
            parameter.assign(&mut Settings::default(), value)?;
        }
        let path = self.automatic_file()?;
        let _writer = self.writer.lock();
        let (replaced, kept): (Vec<_>, Vec<_>) = file::read_if_present(&path)?
            .into_iter()
            .partition(|line| line.name.eq_ignore_ascii_case(name));
        let mut lines: String =
            kept.iter().map(|line| assignment_line(&line.name, &line.value)).collect();
        match value {
            Some(value) => lines.push_str(&assignment_line(parameter?.name(), value)),
            // An existing line can be removed even if its name is invalid, so that users can repair
            // the file.
            None if replaced.is_empty() => parameter?.check_changeable(Context::Start)?,
            None => {}
        }
        write_automatic_file(&path, &lines)
    }

    pub fn alter_system_reset_all(&self) -> Result<()> {
        let path = self.automatic_file()?;
        let _writer = self.writer.lock();
        write_automatic_file(&path, "")
    }

    fn automatic_file(&self) -> Result<PathBuf> {
        let sources = self.sources.as_ref().ok_or_else(|| {
            let message = "this node has no configuration files";
            Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        })?;
        Ok(sources.directory.join(AUTO_CONFIG_FILE))
    }
}

fn write_automatic_file(path: &Path, lines: &str) -> Result<()> {
    let content = format!("# ALTER SYSTEM rewrites this file, and drops its comments.\n{lines}");
    OsDisk.replace(path, content.as_bytes())
}

fn reloaded(
    old: &Settings,
    assignments: &[(Parameter, Assignment)],
    problems: &mut Vec<Error>,
) -> Settings {
    let mut new = Settings::default();
    for (parameter, line) in assignments {
        if let Err(error) = parameter.assign(&mut new, &line.value) {
            problems.push(line.blame(error));
            if let Parameter::Known(definition) = parameter {
                (definition.copy)(old, &mut new);
            }
        }
    }
    for definition in definitions() {
        let allowed = definition.context.check_changeable(definition.name, Context::Reload);
        let Err(refusal) = allowed else { continue };
        if definition.context == Context::Start && (definition.show)(old) != (definition.show)(&new)
        {
            problems.push(refusal);
        }
        (definition.copy)(old, &mut new);
    }
    new
}

/// The `postgresql.conf` of a new cluster: every setting, explained and commented out.
pub fn sample_configuration() -> String {
    let mut text = "\
# Wakeline's settings. Each is shown with its default; remove the # to change it.
# SELECT pg_reload_conf() or SIGHUP applies a change, unless it is marked as needing a restart.
# Sizes take B, kB, MB, GB or TB. Times take us, ms, s, min, h or d.
"
    .to_owned();
    for definition in definitions().iter().filter(|known| known.context != Context::Internal) {
        text.push('\n');
        text.extend(definition.documentation.iter().map(|line| format!("#{line}\n")));
        if definition.context == Context::Start {
            text.push_str("# A change needs a restart.\n");
        }
        text.push('#');
        text.push_str(&assignment_line(definition.name, definition.default));
    }
    text
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Duration;

    use tempfile::TempDir;

    use super::*;

    fn directory_with(text: &str) -> TempDir {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(CONFIG_FILE), text).unwrap();
        directory
    }

    #[test]
    fn later_sources_win() {
        let directory = directory_with("port = 1\nwork_mem = nonsense\nwal_keep_size = 1");
        fs::write(directory.path().join(AUTO_CONFIG_FILE), "port = 2\nWork_Mem = 1MB").unwrap();
        let config = Config::load(directory.path(), &[("port".into(), "3".into())]).unwrap();
        let settings = config.current();
        assert_eq!(
            (settings.port, settings.work_mem, settings.wal_keep_size),
            (3, 1 << 20, 1 << 20)
        );
    }

    #[test]
    fn a_bad_line_is_fatal_at_start_and_names_its_place() {
        for line in ["wal_level = minimal", "prot = 1", "port = 0", "server_version = 1"] {
            let directory = directory_with(&format!("\n{line}"));
            let error = Config::load(directory.path(), &[]).err().unwrap();
            assert!(error.message.contains(line.split(' ').next().unwrap()), "{error}");
            assert!(error.message.ends_with("postgresql.conf\" line 2"), "{error}");
        }
    }

    #[test]
    fn a_file_may_hold_the_tuning_of_any_release_but_none_that_changes_results() {
        let tuning = "shared_buffers = 1GB\nlc_time = 'de_DE.UTF-8'\nvacuum_defer_cleanup_age = 0";
        let directory = directory_with(tuning);
        let config = Config::load(directory.path(), &[]).unwrap();
        assert_eq!(config.passed_over().len(), 3);
        assert_eq!(Vec::from_iter(config.current().tuning.values()), ["1GB"]);
        for line in ["array_nulls = off", "timezone_abbreviations = India"] {
            let error = Config::load(directory_with(line).path(), &[]).err().unwrap();
            assert_eq!(error.code, SqlState::FEATURE_NOT_SUPPORTED);
        }
    }

    #[test]
    fn a_reload_applies_what_it_can_and_reports_the_rest() {
        let directory = directory_with("lock_timeout = 1s\nwal_keep_size = 1\nautovacuum = off");
        let config = Config::load(directory.path(), &[]).unwrap();
        config.set_internal("in_hot_standby", "on");
        let reload = |text| {
            fs::write(directory.path().join(CONFIG_FILE), text).unwrap();
            config.reload().iter().map(|problem| problem.code).collect::<Vec<_>>()
        };
        let problems = reload("lock_timeout = soon\nwal_keep_size = 2\nport = 1");
        assert_eq!(
            problems,
            [SqlState::INVALID_PARAMETER_VALUE, SqlState::CANT_CHANGE_RUNTIME_PARAM]
        );
        let expected = Settings {
            lock_timeout: Some(Duration::from_secs(1)),
            wal_keep_size: 2 << 20,
            in_hot_standby: true,
            ..Settings::default()
        };
        assert_eq!(*config.current(), expected);
        assert_eq!(reload("wal_keep_sise = 3"), [SqlState::UNDEFINED_OBJECT]);
        assert_eq!(*config.current(), expected);
    }

    #[test]
    fn alter_system_checks_first_and_applies_at_the_next_reload() {
        let directory = directory_with("");
        let config = Config::load(directory.path(), &[]).unwrap();
        fs::write(directory.path().join(AUTO_CONFIG_FILE), "typo = 1\nautovacuum = off").unwrap();
        config.alter_system("typo", None).unwrap();
        config.alter_system("primary_conninfo", Some("user='a b'")).unwrap();
        for (name, value) in [("port", "x"), ("typo", "1"), ("data_directory", "/")] {
            assert!(config.alter_system(name, Some(value)).is_err());
        }
        assert_eq!(config.current().primary_conninfo, "");
        assert_eq!(config.reload(), []);
        assert_eq!(config.current().primary_conninfo, "user='a b'");
        assert!(!config.current().autovacuum);
        config.alter_system_reset_all().unwrap();
        assert_eq!(config.reload(), []);
        assert_eq!(*config.current(), Settings::default());
    }

    #[test]
    fn the_sample_gives_the_defaults_with_or_without_its_comment_signs() {
        let sample = sample_configuration();
        for text in [sample.replace("\n# ", "\n## ").replace("\n#", "\n"), sample] {
            let config = Config::load(directory_with(&text).path(), &[]).unwrap();
            assert_eq!(*config.current(), Settings::default());
        }
    }
}
