//! Settings, through files, signals and SQL, and the page that lists them.

use std::fs;

use wakeline_settings::{CONFIG_FILE, Context, Definition, Shape, definitions};

use crate::support::*;

#[test]
fn sighup_applies_the_good_lines_of_an_edited_file_and_logs_the_rest() {
    let mut primary = Node::primary();
    let mut open_session = primary.connect();
    let edited = "\u{feff}wal_keep_size = 2048MB\r\nwork_mem = plenty\r\nmax_connections = 7";
    fs::write(primary.directory.join(CONFIG_FILE), edited).unwrap();
    primary.process().signal(Signal::HUP);
    primary.wait_for("SHOW wal_keep_size", "2GB");
    assert_eq!(open_session.sql("SHOW wal_keep_size; SHOW max_connections"), "2GB\n1000");
    primary.process().wait_for_stderr("postgresql.conf\" line 2");
    primary.process().wait_for_stderr("\"max_connections\" cannot be changed without restarting");
}

#[test]
fn alter_system_survives_a_crash_but_yields_to_the_command_line() {
    let mut primary = Node::primary();
    primary.sql("ALTER SYSTEM SET max_wal_senders = 7");
    primary.sql("ALTER SYSTEM SET work_mem = '1MB'");
    assert_eq!(primary.sqlstate("ALTER SYSTEM SET work_mem = 'plenty'"), "22023");
    assert_eq!(primary.sqlstate("BEGIN; ALTER SYSTEM SET work_mem = '2MB'"), "25001");
    primary.kill();
    primary.start_with(&["-c", "max_wal_senders=8"]);
    assert_eq!(primary.sql("SHOW work_mem; SHOW max_wal_senders"), "1MB\n8");
    primary.sql("ALTER SYSTEM RESET ALL");
    primary.sql("SELECT pg_reload_conf()");
    primary.wait_for("SHOW work_mem", "64MB");
}

#[test]
fn set_follows_its_transaction() {
    let primary = Node::primary();
    let mut session = primary.connect();
    session.sql("SET work_mem = '1MB'");
    session.sql("BEGIN; SET work_mem = '2MB'; ROLLBACK");
    assert_eq!(session.sql("BEGIN; SET LOCAL work_mem = '3MB'; SHOW work_mem; COMMIT"), "3MB");
    let listed = "SELECT setting, unit, context FROM pg_settings WHERE name = 'work_mem'";
    assert_eq!(session.sql(listed), "1024|kB|user");
    session.sql("SET TIME ZONE 'UTC+3'");
    assert_eq!(session.sql("SELECT '2024-01-01 12:00Z'::timestamptz"), "2024-01-01 09:00:00-03");
}

fn reference_row(definition: &Definition) -> String {
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
    let values = match definition.shape() {
        _ if definition.context == Context::Internal => String::new(),
        _ if definition.description().contains("Only the default") => String::new(),
        Shape::Bool => "on, off".to_owned(),
        Shape::Enum(words) => words.join(", "),
        Shape::String => "text".to_owned(),
        Shape::Integer { unit, min, max } => {
            let unit = unit.map(|unit| format!(" {unit}")).unwrap_or_default();
            match max == i64::from(i32::MAX) {
                true => format!("from {min}{unit}"),
                false => format!("{min} to {max}{unit}"),
            }
        }
    };
    let changed_by = match definition.context {
        Context::Internal => "nothing",
        Context::Start => "restart",
        Context::Reload => "reload",
        Context::User => "`SET`",
    };
    let default = definition.default.replace(env!("CARGO_PKG_VERSION"), "VERSION");
    let cells = [code(definition.name), code(&default), values, changed_by.to_owned()];
    format!("| {} | {} |\n", cells.join(" | "), definition.description())
}

#[test]
fn the_documentation_lists_every_setting_as_it_is() {
    const HEADER: &str =
        "| Name | Default | Values | Changed by | Meaning |\n|---|---|---|---|---|\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    let page = fs::read_to_string(path).unwrap();
    let (prose, _) = page.split_once(HEADER).unwrap();
    let rows: String = definitions().iter().map(reference_row).collect();
    let expected = format!("{prose}{HEADER}{rows}");
    if std::env::var_os("REWRITE_DOCS").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(page == expected, "run this test with REWRITE_DOCS=1 to update {path}");
    }
}
