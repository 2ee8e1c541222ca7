//! The flags that say which server a client talks to.

use clap::Args;
use wakeline_settings::ConnInfo;
use wakeline_types::Result;

use crate::failure::note;

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Target {
    /// A database's name, a connection string ('host=localhost port=5433') or a postgresql:// URL
    #[arg(short, long, global = true, value_name = "CONNINFO")]
    dbname: Option<String>,
    /// The server's host, or several with commas between [default: $PGHOST, or localhost]
    #[arg(short, long, global = true)]
    host: Option<String>,
    /// The server's port, or one for each host [default: $PGPORT, or 5432]
    #[arg(short, long, global = true)]
    port: Option<String>,
    /// The user to connect as [default: $PGUSER, or postgres]
    #[arg(short = 'U', long, global = true)]
    username: Option<String>,
}

impl Target {
    /// Merges the options as psql does. A connection string overrides the flags, and the flags
    /// override the service file and the environment.
    pub fn resolve(&self, application_name: &str) -> Result<ConnInfo> {
        let mut info = ConnInfo::parse_or_database(self.dbname.as_deref().unwrap_or_default())?;
        for (key, value) in [
            ("host", self.host.as_deref()),
            ("port", self.port.as_deref()),
            ("user", self.username.as_deref()),
            ("fallback_application_name", Some(application_name)),
        ] {
            if let (None, Some(value)) = (info.get(key), value) {
                info.set(key, value)?;
            }
        }
        let info = info.with_environment()?;
        if let Some(warning) = wakeline_auth::password_file_warning(&info) {
            note(format_args!("WARNING: {warning}"));
        }
        Ok(info)
    }
}

/// Defaults to the database `postgres`, for a command that works in any database. The usual default
/// is the user's name, and a replication role seldom has a database of that name.
pub fn in_any_database(mut hosts: ConnInfo) -> Result<ConnInfo> {
    if hosts.get("dbname").is_none() {
        hosts.set("dbname", "postgres")?;
    }
    Ok(hosts)
}
