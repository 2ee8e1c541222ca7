//! `COPY` in each format, and with each kind of bad data.

use crate::support::*;

/// Sends `data` a byte at a time, so that messages end at every possible place.
fn load(link: &mut Connection, statement: &str, data: &[u8]) -> Answer {
    assert!(link.query(statement).copying, "{statement}");
    data.chunks(1).for_each(|byte| link.send(b'd', byte));
    link.send(b'c', b"");
    link.answer()
}

fn unload(link: &mut Connection, statement: &str) -> Vec<u8> {
    assert!(link.query(statement).copying, "{statement}");
    let pieces = std::iter::from_fn(|| link.receive().filter(|(tag, _)| *tag == b'd'));
    let data = pieces.flat_map(|(_, piece)| piece).collect();
    assert!(link.answer().error.is_none());
    data
}

#[test]
fn what_is_copied_out_copies_back_in_the_same() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    link.sql(
        r#"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES
           (1, NULL), (2, ''), (3, '\N'), (4, E'a\tb\r\n\\.\nc'), (5, '"é",;|'), (6, '\')"#,
    );
    let rows = link.sql("TABLE t");
    for options in [
        "",
        "(FORMAT binary)",
        "(DELIMITER '|', NULL 'none', HEADER)",
        "CSV HEADER",
        r"WITH CSV DELIMITER AS ';' QUOTE '''' ESCAPE '\'",
    ] {
        let data = unload(link, &format!("COPY t TO STDOUT {options}"));
        link.sql("TRUNCATE t");
        assert_eq!(load(link, &format!("COPY t FROM STDIN {options}"), &data).tags, ["COPY 6"]);
        assert_eq!(link.sql("TABLE t"), rows, "{options}");
    }
    let first = "COPY (SELECT * FROM t WHERE id < 4) TO STDOUT";
    assert_eq!(unload(link, first), b"1\t\\N\n2\t\n3\t\\\\N\n");
    assert_eq!(
        unload(link, &format!("{first} CSV FORCE QUOTE id")),
        b"\"1\",\n\"2\",\"\"\n\"3\",\\N\n"
    );
}

#[test]
fn a_load_takes_files_as_people_have_them() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    link.sql("CREATE TABLE t (id serial, a text, b text)");
    let csv = "\u{feff}a,b\r\n,\"\"\n\"x\r\ny\",z";
    let options = "(FORMAT csv, HEADER match, FORCE_NOT_NULL (a), FORCE_NULL *)";
    load(link, &format!("COPY t (a, b) FROM STDIN {options}"), csv.as_bytes());
    load(link, "COPY t (b) FROM STDIN", b"\\101\\x42\\q\r\\.\rignored");
    assert_eq!(link.sql("TABLE t"), "1||null\n2|x\r\ny|z\n3|null|ABq");
}

#[test]
fn a_bad_load_names_its_line_and_leaves_nothing() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    link.sql("CREATE TABLE t (id int PRIMARY KEY, v varchar(3))");
    let binary = |rows: &[u8]| [b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0", rows].concat();
    for (options, data, code, place) in [
        ("", &b"1\ta\nx\tb\n"[..], "22P02", "line 2, column id"),
        ("", b"1\ta\n2\n", "22P04", "line 2"),
        ("", b"1\ta\tb\n", "22P04", "line 1"),
        ("", b"1\ta\n2\tb\rc\n", "22P04", "line 2"),
        ("", b"1\t\\0\n", "22021", "line 1"),
        ("", b"1\tlong\n", "22001", "line 1"),
        ("CSV", b"1,\"a\nb\"\n1,c\n", "23505", "line 3"),
        ("CSV", b"1,a\n2,\"b\n3,c\n", "22P04", "line 2"),
        ("CSV", b"1,a\r\n\r\n", "22P04", "line 2"),
        ("CSV", b"\xff\xfe1\0,\0a\0", "22021", "line 1"),
        ("BINARY", b"1,a\n", "22P04", "line 1"),
        ("BINARY", &binary(b"\0\x02\x7f\xff\xff\xff"), "54000", "line 1"),
        ("BINARY", &binary(b"\0\x02\0\0\0\x04ab"), "22P04", "line 1"),
    ] {
        let error = load(link, &format!("COPY t FROM STDIN {options}"), data).error.unwrap();
        assert_eq!(error.code, code, "{}", data.escape_ascii());
        assert_contains(&error.text, &format!("COPY t, {place}"));
    }
    for (data, cause) in [(&b"1;a\n"[..], "DELIMITER ';'"), (b"1,a\n \n", "blank")] {
        assert_contains(&load(link, "COPY t FROM STDIN CSV", data).error.unwrap().text, cause);
    }
    assert!(link.query("COPY t FROM STDIN").copying);
    link.send(b'd', b"1\ta\n");
    link.send(b'f', b"changed my mind\0");
    assert_eq!(link.answer().failure(), "ERROR 57014");
    assert!(link.query("COPY t FROM STDIN").copying);
    Connection::cancel(&primary.port, &link.key);
    assert_eq!(link.answer().failure(), "ERROR 57014");
    assert_eq!(link.sql("SELECT count(*) FROM t"), "0");

    for (statement, code) in [
        ("COPY t FROM 'rows.csv'", "0A000"),
        ("COPY t FROM STDIN WHERE id > 1", "0A000"),
        ("COPY t FROM STDIN (QUOTE '*')", "0A000"),
        ("COPY t FROM STDIN (FORMAT json)", "22023"),
        ("COPY t FROM STDIN (DELIMITER 'n')", "22023"),
        ("COPY t FROM STDIN (HEADER, HEADER)", "42601"),
        ("COPY t (id, id) TO STDOUT", "42701"),
        ("COPY (DELETE FROM t) TO STDOUT", "0A000"),
    ] {
        assert_eq!(link.sqlstate(statement), code, "{statement}");
    }
}

#[test]
#[ignore = "needs PostgreSQL 18: use tests/run"]
fn arrays_of_any_shape_are_copied_in_and_out_as_by_postgresql() {
    let (postgresql, primary) = (PostgreSql::start(), Node::primary());
    let theirs = &mut Connection::open(&postgresql.port, &[]).unwrap();
    let ours = &mut primary.connect();
    let create = "CREATE TABLE grids (numbers int[], words text[])";
    ours.sql(create);
    theirs.sql(create);
    theirs.sql(
        r#"INSERT INTO grids VALUES ('{{1,2},{3,NULL}}', '[0:0][-1:0]={{"a,b","\\"}}'),
           ('[5:6]={1,2}', '{{{{{{x}}}}}}'), ('{}', NULL)"#,
    );
    for format in ["text", "csv", "binary"] {
        let out = format!("COPY grids TO STDOUT (FORMAT {format})");
        let data = unload(theirs, &out);
        ours.sql("TRUNCATE grids");
        let loaded = load(ours, &format!("COPY grids FROM STDIN (FORMAT {format})"), &data);
        assert_eq!(loaded.tags, ["COPY 3"]);
        assert_eq!(unload(ours, &out), data, "{format}");
        assert_eq!(ours.sql("TABLE grids"), theirs.sql("TABLE grids"), "{format}");
    }
}
