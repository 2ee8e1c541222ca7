//! The certificates and revocation lists that our clients accept, beside those that `psql` does.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::identify;
use crate::support::*;

const OWN_TLS: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

/// The contents of these files of `tests/fixtures/tls`, one after the other.
fn fixtures(names: &[&str]) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/tls");
    names.iter().map(|name| fs::read_to_string(directory.join(name)).unwrap()).collect()
}

/// A PostgreSQL server, and the home directory of its clients.
struct Scene {
    server: PostgreSql,
    data: PathBuf,
    home: TempDir,
}

impl Scene {
    fn serving(chain: &[&str], key: &str) -> Scene {
        let server = PostgreSql::start();
        let data = PathBuf::from(server.sql("SHOW data_directory"));
        let scene = Scene { server, data, home: tempfile::tempdir().unwrap() };
        fs::create_dir(scene.home.path().join(".postgresql")).unwrap();
        scene.give_server("server.crt", &fixtures(chain));
        scene.give_server("server.key", &fixtures(&[key]));
        scene.set("ssl", "on");
        scene
    }

    fn give_server(&self, name: &str, text: &str) {
        let (path, owner) = (self.data.join(name), self.data.metadata().unwrap());
        write_private(&path, text);
        chown(path, Some(owner.uid()), Some(owner.gid())).unwrap();
    }

    fn set(&self, name: &str, value: &str) {
        self.server.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.server.sql("SELECT pg_reload_conf()");
        self.server.wait_for(&format!("SHOW {name}"), value);
    }

    /// Puts fixtures into a file under `~/.postgresql`, which is where the clients run.
    fn give_clients(&self, name: &str, contents: &[&str]) {
        let path = self.home.path().join(".postgresql").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        write_private(&path, &fixtures(contents));
    }

    /// Gives `t` for a session with TLS, `f` for one without, or the client's error.
    fn outcome(&self, mut client: Command, options: &str) -> Result<String, String> {
        let target = format!("{} {options}", self.server.port.conninfo());
        client.env("HOME", self.home.path()).current_dir(self.home.path().join(".postgresql"));
        client.env("SSL_CERT_FILE", "system.crt").env_remove("SSL_CERT_DIR");
        let mut process = Process::spawn(client.args(["-At", "-d", &target, "-c", OWN_TLS]));
        match process.wait() {
            Some(0) => Ok(process.stdout().trim_end().to_owned()),
            _ => Err(process.stderr()),
        }
    }

    fn ours(&self, options: &str) -> Result<String, String> {
        self.outcome(wakeline(&["sql", "--wait", "0"]), options)
    }

    fn psql(&self, options: &str) -> Result<String, String> {
        self.outcome(stock("psql", &self.server.port, &["-X"]), options)
    }

    #[track_caller]
    fn both_use_tls(&self, options: &str) {
        assert_eq!(self.psql(options).as_deref(), Ok("t"), "psql, with {options}");
        assert_eq!(self.ours(options).as_deref(), Ok("t"), "with {options}");
    }

    #[track_caller]
    fn both_refuse(&self, options: &str, our_reason: &str) {
        assert!(self.psql(options).is_err(), "psql, with {options}");
        assert_contains(&self.ours(options).expect_err(options), our_reason);
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_certificate_on_p521_is_used_verified_and_revoked() {
    let scene = Scene::serving(&["p521.crt"], "p521.key");
    scene.both_use_tls("");
    scene.both_refuse("sslrootcert=system", "ca-certificates");
    scene.give_clients("system.crt", &["own.crt", "root.crt"]);
    scene.both_use_tls("sslrootcert=system");
    scene.both_refuse("sslrootcert=system sslmode=disable", "too weak");
    scene.both_refuse("sslrootcert=system host=127.0.0.1", "is not for the host");

    scene.give_clients("root.crt", &["root.crt"]);
    scene.both_use_tls("sslmode=verify-full");
    scene.give_clients("root.crl", &["root-revoking.crl"]);
    scene.both_refuse("sslmode=require", "revoked");
    scene.give_clients("list", &["root.crl"]);
    scene.both_use_tls("sslmode=require sslcrl=list");
    for (lists, reason) in [
        (&["root.crl", "root-revoking.crl"][..], "revoked"),
        (&["root-expired.crl"], "list has expired"),
        (&["intermediate.crl"], "no revocation list"),
    ] {
        scene.give_clients("list", lists);
        scene.both_refuse("sslmode=verify-ca sslcrl=list", reason);
    }

    // The name is the hash of the issuer that `openssl rehash` would give.
    scene.give_clients("lists/dcaaf7f0.r0", &["root.crl"]);
    scene.both_use_tls("sslmode=verify-ca sslcrldir=lists");
    scene.give_clients("lists/dcaaf7f0.r1", &["root-revoking.crl"]);
    scene.both_refuse("sslmode=verify-ca sslcrldir=lists", "revoked");
    assert_contains(&scene.ours("sslcrl=mistyped").unwrap_err(), "mistyped");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_version_1_certificate_is_verified_through_its_intermediate() {
    let scene = Scene::serving(&["version1.crt", "intermediate.crt"], "version1.key");
    scene.both_use_tls("ssl_max_protocol_version=TLSv1.2");
    scene.give_clients("root.crt", &["own.crt"]);
    scene.both_refuse("sslmode=verify-ca", "not signed by a trusted authority");
    scene.give_clients("root.crt", &["root.crt", "intermediate.crt"]);
    scene.both_use_tls("sslmode=verify-full");
    scene.both_refuse("sslmode=verify-full host=other hostaddr=127.0.0.1", "is not for the host");
    scene.give_clients("root.crl", &["root.crl", "intermediate.crl"]);
    scene.both_use_tls("sslmode=verify-full");
    for lists in
        [["root.crl", "intermediate-revoking.crl"], ["root-revoking.crl", "intermediate.crl"]]
    {
        scene.give_clients("root.crl", &lists);
        scene.both_refuse("sslmode=verify-full", "revoked");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_self_signed_server_and_a_client_know_each_other_by_their_usual_files() {
    let scene = Scene::serving(&["own.crt"], "own.key");
    scene.give_clients("root.crt", &["own.crt"]);
    let verified = "sslmode=verify-full hostaddr=127.0.0.1 host=";
    scene.both_use_tls(&format!("{verified}db.example.test"));
    scene.both_refuse(&format!("{verified}a.db.example.test"), "is not for the host");
    scene.give_clients("list", &["own-revoking.crl"]);
    // OpenSSL lets a certificate pass that is on its own list.
    assert_contains(&scene.ours("sslmode=verify-ca sslcrl=list").unwrap_err(), "revoked");

    scene.server.sql("CREATE USER localhost");
    scene.give_server("pg_hba.conf", "host all postgres all trust\nhostssl all all all cert");
    scene.give_server("clients.crt", &fixtures(&["root.crt"]));
    scene.set("ssl_ca_file", "clients.crt");
    scene.both_refuse("user=localhost", "requires a valid client certificate");
    scene.give_clients("postgresql.crt", &["version1.crt", "intermediate.crt"]);
    scene.give_clients("postgresql.key", &["version1.key"]);
    scene.both_use_tls("user=localhost");
    scene.both_refuse("user=localhost sslcertmode=disable", "requires a valid client certificate");
}

#[test]
#[ignore = "needs PostgreSQL 18"]
fn a_key_that_cannot_be_checked_is_no_reason_to_go_on_in_the_clear() {
    let scene = Scene::serving(&["ed448.crt"], "ed448.key");
    assert_contains(&scene.ours("sslmode=prefer").unwrap_err(), "could not set up TLS");
    assert_eq!(scene.ours("sslmode=disable").unwrap(), "f");
}

#[test]
fn grpc_goes_on_in_the_clear_only_with_a_server_that_has_no_tls() {
    let primary = Node::primary();
    let with = |files: &[(&str, &[&str])]| {
        let option = |(key, contents): &(&str, &[&str])| {
            let path = primary.scratch.path().join(key);
            write_private(&path, &fixtures(contents));
            format!("{key}={}", path.display())
        };
        identify(&primary, &files.iter().map(option).collect::<Vec<_>>().join(" "))
    };
    assert_eq!(with(&[("sslrootcert", &["own.crt"])]), ALLOWED);
    assert_eq!(with(&[("sslrootcert", &[])]), ALLOWED);

    let chain = fixtures(&["version1.crt", "intermediate.crt"]);
    write_private(&primary.directory.join("server.crt"), &chain);
    write_private(&primary.directory.join("server.key"), &fixtures(&["version1.key"]));
    primary.set("ssl", "on");
    primary.sql("SELECT pg_reload_conf()");
    assert_eq!(with(&[("sslrootcert", &["root.crt"])]), ALLOWED);
    assert_eq!(with(&[("sslrootcert", &["own.crt"])]), "08001");
    assert_eq!(with(&[("sslrootcert", &[])]), "F0000");
    let lists = ["root.crl", "intermediate-revoking.crl"];
    assert_eq!(with(&[("sslrootcert", &["root.crt"]), ("sslcrl", &lists)]), "08001");
}
