//! Rules, certificates and gRPC calls, for the stories about who may do what.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tonic::transport::Channel;
use wakeline_proto::{Client, from_status};
use wakeline_settings::ConnInfo;

use super::{Node, Process, wakeline};

/// The outcome of what was allowed, among the SQLSTATEs of what was not.
pub const ALLOWED: &str = "ok";

pub fn write_private(path: &Path, text: &str) {
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o600)).unwrap();
}

impl Node {
    /// Puts `rules` in force, after two that trust `postgres`.
    #[track_caller]
    pub fn set_rules(&self, rules: &str) {
        let text = format!("host all,replication postgres localhost trust\n{rules}");
        fs::write(self.directory.join("pg_hba.conf"), text).unwrap();
        self.sql("SELECT pg_reload_conf()");
    }

    /// Turns TLS on, with a certificate for `localhost`. Returns the file of its new authority.
    pub fn serve_tls(&self) -> PathBuf {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap());
        let (authority, key) = (authority.unwrap(), KeyPair::generate().unwrap());
        let names = CertificateParams::new(["localhost".to_owned()]).unwrap();
        let certificate = names.signed_by(&key, &authority).unwrap();
        write_private(&self.directory.join("server.crt"), &certificate.pem());
        write_private(&self.directory.join("server.key"), &key.serialize_pem());
        self.set("ssl", "on");
        self.sql("SELECT pg_reload_conf()");
        let file = self.scratch.path().join(format!("root-{}.crt", fastrand::u32(..)));
        fs::write(&file, authority.pem()).unwrap();
        file
    }

    /// What `wakeline sql` prints for `query` with these connection options, or its error.
    pub fn sql_as(&self, options: &str, query: &str) -> Result<String, String> {
        let target = format!("{} {options}", self.port.conninfo());
        let mut process =
            Process::spawn(&mut wakeline(&["sql", "-At", "-d", &target, "-c", query]));
        match process.wait() {
            Some(0) => Ok(process.stdout().trim_end().to_owned()),
            _ => Err(process.stderr()),
        }
    }

    /// Connects with these options and makes one call. Gives [`ALLOWED`], or a SQLSTATE.
    pub fn call_as<T>(
        &self,
        options: &str,
        call: impl AsyncFnOnce(Channel, Option<Client>) -> Result<T, tonic::Status>,
    ) -> String {
        let target = ConnInfo::parse(&format!("{} {options}", self.port.conninfo())).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let outcome = runtime.block_on(async {
            let channel = wakeline_proto::connect(&target).await?;
            call(channel, Some(Client::new(&target, "test"))).await.map(drop).map_err(from_status)
        });
        outcome.map_or_else(|error| error.code.to_string(), |()| ALLOWED.to_owned())
    }
}
