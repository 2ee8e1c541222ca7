//! One session's settings. They start from the node's values, which are overridden in turn by the
//! role's settings, the client's start-up message and `SET`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wakeline_types::{Error, Result, SqlState};

use crate::definition::{Parameter, for_superusers, unrecognized};
use crate::kind::Dates;
use crate::tuning::Tuning;
use crate::{Config, Context, Definition, Identity, Settings, Shape, definitions};

const CUSTOM_NAMES_MAX: usize = 1000;

pub struct SessionSettings {
    config: Arc<Config>,
    login: Identity,
    /// The node's values that `current` was built from.
    node: Arc<Settings>,
    /// Values that override the node's, and that the client can override in turn. Most come from
    /// `ALTER ROLE ... SET`.
    defaults: BTreeMap<String, String>,
    startup: BTreeMap<String, String>,
    /// The changes made with `SET`. They are shared with each [`SettingsMark`], and copied on
    /// write.
    changes: Arc<Changes>,
    /// The custom settings that the session has mentioned. Each exists for the rest of the session,
    /// with an empty value if it is not set.
    custom_names: BTreeSet<String>,
    current: Settings,
    revision: u64,
    /// The values last reported to the client, and whether any value may have changed since.
    reported: BTreeMap<&'static str, String>,
    reports_are_due: bool,
}

/// The validated values from `SET` and `SET LOCAL`, by canonical name.
#[derive(Clone, Debug, Default)]
struct Changes {
    session: BTreeMap<String, String>,
    /// The values from `SET LOCAL`. `None` resets the setting until the transaction ends.
    local: BTreeMap<String, Option<String>>,
    identity: Option<Identity>,
    local_identity: Option<Identity>,
}

/// What had been set when a transaction or a savepoint began.
#[derive(Clone, Debug)]
pub struct SettingsMark(Arc<Changes>);

/// A row of `SHOW ALL` or `pg_settings`.
#[derive(Clone, Debug)]
pub struct SettingRow {
    pub name: &'static str,
    /// As `SHOW` gives it, such as `1GB`.
    pub value: String,
    /// As `pg_settings` gives it: a bare number of its unit, such as `1024`.
    pub setting: String,
    pub description: String,
    pub context: &'static str,
    pub shape: Shape,
    /// The default, in the form of `setting`.
    pub boot_value: String,
    /// What `RESET` would give, in the form of `setting`.
    pub reset_value: String,
}

impl SessionSettings {
    /// `startup` holds the parameters of the client's start-up message. The parameters that are not
    /// settings (`user`, `database` and `replication`) are ignored.
    pub fn new(config: Arc<Config>, user: &str, startup: &[(String, String)]) -> Result<Self> {
        let node = config.current();
        let mut session = SessionSettings {
            config,
            login: Identity::unverified(user),
            current: Settings::clone(&node),
            revision: 0,
            node,
            defaults: BTreeMap::new(),
            startup: BTreeMap::new(),
            changes: Arc::default(),
            custom_names: BTreeSet::new(),
            reported: BTreeMap::new(),
            reports_are_due: true,
        };
        // Pin the encoding, so that a reload cannot change the meaning of the text that a client is
        // already sending.
        let encoding = session.node.client_encoding.name();
        session.defaults.insert("client_encoding".to_owned(), encoding.to_owned());
        let mut wanted = Vec::new();
        for (_, options) in startup.iter().filter(|(name, _)| name == "options") {
            wanted.extend(parse_options(options)?);
        }
        let is_setting =
            |name: &str| !["user", "database", "replication", "options"].contains(&name);
        wanted.extend(startup.iter().filter(|(name, _)| is_setting(name)).cloned());
        for (name, value) in wanted {
            let name = session.check(&name, Some(&value), Context::Connect)?;
            let value = session.completed(&name, &value)?;
            session.startup.insert(name, value);
        }
        session.rebuild();
        Ok(session)
    }

    /// Fails if the start-up message set a parameter that the user may not set. Call this after the
    /// user has logged in.
    pub fn check_startup_privileges(&self) -> Result<()> {
        for name in self.startup.keys() {
            if !self.login.superuser && Parameter::find(name)?.context() != Context::User {
                return Err(for_superusers(name));
            }
        }
        Ok(())
    }

    /// Checks a value for `ALTER ROLE ... SET`, and returns the setting's canonical name.
    pub fn check_role_setting(name: &str, value: Option<&str>) -> Result<String> {
        let parameter = Parameter::find(name)?;
        parameter.check_changeable(Context::Superuser)?;
        if let Some(value) = value {
            parameter.assign(&mut Settings::default(), value)?;
        }
        Ok(parameter.name().to_owned())
    }

    /// Applies the settings of the user's role. The start-up message takes precedence over them.
    pub fn adopt_role_settings(&mut self, settings: &[(String, String)]) {
        if !settings.is_empty() {
            self.defaults.extend(settings.iter().cloned());
            self.rebuild();
        }
    }

    /// Picks up the node's values after a reload. Call this between statements, so that each
    /// statement sees one set of values.
    pub fn refresh(&mut self) {
        let node = self.config.current();
        if !Arc::ptr_eq(&node, &self.node) {
            self.node = node;
            self.rebuild();
        }
    }

    pub fn current(&self) -> &Settings {
        &self.current
    }

    /// A counter that increases whenever a value or the identity may have changed.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Whether the client or its role chose the value of this setting, so that no reload can change it.
    pub fn overrides(&self, name: &str) -> bool {
        let Changes { session, local, .. } = &*self.changes;
        self.defaults.contains_key(name)
            || self.startup.contains_key(name)
            || local.get(name).map_or(session.contains_key(name), Option::is_some)
    }

    /// The setting's canonical name, and its value.
    pub fn show(&self, name: &str) -> Result<(String, String)> {
        match Parameter::find(name).map_err(|_| unrecognized(name))? {
            Parameter::Known(known) => {
                Ok((known.name.to_owned(), self.shown(known.name, known.show)))
            }
            Parameter::Tuning(tuning) => Ok((tuning.name.to_owned(), tuning.show(&self.current))),
            Parameter::Custom(name) => match self.current.custom.get(&name) {
                Some(value) => Ok((name, value.clone())),
                None if self.custom_names.contains(&name) => Ok((name, String::new())),
                None => Err(unrecognized(&name)),
            },
        }
    }

    /// Sets a value for the session or, if `local`, until [`commit`](Self::commit). `None` resets
    /// the setting to the value that it would have without `SET`. Unless the user is a superuser,
    /// call [`check_anyone_may_set`](Self::check_anyone_may_set) first.
    pub fn set(&mut self, name: &str, value: Option<&str>, local: bool) -> Result<()> {
        let name = self.check(name, value, Context::Superuser)?;
        let value = value.map(|value| self.completed(&name, value)).transpose()?;
        let changes = Arc::make_mut(&mut self.changes);
        if local {
            changes.local.insert(name, value);
        } else {
            changes.local.remove(&name);
            match value {
                Some(value) => changes.session.insert(name, value),
                None => changes.session.remove(&name),
            };
        }
        self.rebuild();
        Ok(())
    }

    pub fn check_anyone_may_set(name: &str) -> Result<()> {
        Parameter::find(name)?.check_changeable(Context::User)
    }

    /// The identity that logged in, regardless of any later `SET ROLE` or
    /// `SET SESSION AUTHORIZATION`.
    pub fn login(&self) -> &Identity {
        &self.login
    }

    pub fn log_in(&mut self, identity: Identity) {
        self.login = identity;
        self.rebuild();
    }

    pub fn identity(&self) -> &Identity {
        self.identity_under(&self.changes)
    }

    fn identity_under<'a>(&'a self, changes: &'a Changes) -> &'a Identity {
        changes.local_identity.as_ref().or(changes.identity.as_ref()).unwrap_or(&self.login)
    }

    /// Changes the session's identity. The change commits and rolls back like any setting. The
    /// caller must have checked that it is allowed.
    pub fn set_identity(&mut self, identity: Identity, local: bool) {
        let changes = Arc::make_mut(&mut self.changes);
        if local {
            changes.local_identity = Some(identity);
        } else {
            changes.identity = Some(identity);
            changes.local_identity = None;
        }
        self.rebuild();
    }

    /// Implements `RESET ALL`. The identity is not reset, because that would restore the privileges
    /// that `SET ROLE` gave up.
    pub fn reset_all(&mut self) {
        let changes = Arc::make_mut(&mut self.changes);
        changes.session.clear();
        changes.local.clear();
        self.rebuild();
    }

    pub fn mark(&self) -> SettingsMark {
        SettingsMark(self.changes.clone())
    }

    /// Undoes everything that was set since `mark`.
    pub fn roll_back_to(&mut self, mark: &SettingsMark) {
        if !Arc::ptr_eq(&self.changes, &mark.0) {
            self.changes = mark.0.clone();
            self.rebuild();
        }
    }

    /// Ends the transaction, and with it every `SET LOCAL`.
    pub fn commit(&mut self) {
        if !self.changes.local.is_empty() || self.changes.local_identity.is_some() {
            let changes = Arc::make_mut(&mut self.changes);
            changes.local.clear();
            changes.local_identity = None;
            self.rebuild();
        }
    }

    /// A row for each of Wakeline's settings, and for each PostgreSQL tuning setting that has been
    /// given a value, ordered by name.
    pub fn rows(&self) -> Vec<SettingRow> {
        let defaults = Settings::default();
        let reset = self.build(&Changes::default());
        let row = |definition: &Definition| SettingRow {
            name: definition.name,
            value: self.shown(definition.name, definition.show),
            setting: self.shown(definition.name, definition.show_bare),
            description: definition.description(),
            context: definition.context.as_str(),
            shape: definition.shape(),
            boot_value: (definition.show_bare)(&defaults),
            reset_value: (definition.show_bare)(&reset),
        };
        let mut rows: Vec<_> = definitions().iter().map(row).collect();
        let tuning = self.current.tuning.keys().filter_map(|name| Tuning::find(name));
        rows.extend(tuning.map(|tuning| tuning.row(&self.current, &reset)));
        rows.sort_by_cached_key(|row| row.name.to_ascii_lowercase());
        rows
    }

    /// The text of the value in effect. It comes from `show`, except for the TCP settings, which
    /// depend on the system's defaults and limits.
    fn shown(&self, name: &str, show: fn(&Settings) -> String) -> String {
        self.current.tcp_options().show(name).unwrap_or_else(|| show(&self.current))
    }

    /// The `ParameterStatus` values that changed since the last call. The first call returns all of
    /// them.
    pub fn take_reports(&mut self) -> Vec<(&'static str, String)> {
        if !std::mem::take(&mut self.reports_are_due) {
            return Vec::new();
        }
        let mut reports = Vec::new();
        for definition in definitions().iter().filter(|definition| definition.reported) {
            let value = (definition.show)(&self.current);
            let previous = self.reported.insert(definition.name, value.clone());
            if previous.as_ref() != Some(&value) {
                reports.push((definition.name, value));
            }
        }
        reports
    }

    /// Checks that a session may make this change, and returns the canonical name.
    fn check(&mut self, name: &str, value: Option<&str>, occasion: Context) -> Result<String> {
        let parameter = Parameter::find(name)?;
        parameter.check_changeable(occasion)?;
        if let Some(value) = value {
            parameter.assign(&mut self.current.clone(), value)?;
        }
        if let Parameter::Custom(name) = &parameter {
            if self.custom_names.len() == CUSTOM_NAMES_MAX && !self.custom_names.contains(name) {
                let message = format!("a session has at most {CUSTOM_NAMES_MAX} custom parameters");
                return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
            self.custom_names.insert(name.clone());
        }
        Ok(parameter.name().to_owned())
    }

    /// The text to store for a value. If a `DateStyle` gives only the format or only the order, the
    /// other half is filled in from the current value.
    fn completed(&self, name: &str, value: &str) -> Result<String> {
        if name != "DateStyle" {
            return Ok(value.to_owned());
        }
        let current = self.build(&self.changes).date_style;
        let reset = self.build(&Changes::default()).date_style;
        Ok(Dates::change(current, value, reset)?.to_string())
    }

    fn rebuild(&mut self) {
        self.current = self.build(&self.changes);
        self.revision += 1;
        self.reports_are_due = true;
    }

    fn build(&self, changes: &Changes) -> Settings {
        let mut settings = Settings::clone(&self.node);
        self.identity_under(changes).show_in(&mut settings);
        let session = changes.session.iter().filter(|(name, _)| !changes.local.contains_key(*name));
        let local = changes.local.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        for (name, value) in self.defaults.iter().chain(&self.startup).chain(session).chain(local) {
            // The value was valid when it was set. Only a time zone can become invalid, by being
            // removed from the system. The setting then keeps the value from the previous source.
            let _ = Parameter::find(name).and_then(|known| known.assign(&mut settings, value));
        }
        settings
    }
}

/// Reads the `options` start-up parameter: `-c name=value`, `-cname=value` and `--name=value`,
/// separated by spaces. A backslash makes the next character an ordinary one.
fn parse_options(options: &str) -> Result<Vec<(String, String)>> {
    let mut words = vec![String::new()];
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        let word = words.last_mut().expect("there is always a word");
        match character {
            '\\' => word.extend(characters.next()),
            space if space.is_ascii_whitespace() => words.push(String::new()),
            ordinary => word.push(ordinary),
        }
    }
    let mut words = words.iter().map(String::as_str).filter(|word| !word.is_empty());
    let mut pairs = Vec::new();
    while let Some(word) = words.next() {
        let assignment = match word {
            "-c" => words.next(),
            _ => word.strip_prefix("--").or_else(|| word.strip_prefix("-c")),
        };
        let (name, value) = assignment.and_then(|text| text.split_once('=')).ok_or_else(|| {
            let message = format!("invalid \"options\" of the connection: \"{options}\"");
            Error::new(SqlState::SYNTAX_ERROR, message).hint("Write each as -c name=value.")
        })?;
        pairs.push((name.replace('-', "_"), value.to_owned()));
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(startup: &[(&str, &str)]) -> Result<SessionSettings> {
        let startup: Vec<_> =
            startup.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        SessionSettings::new(Arc::new(Config::fixed(Settings::default())), "alice", &startup)
    }

    fn shown(session: &SessionSettings, name: &str) -> String {
        session.show(name).unwrap().1
    }

    #[test]
    fn what_drivers_send_at_start_up_is_accepted() {
        let session = start(&[
            ("user", "alice"),
            ("application_name", "wins"),
            ("options", r" -c datestyle=ISO --lock-timeout=1\ s -capplication_name=loses"),
            ("client_encoding", "'utf-8'"),
        ])
        .unwrap();
        assert_eq!(session.show("datestyle"), Ok(("DateStyle".into(), "ISO, MDY".into())));
        assert_eq!(shown(&session, "lock_timeout"), "1s");
        assert_eq!(shown(&session, "application_name"), "wins");
        assert_eq!(shown(&session, "session_authorization"), "alice");
        assert_eq!(start(&[("options", "-c")]).err().unwrap().code, SqlState::SYNTAX_ERROR);
    }

    #[test]
    fn refusals_carry_their_sqlstates_and_change_nothing() {
        let mut session = start(&[]).unwrap();
        let before = session.current().clone();
        for (name, value, code) in [
            ("missing", "1", "42704"),
            ("a..b", "1", "42602"),
            ("port", "1", "55P02"),
            ("wal_keep_size", "1", "55P02"),
            ("is_superuser", "off", "55P02"),
            ("work_mem", "1", "22023"),
            ("client_encoding", "SJIS", "0A000"),
        ] {
            assert_eq!(session.set(name, Some(value), false).unwrap_err().code.as_str(), code);
        }
        assert_eq!(*session.current(), before);
    }

    #[test]
    fn changes_follow_their_transaction() {
        let mut session = start(&[("work_mem", "1MB")]).unwrap();
        session.set("work_mem", Some("2MB"), false).unwrap();
        session.set("work_mem", Some("3MB"), true).unwrap();
        let savepoint = session.mark();
        session.set("work_mem", None, true).unwrap();
        session.set("App.Tenant", Some("7"), false).unwrap();
        assert_eq!([shown(&session, "work_mem"), shown(&session, "app.tenant")], ["1MB", "7"]);
        session.roll_back_to(&savepoint);
        assert_eq!([shown(&session, "work_mem"), shown(&session, "app.tenant")], ["3MB", ""]);
        session.commit();
        assert_eq!(shown(&session, "work_mem"), "2MB");
        session.reset_all();
        assert_eq!(shown(&session, "work_mem"), "1MB");
    }

    #[test]
    fn a_reload_shows_through_except_where_the_session_chose() {
        let mut session = start(&[]).unwrap();
        assert!(session.take_reports().contains(&("integer_datetimes", "on".into())));
        session.set("work_mem", Some("2MB"), false).unwrap();
        assert_eq!(session.take_reports(), []);
        session.config.update(|node| {
            node.work_mem = 1 << 30;
            node.in_hot_standby = true;
        });
        session.refresh();
        assert_eq!(session.take_reports(), [("in_hot_standby", "on".into())]);
        let row = session.rows().into_iter().find(|row| row.name == "work_mem").unwrap();
        assert_eq!([row.value, row.setting, row.reset_value], ["2MB", "2048", "1048576"]);
    }
}
