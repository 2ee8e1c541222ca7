//! Finds the password for an outgoing connection.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{env, fmt};

use wakeline_settings::ConnInfo;
use wakeline_types::{Error, SqlState};

const FILE_BYTES_MAX: u64 = 4 << 20;

#[derive(Clone, PartialEq, Eq)]
pub struct Password(Vec<u8>);

impl Password {
    pub(crate) fn new(bytes: &[u8]) -> Password {
        Password(bytes.to_vec())
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

/// The password for one server: the password in its connection options, or else the password on the
/// first matching line of the password file.
pub fn password(server: &ConnInfo) -> Option<Password> {
    if let Some(given) = server.password() {
        return Some(Password::new(given));
    }
    if let Some(warning) = password_file_warning(server) {
        tracing::warn!("{warning}");
        return None;
    }
    let mut bytes = Vec::new();
    File::open(password_file(server)?).ok()?.take(FILE_BYTES_MAX).read_to_end(&mut bytes).ok()?;
    find(&bytes, server)
}

/// If `error` rejects a password that came from the password file, adds a detail that names the
/// file. The user could not otherwise tell where the password came from.
pub(crate) fn blame_password_file(server: &ConnInfo, error: Error) -> Error {
    if error.code != SqlState::INVALID_PASSWORD || server.password().is_some() {
        return error;
    }
    let Some((found, path)) = password(server).zip(password_file(server)) else { return error };
    let error = error.detail(format!("The password came from the file \"{}\".", path.display()));
    match found.expose().last() {
        Some(b' ' | b'\t') => error.hint("Spaces at the end of its line are part of the password."),
        _ => error,
    }
}

fn password_file(server: &ConnInfo) -> Option<PathBuf> {
    server.get("passfile").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".pgpass")))
}

/// Says why the password file is ignored, if there is one that would otherwise be consulted.
pub fn password_file_warning(server: &ConnInfo) -> Option<String> {
    let path = password_file(server).filter(|_| server.password().is_none())?;
    let metadata = path.metadata().ok()?;
    let is_private = metadata.is_file() && metadata.permissions().mode() & 0o077 == 0;
    (!is_private).then(|| {
        format!(
            "password file \"{}\" is ignored: it must be a plain file of mode 0600",
            path.display()
        )
    })
}

/// Lines are `host:port:database:user:password`, where `*` matches anything.
fn find(file: &[u8], server: &ConnInfo) -> Option<Password> {
    let physical = matches!(server.get("replication"), Some("true" | "on" | "yes" | "1"));
    let database = if physical { "replication" } else { server.database() };
    let port = server.port().to_string();
    let wanted = [server.host_name(), &port, database, server.user()];
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let lines = file.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.starts_with(b"#"));
    let mut matching = lines.filter_map(|mut line| {
        for wanted in wanted {
            let (text, rest) = field(line);
            if !line.starts_with(b"*:") && text != wanted.as_bytes() {
                return None;
            }
            line = rest?;
        }
        Some(field(line).0)
    });
    matching.next().filter(|found| !found.is_empty()).map(Password)
}

/// Splits off the first field of a line. Returns the unescaped field, and the rest of the line if a
/// colon follows the field.
fn field(mut line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut text = Vec::new();
    loop {
        match line {
            [] => return (text, None),
            [b':', rest @ ..] => return (text, Some(rest)),
            [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                text.push(*byte);
                line = rest;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let file = "\u{feff}# *:*:*:*:no\r\nshort:1\r\n\\:\\:1:*:*:ann:a\\:b\\\\:c\r\n\
            h:*:replication:*:copy\n\\*:*:*:*:star\nh:5432:bob:bob:mine\nh:*:*:*:any";
        for (server, expected) in [
            ("host=::1 user=ann", Some(r"a:b\")),
            ("host=h user=bob replication=true", Some("copy")),
            ("host=h hostaddr=127.0.0.1 user=bob", Some("mine")),
            ("host=h user=bob port=1", Some("any")),
            ("host=short port=1", None),
        ] {
            let found = find(file.as_bytes(), &server.parse().unwrap());
            assert_eq!(found.as_ref().map(Password::expose), expected.map(str::as_bytes));
        }
    }

    #[test]
    fn a_file_that_others_can_read_is_ignored() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(file.path(), "*:*:*:*:secret").unwrap();
        let server = format!("passfile={}", file.path().display()).parse().unwrap();
        assert!(password(&server).is_some());
        fs::set_permissions(file.path(), fs::Permissions::from_mode(0o640)).unwrap();
        assert!(password(&server).is_none() && password_file_warning(&server).is_some());
    }
}
