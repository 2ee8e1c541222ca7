//! Settings, through files, signals and SQL, and the page that lists them.

use std::fs;

use wakeline_settings::{CONFIG_FILE, Context, Definition, Shape, definitions};

use crate::support::*;

#[test]
fn a_slow_statement_is_logged_on_one_line_and_a_quick_one_is_not() {
    let mut primary = Node::primary();
    let mut session = primary.connect();
    session.sql("SET log_min_duration_statement = '1min'");
    session.sql("SELECT 'quick'");
    session.sql("SET log_min_duration_statement = '20ms'");
    session.sql("SELECT pg_sleep(0.03),\n'slow'");
    primary.process().wait_for_stderr(r"SELECT pg_sleep(0.03),\n'slow'");
    assert!(!primary.process().stderr().contains("quick"));
}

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

#[test]
fn a_role_begins_its_sessions_with_its_own_settings() {
    let mut primary = Node::primary();
    primary.sql("CREATE ROLE ann LOGIN; ALTER ROLE ann SET log_statement = 'all'");
    let mut ann = primary.connect_with(&[("user", "ann")]);
    ann.sql("ALTER ROLE ann SET work_mem = '1MB'; ALTER USER ann SET Work_Mem TO '2MB'");
    ann.sql("ALTER ROLE CURRENT_USER SET client_encoding = 'latin1'");
    ann.sql("BEGIN; ALTER ROLE ann RESET work_mem; ROLLBACK");
    for (statement, code) in [
        ("ALTER ROLE postgres SET work_mem = '1MB'", "42501"),
        ("ALTER ROLE ann RESET log_statement", "42501"),
        ("ALTER ROLE ann SET work_mem = 'plenty'", "22023"),
        ("ALTER ROLE ann SET shared_buffers = '1GB'", "55P02"),
        ("ALTER ROLE ann IN DATABASE postgres SET jit = off", "0A000"),
        ("ALTER ROLE ALL SET jit = off", "0A000"),
    ] {
        assert_eq!(ann.sqlstate(statement), code, "{statement}");
    }
    primary.kill();
    primary.start();
    let listed = "SELECT rolconfig, useconfig = rolconfig FROM pg_roles JOIN pg_user ON usename = rolname WHERE rolname = 'ann'";
    assert_eq!(primary.sql(listed), "{log_statement=all,work_mem=2MB,client_encoding=latin1}|t");
    let mut ann = primary.connect_with(&[("user", "ann")]);
    assert_eq!(ann.parameters["client_encoding"], "LATIN1");
    assert_eq!(ann.sql("SET work_mem = '3MB'; RESET work_mem; SHOW work_mem"), "2MB");
    let mut choosy = primary.connect_with(&[("user", "ann"), ("work_mem", "4MB")]);
    assert_eq!(choosy.sql("SHOW work_mem"), "4MB");

    ann.sql("ALTER ROLE ann RESET ALL; ALTER ROLE ann SET idle_session_timeout = 50");
    assert_eq!(primary.sql(listed), "{log_statement=all,idle_session_timeout=50}|t");
    assert_eq!(primary.connect_with(&[("user", "ann")]).answer().failure(), "FATAL 57P05");
}

#[test]
fn tuning_is_checked_and_shown_and_refused_where_it_could_change_a_result() {
    let primary = Node::primary();
    let mut session = primary.connect_with(&[("options", "-c jit=false -c log_disconnections=on")]);
    session
        .sql("SET random_page_cost = 1.1; SET effective_cache_size = 100; SET enable_seqscan = f");
    let shown = "SHOW random_page_cost; SHOW effective_cache_size; SHOW jit; SHOW temp_buffers";
    assert_eq!(session.sql(shown), "1.1\n800kB\noff\n8MB");
    let listed = "SELECT setting, unit, reset_val FROM pg_settings WHERE name LIKE 'effective%'";
    assert_eq!(session.sql(listed), "100|8kB|524288");
    assert_eq!(session.sql("RESET enable_seqscan; SELECT current_setting('enable_seqscan')"), "on");
    assert_eq!(session.sql("SELECT set_config('vacuum_cost_delay', '1.5', true)"), "1500us");
    primary.set("shared_buffers", "1GB");

    session.sql(
        "SET array_nulls = true; SET log_statement = 'all'; CREATE ROLE ann LOGIN; SET ROLE ann",
    );
    for (statement, code) in [
        ("SET random_page_cost = -1", "22023"),
        ("SET plan_cache_mode = sometimes", "22023"),
        ("SET enable_everything = on", "42704"),
        ("SET shared_buffers = '1GB'", "55P02"),
        ("SET log_checkpoints = on", "55P02"),
        ("SET log_disconnections = on", "55P02"),
        ("SET log_statement = 'all'", "42501"),
        ("SHOW shared_preload_libraries", "42501"),
        ("SET array_nulls = off", "0A000"),
        ("SET timezone_abbreviations = 'India'", "0A000"),
        ("SET lc_numeric = 'de_DE.UTF-8'", "0A000"),
    ] {
        assert_eq!(session.sqlstate(statement), code, "{statement}");
    }
    let as_ann = Connection::open(&primary.port, &[("user", "ann"), ("log_statement", "none")]);
    assert_eq!(as_ann.unwrap_err().code, "42501");
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn tuning_takes_and_shows_the_values_that_postgresql_does() {
    let (primary, oracle) = (Node::primary(), PostgreSql::start());
    let (mut ours, mut theirs) = (primary.connect(), Connection::open(&oracle.port, &[]).unwrap());
    let mut compared = 0;
    // Strings name things of the machine. The names left out would disturb the oracle.
    let tuning = "SELECT name, boot_val, min_val, max_val, enumvals[1] FROM pg_settings \
        WHERE vartype <> 'string' AND context <> 'internal' AND name NOT IN ('max_stack_depth', 'ssl_max_protocol_version')";
    for row in theirs.query(tuning).rows {
        let name = row[0].as_deref().unwrap();
        let is_ours = definitions().iter().any(|ours| ours.name == name);
        if is_ours
            || name.starts_with("transaction_")
            || ours.query(&format!("SHOW {name}")).error.is_some()
        {
            continue;
        }
        for value in row[1..].iter().flatten().map(String::as_str).chain(["-7", "nonsense"]) {
            let trial = format!("SELECT set_config('{name}', '{value}', true)");
            let outcome = |answer: Answer| {
                answer.error.as_ref().map_or(answer.text(), |error| error.code.clone())
            };
            let here = outcome(ours.query(&trial));
            assert!(
                here == "0A000" || here == outcome(theirs.query(&trial)),
                "{trial} gave {here}"
            );
        }
        compared += 1;
    }
    assert!(compared > 200, "{compared}");
}

/// The seconds until the kernel next probes the connection that the server on `port` has with
/// `client`. The kernel lists them in hundredths, after a 2 for the keepalive timer.
fn seconds_to_probe(port: &Port, client: u16) -> Option<u64> {
    let ends = format!(":{:04X} 0100007F:{client:04X} ", port.number);
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    let timer = sockets.lines().find(|line| line.contains(&ends))?.split_whitespace().nth(5)?;
    Some(u64::from_str_radix(timer.strip_prefix("02:")?, 16).unwrap() / 100)
}

#[test]
fn keepalives_follow_the_file_on_every_connection_and_then_the_session() {
    let primary = Node::primary();
    let probed_within = |client: u16, range: std::ops::RangeInclusive<u64>| {
        eventually("the keepalive timer", || match seconds_to_probe(&primary.port, client) {
            Some(seconds) if range.contains(&seconds) => Ok(()),
            other => Err(other),
        });
    };
    primary.set("tcp_keepalives_idle", "500");
    // It has not yet said which protocol it speaks.
    let silent = std::net::TcpStream::connect(("127.0.0.1", primary.port.number)).unwrap();
    probed_within(silent.local_addr().unwrap().port(), 400..=500);

    let mut session = primary.connect();
    let own_port = "SELECT client_port FROM pg_stat_activity WHERE pid = pg_backend_pid()";
    let client = session.sql(own_port).parse().unwrap();
    assert_eq!(session.sql("SET tcp_keepalives_idle = '20min'; SHOW tcp_keepalives_idle"), "1200");
    probed_within(client, 1100..=1200);
    session.sql("RESET tcp_keepalives_idle");
    probed_within(client, 400..=500);
    let system_count = fs::read_to_string("/proc/sys/net/ipv4/tcp_keepalive_probes").unwrap();
    assert_eq!(session.sql("SHOW tcp_keepalives_count"), system_count.trim());
}

fn reference_row(definition: &Definition) -> String {
    let code = |text: &str| if text.is_empty() { String::new() } else { format!("`{text}`") };
    let values = match definition.shape() {
        _ if definition.context == Context::Internal => String::new(),
        _ if definition.description().contains("Only the default") => String::new(),
        Shape::Bool => "on, off".to_owned(),
        Shape::Enum(words) => words.join(", "),
        Shape::String => "text".to_owned(),
        Shape::Real { min, max, .. } => format!("{min} to {max}"),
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
        Context::Connect => "a superuser's start-up",
        Context::Superuser => "a superuser's `SET`",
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
