//! Completing a connection string from its service and from the environment, in libpq's order.

use std::ffi::OsString;
use std::path::PathBuf;

use wakeline_types::{Error, Result, SqlState, world};

use super::rules::{OPTIONS, check_together};
use super::{ConnInfo, service};

/// The environment variables that give initial values to session settings.
const SESSION_VARIABLES: [(&str, &str); 3] =
    [("PGDATESTYLE", "DateStyle"), ("PGTZ", "TimeZone"), ("PGGEQO", "geqo")];

/// Where Debian's libpq looks for the machine's service file.
const SYSTEM_DIRECTORY: &str = "/etc/postgresql-common";

/// The values from the environment that are not connection options. They are left out when a
/// `ConnInfo` is formatted, so they never reach a file.
#[derive(Clone, Default)]
pub(super) struct Inherited {
    pub password: Option<Vec<u8>>,
    pub settings: Vec<(&'static str, String)>,
}

/// The variables and the home directory of a process.
struct Environment<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    home: Option<PathBuf>,
}

impl Environment<'_> {
    /// The environment of this process. A simulated node gets an empty one, so that its run is the
    /// same on every machine.
    fn of_process() -> Environment<'static> {
        match world::simulated() {
            Some(_) => Environment { lookup: &|_| None, home: None },
            None => {
                Environment { lookup: &|name| std::env::var_os(name), home: std::env::home_dir() }
            }
        }
    }

    fn bytes(&self, name: &str) -> Option<OsString> {
        (self.lookup)(name).filter(|value| !value.is_empty())
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        self.bytes(name).map(OsString::into_string).transpose().map_err(|_| {
            let message = format!("the environment variable {name} is not UTF-8");
            Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
        })
    }

    /// The service files to search: the user's, then the machine's. A missing file is skipped,
    /// unless `PGSERVICEFILE` names it.
    fn service_files(&self) -> Vec<PathBuf> {
        let usual = || Some(self.home.as_ref()?.join(".pg_service.conf")).filter(|it| it.exists());
        let users = self.bytes("PGSERVICEFILE").map(PathBuf::from).or_else(usual);
        let directory = self.bytes("PGSYSCONFDIR").unwrap_or(SYSTEM_DIRECTORY.into());
        let machines = Some(PathBuf::from(directory).join("pg_service.conf"));
        users.into_iter().chain(machines.filter(|path| path.exists())).collect()
    }
}

fn blame(variable: &str, error: Error) -> Error {
    let origin = format!("It comes from the environment variable {variable}.");
    let detail = match &error.detail {
        Some(more) => format!("{origin} {more}"),
        None => origin,
    };
    error.detail(detail)
}

impl ConnInfo {
    /// Fills in the missing options, first from the service and then from environment variables
    /// such as `PGHOST`. This may read files, and a second call changes nothing.
    ///
    /// A client stores its connection string as the user wrote it, and calls this just before it
    /// connects.
    pub fn with_environment(self) -> Result<ConnInfo> {
        self.completed_from(&Environment::of_process())
    }

    /// Replaces `service` with the options that it stands for, and takes nothing else from the
    /// environment. Use this for a string that another machine will connect with.
    pub fn with_service(mut self) -> Result<ConnInfo> {
        self.expand_service(&Environment::of_process())?;
        Ok(self)
    }

    fn expand_service(&mut self, environment: &Environment) -> Result<()> {
        let Some(name) = self.options.remove("service").filter(|name| !name.is_empty()) else {
            return Ok(());
        };
        for (key, value) in service::find(&name, &environment.service_files())?.options {
            self.options.entry(key).or_insert(value);
        }
        Ok(())
    }

    fn completed_from(mut self, environment: &Environment) -> Result<ConnInfo> {
        if self.inherited.is_some() {
            return Ok(self);
        }
        if self.is_given("service") {
            self.expand_service(environment)?;
        } else if let Some(name) = environment.text("PGSERVICE")? {
            self.set("service", &name)?;
            self.expand_service(environment).map_err(|error| blame("PGSERVICE", error))?;
        }
        for (key, variable, _) in OPTIONS {
            if let Some(variable) = variable
                && *key != "service"
                && !self.is_given(key)
                && let Some(value) = environment.text(variable)?
            {
                self.set(key, &value).map_err(|error| blame(variable, error))?;
            }
        }
        if !self.is_given("sslmode")
            && environment.text("PGREQUIRESSL")?.is_some_and(|value| value.starts_with('1'))
        {
            self.set("sslmode", "require")?;
        }
        check_together(&self)?;

        let mut inherited = Inherited::default();
        if !self.is_given("password") {
            inherited.password = environment.bytes("PGPASSWORD").map(OsString::into_encoded_bytes);
        }
        for (variable, setting) in SESSION_VARIABLES {
            let value = environment.text(variable)?;
            let value = value.filter(|value| !value.eq_ignore_ascii_case("default"));
            inherited.settings.extend(value.map(|value| (setting, value)));
        }
        self.inherited = Some(inherited);
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    fn complete(text: &str, variables: &[(&str, &str)], home: &Path) -> Result<ConnInfo> {
        let lookup = |name: &str| match variables.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => Some(value.into()),
            None => (name == "PGSYSCONFDIR").then(|| home.into()),
        };
        ConnInfo::parse(text)?
            .completed_from(&Environment { lookup: &lookup, home: Some(home.into()) })
    }

    #[test]
    fn the_string_wins_over_its_service_and_that_over_the_environment() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join(".pg_service.conf"), "[shop]\nhost=mine\nport=2\n").unwrap();
        fs::write(home.path().join("pg_service.conf"), "[shop]\nuser=x\n[mail]\nport=9\n").unwrap();
        let variables =
            [("PGHOST", "e"), ("PGPORT", "3"), ("PGUSER", "ann"), ("PGSERVICE", "mail")];
        for (text, expected) in [
            ("service=shop port=1", "host=mine port=1 user=ann"),
            ("", "host=e port=9 user=ann"),
            ("service='' user=''", "host=e port=3 user=''"),
        ] {
            assert_eq!(complete(text, &variables, home.path()).unwrap().to_string(), expected);
        }
        let code = |variable| complete("", &[("PGSERVICE", "shap"), variable], home.path());
        assert_eq!(code(("PGHOST", "e")).unwrap_err().code, SqlState::UNDEFINED_OBJECT);
        assert_eq!(code(("PGSERVICEFILE", "absent")).unwrap_err().code, SqlState::UNDEFINED_FILE);
    }

    #[test]
    fn the_password_of_the_environment_is_used_and_never_printed() {
        let home = tempfile::tempdir().unwrap();
        let variables = [("PGPASSWORD", "secret")];
        let info = complete("host=h", &variables, home.path()).unwrap();
        assert_eq!(info.password(), Some(&b"secret"[..]));
        assert_eq!(info.to_string(), "host=h");
        assert_eq!(info.without_secrets().password(), None);
        assert_eq!(complete("password=''", &variables, home.path()).unwrap().password(), None);
    }

    #[test]
    fn options_that_contradict_each_other_are_refused_wherever_they_come_from() {
        let home = tempfile::tempdir().unwrap();
        for (text, variable) in [
            ("sslrootcert=system", ("PGSSLMODE", "disable")),
            ("sslmode=prefer", ("PGSSLNEGOTIATION", "direct")),
            ("ssl_min_protocol_version=tlsv1.3", ("PGSSLMAXPROTOCOLVERSION", "TLSv1.2")),
            ("host=a,b", ("PGHOSTADDR", "127.0.0.1")),
            ("host=a,b", ("PGPORT", "1,2,3")),
        ] {
            assert!(complete(text, &[], home.path()).is_ok(), "{text}");
            assert!(complete(text, &[variable], home.path()).is_err(), "{text}");
        }
        let legacy = complete("", &[("PGREQUIRESSL", "1")], home.path()).unwrap();
        assert_eq!(legacy.sslmode(), "require");
    }
}
