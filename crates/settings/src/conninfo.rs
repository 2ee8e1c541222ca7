//! Connection strings, in libpq's two forms: `host=h port=5433` and `postgresql://h:5433/db`.

mod rules;
mod syntax;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use wakeline_types::{Error, Result, SqlState};

use self::rules::{check, rule};
use self::syntax::{malformed, parse_pairs, parse_url, strip_scheme};

const DEFAULT_PORT: u16 = 5432;

const ENVIRONMENT: &[(&str, &str)] = &[
    ("PGHOST", "host"),
    ("PGHOSTADDR", "hostaddr"),
    ("PGPORT", "port"),
    ("PGUSER", "user"),
    ("PGDATABASE", "dbname"),
    ("PGOPTIONS", "options"),
    ("PGAPPNAME", "application_name"),
    ("PGCONNECT_TIMEOUT", "connect_timeout"),
    ("PGSSLMODE", "sslmode"),
    ("PGSSLROOTCERT", "sslrootcert"),
    ("PGSSLCERT", "sslcert"),
    ("PGSSLKEY", "sslkey"),
    ("PGSSLNEGOTIATION", "sslnegotiation"),
    ("PGREQUIREAUTH", "require_auth"),
    ("PGGSSENCMODE", "gssencmode"),
    ("PGCHANNELBINDING", "channel_binding"),
    ("PGTARGETSESSIONATTRS", "target_session_attrs"),
    ("PGSERVICE", "service"),
];

/// Where and as whom to connect. Every value in it has been checked.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ConnInfo(BTreeMap<String, String>);

impl ConnInfo {
    pub fn parse(text: &str) -> Result<ConnInfo> {
        ConnInfo::parse_plainly(text).map_err(|error| {
            // A password that was not quoted spills into the parts that an error would repeat.
            let in_url = strip_scheme(text.trim())
                .and_then(|url| url.rsplit_once('@'))
                .is_some_and(|(login, _)| login.contains(':') && login.contains(['/', '?']));
            if !(in_url || text.contains("password") && error.code == SqlState::SYNTAX_ERROR) {
                return error;
            }
            malformed("invalid connection string")
                .detail("The faulty part is not shown, as it may belong to the password.")
                .hint("Check the options' names. Put a password in single quotes, or percent-encode it in a URL.")
        })
    }

    fn parse_plainly(text: &str) -> Result<ConnInfo> {
        let pairs = match strip_scheme(text.trim()) {
            Some(url) => parse_url(url)?,
            None => parse_pairs(text)?,
        };
        let mut info = ConnInfo::default();
        // A later value replaces an earlier one before either is judged.
        for (key, value) in BTreeMap::from_iter(pairs) {
            info.set(&key, &value)?;
        }
        // A host may yet come from the environment.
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

    /// Fills the keys that have no value from `PGHOST`, `PGPORT` and their like.
    pub fn with_environment(mut self) -> Result<ConnInfo> {
        for (variable, key) in ENVIRONMENT {
            if let (None, Ok(value)) = (self.get(key), std::env::var(variable)) {
                self.set(key, &value).map_err(|error| {
                    error.detail(format!("It comes from the environment variable {variable}."))
                })?;
            }
        }
        Ok(self)
    }

    /// An empty value removes the key.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let rule = rule(key).ok_or_else(|| {
            malformed(format!("invalid connection option \"{key}\""))
                .hint("The usual options are host, port, user and dbname.")
        })?;
        if value.is_empty() {
            self.0.remove(key);
            return Ok(());
        }
        check(&rule, key, value)?;
        self.0.insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    /// The value that was given, with no default.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// One for each server that it names, in order. One port serves for all hosts.
    pub fn servers(&self) -> Result<Vec<ConnInfo>> {
        let hosts: Vec<_> = self.host().split(',').collect();
        let ports: Vec<_> = self.get("port").unwrap_or_default().split(',').collect();
        if ports.len() != 1 && ports.len() != hosts.len() {
            return Err(malformed(format!(
                "could not match {} port numbers to {} hosts",
                ports.len(),
                hosts.len()
            )));
        }
        // With `hostaddr`, `host` is still the name for certificates and the password file.
        let mut names = self.get("hostaddr").and(self.get("host")).unwrap_or_default().split(',');
        let server = |(host, port): (&&str, &&str)| {
            let mut server = self.at(host, port)?;
            if let Some(name) = names.next().filter(|name| !name.is_empty()) {
                server.set("hostaddr", host)?;
                server.set("host", name)?;
            }
            Ok(server)
        };
        hosts.iter().zip(ports.iter().cycle()).map(server).collect()
    }

    /// The same options, for another server.
    pub fn at(&self, host: &str, port: &str) -> Result<ConnInfo> {
        let mut server = self.clone();
        [("hostaddr", ""), ("host", host), ("port", port)]
            .into_iter()
            .try_for_each(|(key, value)| server.set(key, value))?;
        Ok(server)
    }

    /// This and [`port`](Self::port) are for one of [`servers`](Self::servers).
    pub fn host(&self) -> &str {
        self.get("hostaddr").or(self.get("host")).unwrap_or("localhost")
    }

    /// What the server's certificate and the password file call it.
    pub fn host_name(&self) -> &str {
        self.get("host").unwrap_or(self.host())
    }

    pub fn port(&self) -> u16 {
        self.get("port").and_then(|port| port.parse().ok()).unwrap_or(DEFAULT_PORT)
    }

    pub fn user(&self) -> &str {
        self.get("user").unwrap_or("postgres")
    }

    /// By default, the user's name.
    pub fn database(&self) -> &str {
        self.get("dbname").unwrap_or(self.user())
    }

    pub fn application_name(&self) -> Option<&str> {
        self.get("application_name").or(self.get("fallback_application_name"))
    }

    /// `None` waits for ever.
    pub fn connect_timeout(&self) -> Option<Duration> {
        let seconds = self.get("connect_timeout")?.parse().ok()?;
        (seconds > 0).then(|| Duration::from_secs(seconds))
    }

    /// A copy that is fit for a log or a view.
    pub fn without_secrets(&self) -> ConnInfo {
        let mut public = self.clone();
        public.0.retain(|key, _| !key.ends_with("password"));
        public
    }
}

impl FromStr for ConnInfo {
    type Err = Error;

    fn from_str(text: &str) -> Result<ConnInfo> {
        ConnInfo::parse(text)
    }
}

/// The keyword form, which parses back. It includes any password.
impl fmt::Display for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (key, value) in &self.0 {
            write!(f, "{}{key}=", std::mem::replace(&mut separator, " "))?;
            match value.contains(|next: char| next.is_whitespace() || "'\\".contains(next)) {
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
        let pairs = r"host = ::1 port=1 port=5433 user='o\'b c' password=p\\w dbname=d sslmode=''";
        let info = ConnInfo::parse(pairs).unwrap();
        assert_eq!((info.host(), info.port(), info.user()), ("::1", 5433, "o'b c"));
        assert_eq!(ConnInfo::parse("postgresql://o'b%20c:p%5Cw@[::1]/d?port=5433").unwrap(), info);
        assert_eq!(ConnInfo::parse(&info.to_string()).unwrap(), info);
        assert!(!format!("{info:?}").contains("password"));
    }

    #[test]
    fn an_error_repeats_no_part_of_a_password() {
        for text in ["password=my secret", "password=a secret=b", "postgres://me:secret/1@h/d"] {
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
        ] {
            assert_eq!(ConnInfo::parse(text).unwrap_err().code.as_str(), code, "{text}");
        }
    }
}
