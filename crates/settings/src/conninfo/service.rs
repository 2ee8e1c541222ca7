//! Connection service files. Each service is a `[name]` line, followed by one option on each line.

use std::path::{Path, PathBuf};

use wakeline_types::{Error, Result, SqlState};

use super::ConnInfo;
use super::rules::rule;
use super::syntax::malformed;
use crate::read_text;

/// The options of the service, from the first of `files` that defines it.
pub(super) fn find(name: &str, files: &[PathBuf]) -> Result<ConnInfo> {
    for path in files {
        if let Some(options) = parse(&read_text(path)?, name, path)? {
            return Ok(options);
        }
    }
    let searched: Vec<_> = files.iter().map(|path| format!("\"{}\"", path.display())).collect();
    let detail = match searched.is_empty() {
        true => "There is no service file.".to_owned(),
        false => format!("There is no line [{name}] in {}.", searched.join(" or ")),
    };
    let message = format!("definition of service \"{name}\" not found");
    Err(Error::new(SqlState::UNDEFINED_OBJECT, message)
        .detail(detail)
        .hint("Define it in ~/.pg_service.conf, or in the file that PGSERVICEFILE names."))
}

/// Parses the options of the service `name`, if `text` defines it. The lines of other services are
/// not validated, because they may be meant for other programs.
pub(super) fn parse(text: &str, name: &str, path: &Path) -> Result<Option<ConnInfo>> {
    let is_heading = |line: &str| {
        let heading = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        heading.is_some_and(|(found, _)| found.trim() == name)
    };
    let mut lines = text.lines().map(str::trim).zip(1..);
    if !lines.any(|(line, _)| is_heading(line)) {
        return Ok(None);
    }
    let mut service = ConnInfo::default();
    for (line, number) in lines.take_while(|(line, _)| !line.starts_with('[')) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        add_line(&mut service, line).map_err(|error| {
            let place = format!("in service file \"{}\" line {number}", path.display());
            let located = Error::new(error.code, format!("{}, {place}", error.message));
            match &error.hint {
                Some(hint) => located.hint(hint),
                None => located,
            }
        })?;
    }
    Ok(Some(service))
}

/// A value runs to the end of its line, so quotes and `#` are part of it.
fn add_line(service: &mut ConnInfo, line: &str) -> Result<()> {
    if line.starts_with("ldap") {
        return Err(Error::unsupported("looking options up by LDAP"));
    }
    // The error does not quote the line, because the line may hold a password.
    let syntax_error = || {
        malformed("syntax error")
            .hint("Write one connection option on each line, as in host=localhost.")
    };
    let (written_key, value) = line.split_once('=').ok_or_else(syntax_error)?;
    let key = written_key.trim_end();
    // In `key = value` the spaces are only layout, but in `password= x` the value begins with a
    // space.
    let value = if key == written_key { value } else { value.trim_start() };
    match key {
        "service" => Err(Error::unsupported("a service that names another")),
        _ if rule(key).is_none() => Err(syntax_error()),
        _ if value.contains(char::REPLACEMENT_CHARACTER) => {
            let message = format!("the value of \"{key}\" is not UTF-8");
            Err(Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
                .hint("Save the file as UTF-8."))
        }
        // As in libpq, the first value is used if an option is repeated.
        _ if service.is_given(key) => Ok(()),
        _ => service.insert_checked(key, value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shop(text: &str) -> Result<Option<String>> {
        Ok(parse(text, "shop", Path::new("f"))?.map(|service| service.to_string()))
    }

    #[test]
    fn a_service_is_the_lines_under_its_heading() {
        let text = "junk\n[shops]\nhost=no\n  [shop] # ours\n# why\n\n\thost = h \nport=1\nport=2\n\
            password= 'a#b=c'\n[next]\nuser=no\n[shop]\nuser=late";
        assert_eq!(shop(text).unwrap().unwrap(), r"host=h password=' \'a#b=c\'' port=1");
        assert_eq!(shop("[SHOP]\nhost=h"), Ok(None));
    }

    #[test]
    fn a_faulty_line_is_numbered_and_not_repeated() {
        for (line, code) in [
            ("password secret", "42601"),
            ("secret=1", "42601"),
            ("port=x", "22023"),
            ("service=other", "0A000"),
            ("ldap://directory/secret", "0A000"),
            ("password=secret\u{fffd}", "22021"),
        ] {
            let error = shop(&format!("[shop]\n\n{line}")).unwrap_err();
            assert_eq!(error.code.as_str(), code, "{line}");
            assert!(error.message.ends_with("line 3") && !error.message.contains("secret"));
        }
    }
}
