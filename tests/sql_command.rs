//! `wakeline sql`.

use crate::support::*;

#[test]
fn results_are_aligned_unless_a_script_asks_otherwise() {
    let primary = Node::primary();
    let insert = "INSERT INTO notes VALUES (1, 'one'), (200, NULL)";
    let select = "SELECT * FROM notes ORDER BY id";
    let aligned =
        Process::spawn(&mut primary.client("sql", &["-c", insert, "-c", select])).succeeds();
    assert_eq!(
        aligned,
        "INSERT 0 2\n id  | body \n-----+------\n   1 | one\n 200 | \n(2 rows)\n\n"
    );
    let plain = Process::spawn(&mut primary.client("sql", &["-At", "-c", select])).succeeds();
    assert_eq!(plain, "1|one\n200|\n");
}

#[test]
fn a_script_commits_statement_by_statement_and_stops_at_the_line_at_fault() {
    let primary = Node::primary();
    let script = "\u{feff}INSERT INTO notes VALUES (1, 'a;b'); -- one;\r\nVACUUM;\r\n\r\n\
        INSERT INTO notes\r\n  VALUES (2, 'b') oops;\r\nINSERT INTO notes VALUES (3, 'c');";
    let error =
        Process::spawn_with_input(&mut primary.client("sql", &[]), script.as_bytes()).fails_with(1);
    assert_contains(&error, "(42601)");
    assert_contains(&error, "standard input, line 5");
    assert_eq!(primary.sql("SELECT * FROM notes"), "1|a;b");
}

#[test]
fn an_error_comes_with_its_detail() {
    let primary = Node::primary();
    let twice = "INSERT INTO notes VALUES (1, 'a'), (1, 'b')";
    let error = Process::spawn(&mut primary.client("sql", &["-c", twice])).fails_with(1);
    assert_contains(&error, "(23505)\nDETAIL:  Key (id)=(1) already exists.");
}

#[test]
fn it_waits_for_a_server_that_is_starting_but_not_for_ever() {
    let mut primary = Node::vacant();
    let mut impatient = Process::spawn(&mut primary.client("sql", &["--wait=0", "-c", "SELECT 1"]));
    assert_contains(&impatient.fails_with(3), &primary.port.to_string());

    let flags = ["--wait=60", "-At", "-c", "SELECT 1"];
    let mut patient = Process::spawn(&mut primary.client("sql", &flags));
    patient.wait_for_stderr("Waiting");
    primary.launch(&[]);
    assert_eq!(patient.succeeds(), "1\n");
}

#[test]
fn ctrl_c_cancels_the_statement_on_the_server() {
    let primary = Node::primary();
    let slow = "INSERT INTO notes VALUES (1, 'undone'); SELECT pg_sleep(600)";
    let mut client = Process::spawn(&mut primary.client("sql", &["-c", slow]));
    primary.wait_for("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'", "1");
    client.signal(Signal::INT);
    assert_contains(&client.fails_with(130), "57014");
    assert_eq!(primary.ids(), "");
}

#[test]
fn a_reader_that_leaves_early_causes_no_message() {
    let primary = Node::primary();
    let many = "SELECT * FROM generate_series(1, 100000)";
    let (mut client, pipe) = Process::spawn_piped(&mut primary.client("sql", &["-A", "-c", many]));
    drop(pipe);
    assert_eq!(client.fails_with(141), "");
}

#[test]
fn of_several_hosts_it_takes_the_first_that_has_the_wanted_role() {
    let primary = Node::primary();
    let (standby, absent) = (primary.standby(), Node::vacant());
    let ask = |nodes: &[&Node], wanted: &str| {
        let hosts = format!("{}?target_session_attrs={wanted}", all_hosts(nodes));
        let query = "SELECT pg_is_in_recovery()";
        Process::spawn(&mut wakeline(&["sql", "-d", &hosts, "--wait=0", "-At", "-c", query]))
    };
    for (nodes, wanted, in_recovery) in [
        ([&absent, &standby, &primary], "any", "t\n"),
        ([&absent, &standby, &primary], "read-write", "f\n"),
        ([&absent, &primary, &standby], "prefer-standby", "t\n"),
        ([&absent, &absent, &primary], "prefer-standby", "f\n"),
    ] {
        assert_eq!(ask(&nodes, wanted).succeeds(), in_recovery, "{wanted}");
    }
    assert_contains(&ask(&[&absent, &standby], "primary").fails_with(3), "is a standby");
}
