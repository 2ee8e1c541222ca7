//! Connection strings, in libpq's two forms: `host=h port=5433` and `postgresql://h:5433/db`.

mod environment;
mod rules;
mod service;
mod syntax;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use wakeline_types::{Error, Result, SqlState};

use self::environment::Inherited;
use self::rules::{check, rule};
use self::syntax::{malformed, parse_pairs, parse_url, strip_scheme};

const DEFAULT_HOST: &str = "localhost";
const DEFAULT_PORT: u16 = 5432;

/// Where and as whom to connect. Every value in it has been checked.
#[derive(Clone, Default)]
pub struct ConnInfo {
    /// The options by name. An empty value selects the default, and overrides the service and the
    /// environment.
    options: BTreeMap<String, String>,
    /// The values taken from the environment. This is `None` until the environment has been read.
    inherited: Option<Inherited>,
}

impl ConnInfo {
    /// Parses the text, without consulting the environment.
    /// [`with_environment`](Self::with_environment) fills in the missing options.
    pub fn parse(text: &str) -> Result<ConnInfo> {
        ConnInfo::parse_unredacted(text).map_err(|error| {
            // If a password was not quoted properly, parts of it are parsed as other options, and
            // the error would show them. Hide the error's text in that case.
            let in_url = strip_scheme(text.trim())
                .and_then(|url| url.rsplit_once('@'))
                .is_some_and(|(login, _)| login.contains(':') && login.contains(['/', '?', '@']));
            let in_pairs = text.contains("password") && error.code == SqlState::SYNTAX_ERROR;
            if !in_url && !in_pairs {
                return error;
            }
            malformed("invalid connection string")
                .detail("The faulty part is not shown, as it may belong to the password.")
                .hint("Check the options' names. Put a password in single quotes, or percent-encode it in a URL.")
        })
    }

    fn parse_unredacted(text: &str) -> Result<ConnInfo> {
        let pairs = match strip_scheme(text.trim()) {
            Some(url) => parse_url(url)?,
            None => parse_pairs(text)?,
        };
        let mut info = ConnInfo::default();
        // If an option is repeated, only its last value is validated and used.
        for (key, value) in BTreeMap::from_iter(pairs.into_iter().map(modern_spelling)) {
            info.insert_checked(&key, &value)?;
        }
        // Match the hosts with their ports only if a host is given. Otherwise the hosts may still
        // come from the service or the environment.
        if info.get("host").is_some() {
            info.servers()?;
        }
        Ok(info)
    }

    /// Reads a tool's `-d` argument, which is a connection string or just a database's name.
    pub fn parse_or_database(text: &str) -> Result<ConnInfo> {
        if text.contains('=') || strip_scheme(text.trim()).is_some() {
            return ConnInfo::parse(text);
        }
        let mut info = ConnInfo::default();
        info.set("dbname", text)?;
        Ok(info)
    }

    /// Validates and sets an option. An empty value removes the option.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.insert_checked(key, value)?;
        if value.is_empty() {
            self.options.remove(key);
        }
        Ok(())
    }

    /// Validates and stores an option. Unlike `set`, this also stores an empty value.
    fn insert_checked(&mut self, key: &str, value: &str) -> Result<()> {
        let rule = rule(key).ok_or_else(|| {
            malformed(format!("invalid connection option \"{key}\""))
                .hint("The usual options are host, port, user and dbname.")
        })?;
        if !value.is_empty() {
            check(rule, key, value)?;
        }
        self.options.insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    fn is_given(&self, key: &str) -> bool {
        self.options.contains_key(key)
    }

    /// The value that was given, with no default.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.options.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Like [`get`](Self::get), for an option whose value is a number.
    pub fn number(&self, key: &str) -> Option<i32> {
        self.get(key)?.trim().parse().ok()
    }

    /// Splits this into one `ConnInfo` for each server that it names, in order. A single port
    /// applies to all the hosts.
    pub fn servers(&self) -> Result<Vec<ConnInfo>> {
        let list = |key| self.get(key).map_or(Vec::new(), |list| list.split(',').collect());
        let names: Vec<&str> = list("host");
        let addresses = list("hostaddr");
        let ports = list("port");
        let count = names.len().max(addresses.len()).max(1);
        if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
            return Err(malformed(format!(
                "could not match {} host names to {} hostaddr values",
                names.len(),
                addresses.len()
            )));
        }
        if ports.len() > 1 && ports.len() != count {
            let message = format!("could not match {} port numbers to {count} hosts", ports.len());
            return Err(malformed(message));
        }
        // Remove the lists before making the copies, so that the cost is not quadratic in the
        // number of hosts.
        let shared = self.at("", "")?;
        let server = |index: usize| {
            let name = names.get(index).copied().unwrap_or_default();
            let address = addresses.get(index).copied().unwrap_or_default();
            let port = ports.get(index).or(ports.first()).copied().unwrap_or_default();
            match (name, address) {
                ("", "") => shared.at(DEFAULT_HOST, port),
                ("", host) | (host, "") => shared.at(host, port),
                // Both are given. Connect to the address, and keep the name for checking the
                // certificate and for the password file.
                _ => {
                    let mut server = shared.at(name, port)?;
                    server.set("hostaddr", address)?;
                    Ok(server)
                }
            }
        };
        (0..count).map(server).collect()
    }

    /// The same options, for another server.
    pub fn at(&self, host: &str, port: &str) -> Result<ConnInfo> {
        let mut server = self.clone();
        server.set("hostaddr", "")?;
        server.set("host", host)?;
        server.set("port", port)?;
        Ok(server)
    }

    /// The address or the name to connect to. Call this and [`port`](Self::port) only on an element
    /// of [`servers`](Self::servers).
    pub fn host(&self) -> &str {
        self.get("hostaddr").or(self.get("host")).unwrap_or(DEFAULT_HOST)
    }

    /// The host name to look for in the server's certificate and in the password file.
    pub fn host_name(&self) -> &str {
        self.get("host").unwrap_or(self.host())
    }

    pub fn port(&self) -> u16 {
        self.get("port").and_then(|port| port.trim().parse().ok()).unwrap_or(DEFAULT_PORT)
    }

    /// The same options, for any of these hosts and ports.
    pub fn among<'a>(&self, servers: impl Iterator<Item = (&'a str, u16)>) -> Result<ConnInfo> {
        let (hosts, ports): (Vec<_>, Vec<_>) =
            servers.map(|(host, port)| (host, port.to_string())).unzip();
        self.at(&hosts.join(","), &ports.join(","))
    }

    /// These hosts, followed by those of `members` that are not among them.
    pub fn with_members(&self, members: &[(String, u16)]) -> Result<ConnInfo> {
        if members.is_empty() {
            return Ok(self.clone());
        }
        let named = self.servers()?;
        let named: Vec<_> = named.iter().map(|server| (server.host(), server.port())).collect();
        let members = members.iter().map(|(host, port)| (host.as_str(), *port));
        self.among(named.iter().copied().chain(members.filter(|it| !named.contains(it))))
    }

    pub fn user(&self) -> &str {
        self.get("user").unwrap_or("postgres")
    }

    /// The database to connect to, which defaults to the user's name.
    pub fn database(&self) -> &str {
        self.get("dbname").unwrap_or(self.user())
    }

    pub fn application_name(&self) -> Option<&str> {
        self.get("application_name").or(self.get("fallback_application_name"))
    }

    /// The `connect_timeout` option. If this is `None`, the caller chooses a timeout.
    pub fn connect_timeout(&self) -> Option<Duration> {
        let seconds = u64::try_from(self.number("connect_timeout")?).ok()?;
        (seconds > 0).then(|| Duration::from_secs(seconds))
    }

    pub fn sslmode(&self) -> &str {
        let system = self.get("sslrootcert") == Some("system");
        self.get("sslmode").unwrap_or(if system { "verify-full" } else { "prefer" })
    }

    /// The `password` option, or else `PGPASSWORD`. If neither is set, the caller should try the
    /// password file.
    pub fn password(&self) -> Option<&[u8]> {
        let inherited = || self.inherited.as_ref()?.password.as_deref();
        self.get("password").map(str::as_bytes).or_else(inherited)
    }

    /// What the options put into the start-up message of the PostgreSQL protocol.
    pub fn startup_parameters(&self) -> Vec<(&str, &str)> {
        let mut parameters = vec![("user", self.user()), ("database", self.database())];
        parameters.extend(self.application_name().map(|name| ("application_name", name)));
        for key in ["options", "replication"] {
            parameters.extend(self.get(key).map(|value| (key, value)));
        }
        parameters
    }

    /// The session settings from `PGDATESTYLE`, `PGTZ` and `PGGEQO`. They are meant for sessions
    /// whose results a user reads.
    pub fn session_settings(&self) -> impl Iterator<Item = (&str, &str)> {
        let settings = self.inherited.iter().flat_map(|inherited| &inherited.settings);
        settings.map(|(name, value)| (*name, value.as_str()))
    }

    /// A copy without passwords, which is safe to show in a log or a view.
    pub fn without_secrets(&self) -> ConnInfo {
        let mut public = self.clone();
        public.options.retain(|key, _| !key.ends_with("password"));
        if let Some(inherited) = &mut public.inherited {
            inherited.password = None;
        }
        public
    }
}

/// `requiressl` is an old way to write two values of `sslmode`.
fn modern_spelling((key, value): (String, String)) -> (String, String) {
    match key.as_str() {
        "requiressl" if value.starts_with('1') => ("sslmode".into(), "require".into()),
        "requiressl" => ("sslmode".into(), "prefer".into()),
        _ => (key, value),
    }
}

/// Compares only the options, and ignores the values inherited from the environment.
impl PartialEq for ConnInfo {
    fn eq(&self, other: &ConnInfo) -> bool {
        self.options == other.options
    }
}

impl Eq for ConnInfo {}

impl FromStr for ConnInfo {
    type Err = Error;

    fn from_str(text: &str) -> Result<ConnInfo> {
        ConnInfo::parse(text)
    }
}

/// Formats the `key=value` form, which can be parsed again. It includes the option `password`, but
/// not `PGPASSWORD`.
impl fmt::Display for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (key, value) in &self.options {
            write!(f, "{separator}{key}=")?;
            separator = " ";
            let is_special = |next: char| next.is_whitespace() || "'\\".contains(next);
            match value.is_empty() || value.contains(is_special) {
                true => write!(f, "'{}'", value.replace('\\', r"\\").replace('\'', r"\'"))?,
                false => f.write_str(value)?,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnInfo({})", self.without_secrets())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_mean_the_same_and_print_back() {
        let pairs = r"host = ::1 port=1 port=5433 user='o\'b c' password=p\\w dbname=d";
        let info = ConnInfo::parse(pairs).unwrap();
        assert_eq!((info.host(), info.port(), info.user()), ("::1", 5433, "o'b c"));
        assert_eq!(ConnInfo::parse("postgresql://o'b%20c:p%5Cw@[::1]/d?port=5433").unwrap(), info);
        assert_eq!(ConnInfo::parse(&info.to_string()).unwrap(), info);
        assert!(!format!("{info:?}").contains("password"));
    }

    /// The expected values are those of libpq 18's `PQconninfoParse`.
    #[test]
    fn a_string_is_split_where_libpq_splits_it() {
        for (text, expected) in [
            ("postgres://u:a?b@h/d", "dbname=d host=h password=a?b user=u"),
            ("postgres://u:a#b:c&d=e@h?port=1", "host=h password=a#b:c&d=e port=1 user=u"),
            (
                "postgres://u:p@h?application_name=a@b",
                "application_name=a@b host=h password=p user=u",
            ),
            ("postgres://h/?user=a@b", "host=h user=a@b"),
            ("postgres://h/d/e#f", "dbname=d/e#f host=h"),
            ("postgres://h/d?ssl=true", "dbname=d host=h sslmode=require"),
            ("postgres://h? user = a &port=1&", "host=h port=1 user=a"),
            ("postgres://u@h?user=", "host=h user=''"),
            ("postgres://?options=-c%20a%3Db+c", "options='-c a=b+c'"),
            ("postgres://:p@[::1]:/", "host=::1 password=p"),
            ("sslmode=disable requiressl=1", "sslmode=require"),
            ("user='a'port=1", "port=1 user=a"),
            ("password=a\u{a0}b", "password='a\u{a0}b'"),
        ] {
            assert_eq!(ConnInfo::parse(text).unwrap().to_string(), expected, "{text}");
        }
    }

    #[test]
    fn an_error_repeats_no_part_of_a_password() {
        for text in [
            "password=my secret",
            "password=a secret=b",
            "postgres://me:secret/1@h/d",
            "postgres://me:a@secret!?b@h",
            "scram_client_key=secret",
        ] {
            let error = ConnInfo::parse(text).unwrap_err();
            assert!(!error.to_string().contains("secret"), "{error}");
        }
    }

    #[test]
    fn several_hosts_are_paired_with_their_ports() {
        for (text, expected) in [
            ("host=a,b port=1", "a 1, b 1"),
            ("host=a,b port=1,2", "a 1, b 2"),
            ("postgres://me@a:1,[::1]:2,c/d", "a 1, ::1 2, c 5432"),
            ("postgres://a,b?port=7", "a 7, b 7"),
            ("host=a,b, hostaddr=,::1, port='1, 2,'", "a 1, ::1 2, localhost 5432"),
        ] {
            let servers = ConnInfo::parse(text).unwrap().servers().unwrap();
            let found: Vec<_> = servers
                .iter()
                .map(|server| format!("{} {}", server.host(), server.port()))
                .collect();
            assert_eq!(found.join(", "), expected);
        }
    }

    #[test]
    fn what_is_left_out_has_a_default() {
        for text in ["", "postgres://", "connect_timeout=0"] {
            let info = ConnInfo::parse(text).unwrap();
            assert_eq!(
                (info.host(), info.port(), info.database()),
                ("localhost", 5432, "postgres")
            );
            assert_eq!(info.connect_timeout(), None);
        }
    }

    #[test]
    fn what_pg_basebackup_writes_is_accepted() {
        let written = "user=postgres passfile='/home/me/.pgpass' channel_binding=prefer \
            host=127.0.0.1 port=5433 sslmode=prefer sslnegotiation=postgres sslcompression=0 \
            sslcertmode=allow sslsni=1 ssl_min_protocol_version=TLSv1.2 gssencmode=prefer \
            krbsrvname=postgres gssdelegation=0 target_session_attrs=any load_balance_hosts=disable";
        assert_eq!(ConnInfo::parse(written).unwrap().port(), 5433);
    }

    #[test]
    fn mistakes_are_told_apart_from_what_is_not_supported() {
        for (text, code) in [
            ("localhost:5433", "42601"),
            ("hots=a", "42601"),
            ("user='a", "42601"),
            ("postgres://a/%4", "42601"),
            ("postgres://[::1", "42601"),
            ("port=0", "22023"),
            ("sslmode=on", "22023"),
            ("gssencmode=require", "0A000"),
            ("require_auth=md5,!none", "22023"),
            ("host=a,b port=1,2,3", "42601"),
            ("postgres://a:1,b:x", "22023"),
            ("host=/run/postgresql", "0A000"),
            ("postgres://[]/d", "42601"),
            ("postgres://h?ssl=false", "42601"),
            ("keepalives_idle=10s", "22023"),
            ("ssl_min_protocol_version=1.3", "22023"),
            ("ssl_max_protocol_version=TLSv1.1", "0A000"),
            ("min_protocol_version=3.2", "0A000"),
            ("oauth_client_id=me", "0A000"),
        ] {
            assert_eq!(ConnInfo::parse(text).unwrap_err().code.as_str(), code, "{text}");
        }
    }
}
