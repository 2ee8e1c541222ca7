//! The extended query protocol, message by message.

use bytes::{Buf, BufMut};

use crate::support::*;

fn parse(link: &mut Connection, name: &str, query: &str) {
    link.send(b'P', format!("{name}\0{query}\0\0\0").as_bytes());
}

/// `format` is that of the parameters and the results alike.
fn bind(link: &mut Connection, portal: &str, statement: &str, format: u8, values: &[&[u8]]) {
    let mut body = format!("{portal}\0{statement}\0").into_bytes();
    body.extend([0, 1, 0, format]);
    body.put_u16(values.len() as u16);
    for value in values {
        body.put_u32(value.len() as u32);
        body.put_slice(value);
    }
    body.extend([0, 1, 0, format]);
    link.send(b'B', &body);
}

fn execute(link: &mut Connection, portal: &str, limit: u32) {
    link.send(b'E', &[portal.as_bytes(), b"\0", &limit.to_be_bytes()].concat());
}

fn run(link: &mut Connection, query: &str, values: &[&[u8]]) {
    parse(link, "", query);
    bind(link, "", "", 0, values);
    execute(link, "", 0);
}

fn sync(link: &mut Connection) -> Answer {
    link.send(b'S', b"");
    link.answer()
}

#[test]
fn parameters_take_their_types_from_their_uses() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    parse(link, "", "SELECT $4, id FROM notes WHERE id IN ($1, 2) AND $2 LIMIT $3");
    link.send(b'D', b"S\0");
    link.send(b'H', b"");
    assert_eq!(link.receive(), Some((b'1', vec![])));
    let types = [23u32, 16, 20, 25].map(u32::to_be_bytes).concat();
    assert_eq!(link.receive(), Some((b't', [&[0, 4], &types[..]].concat())));
    assert_eq!(sync(link).columns, ["?column?:25", "id:23"]);
    run(link, "CREATE TABLE t AS SELECT 1 AS n UNION SELECT $1", &[b"2"]);
    assert_eq!(sync(link).tags, ["SELECT 2"]);
}

#[test]
fn a_pipeline_is_one_transaction_and_is_void_after_an_error() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    parse(link, "put", "INSERT INTO notes VALUES ($1, 'piped')");
    for (ids, tags, stored) in [(["1", "1", "2"], 1, ""), (["1", "2", "3"], 3, "1\n2\n3")] {
        for id in ids {
            bind(link, "", "put", 0, &[id.as_bytes()]);
            execute(link, "", 0);
        }
        assert_eq!(sync(link).tags.len(), tags);
        assert_eq!(primary.sql("SELECT id FROM notes"), stored);
    }
    run(link, "SELECT 1", &[]);
    run(link, "VACUUM", &[]);
    assert_eq!(sync(link).failure(), "ERROR 25001");
}

#[test]
fn two_portals_of_one_join_can_be_read_by_turns() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    link.sql("INSERT INTO notes SELECT generate_series(1, 9), 'n'");
    link.sql("BEGIN");
    let join =
        "SELECT b.id FROM notes a JOIN notes b ON b.id BETWEEN a.id AND a.id + 1 WHERE a.id = $1";
    parse(link, "pair", join);
    for (portal, id) in [("unplanned", b"1"), ("low", b"3"), ("high", b"7")] {
        bind(link, portal, "pair", 0, &[id]);
    }
    ["low", "high", "low", "high"].into_iter().for_each(|portal| execute(link, portal, 1));
    assert_eq!(sync(link).text(), "3\n7\n4\n8");
}

#[test]
fn a_suspended_portal_keeps_its_view_until_its_transaction_ends() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    primary.sql("INSERT INTO notes VALUES (1, 'a'), (2, 'b'), (3, 'c')");
    link.sql("BEGIN");
    parse(link, "", "SELECT id FROM notes WHERE id IN (1, 2, 3, 4)");
    bind(link, "page", "", 0, &[]);
    execute(link, "page", 1);
    assert_eq!(sync(link).text(), "1");
    primary.sql("DELETE FROM notes WHERE id = 2");
    link.sql("DELETE FROM notes WHERE id = 3; INSERT INTO notes VALUES (4, 'd')");
    execute(link, "page", 9);
    assert_eq!(sync(link).text(), "2\n3");
    link.sql("COMMIT");
    execute(link, "page", 1);
    assert_eq!(sync(link).failure(), "ERROR 34000");

    parse(link, "", "DELETE FROM notes RETURNING id");
    bind(link, "", "", 0, &[]);
    execute(link, "", 1);
    assert_eq!(sync(link).text(), "1");
    assert_eq!(primary.sql("SELECT count(*) FROM notes"), "0");
}

#[test]
fn a_bad_step_gets_its_error_and_the_session_goes_on() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    for (query, values, code) in [
        ("SELECT 1; SELECT 2", &[][..], "42601"),
        ("SELECT $1::int", &[], "08P01"),
        ("SELECT $1::int", &[&b"one"[..]], "22P02"),
        ("SELECT $1::text", &[b"a\0b"], "22021"),
        ("SELECT $65536", &[], "42P02"),
        ("FETCH nothing", &[], "34000"),
    ] {
        run(link, query, values);
        assert_eq!(sync(link).failure(), format!("ERROR {code}"), "{query}");
    }
    parse(link, "itself", "EXECUTE itself");
    run(link, "EXECUTE itself", &[]);
    assert_eq!(sync(link).failure(), "ERROR 0A000");
    parse(link, "", "FETCH itself");
    bind(link, "itself", "", 0, &[]);
    execute(link, "itself", 0);
    assert_eq!(sync(link).failure(), "ERROR 55000");
    assert_eq!(link.sql("SELECT 1"), "1");
}

#[test]
fn parameters_and_results_can_be_binary() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    parse(link, "next", "SELECT $1 + 1");
    bind(link, "", "next", 1, &[&41i32.to_be_bytes()]);
    execute(link, "", 0);
    assert_eq!(sync(link).text().as_bytes(), 42i32.to_be_bytes());
    bind(link, "", "next", 1, &[b"abcde"]);
    assert_eq!(sync(link).failure(), "ERROR 22P03");
}

#[test]
fn a_column_says_where_it_comes_from() {
    let primary = Node::primary();
    let link = &mut primary.connect();
    link.sql("CREATE TABLE t (id int, v varchar(5))");
    link.submit("SELECT v, id + 1 AS n, v::char(2) FROM notes JOIN (TABLE t) s USING (id)");
    let (_, body) = link.receive().unwrap();
    let origins = body[2..].chunks(20).map(|column| {
        let (mut source, mut modifier) = (&column[2..], &column[14..]);
        (source.get_u32() != 0, source.get_u16(), modifier.get_i32())
    });
    assert_eq!(origins.collect::<Vec<_>>(), [(true, 2, 9), (false, 0, -1), (false, 0, 6)]);
}

#[test]
fn errors_carry_the_fields_that_drivers_act_on() {
    let node = Node::primary();
    let mut link = node.connect();
    let error_of = |link: &mut Connection| {
        link.send(b'S', b"");
        let mut messages = std::iter::from_fn(|| link.receive());
        let (_, body) = messages.find(|(tag, _)| *tag == b'E').unwrap();
        link.answer();
        String::from_utf8(body).unwrap()
    };
    run(&mut link, "INSERT INTO notes VALUES (NULL, 'x')", &[]);
    assert_contains(&error_of(&mut link), "\0spublic\0tnotes\0cid\0");

    parse(&mut link, "all", "SELECT * FROM notes");
    sync(&mut link);
    link.sql("ALTER TABLE notes ADD more int");
    bind(&mut link, "", "all", 0, &[]);
    execute(&mut link, "", 0);
    assert_contains(&error_of(&mut link), "\0RRevalidateCachedQuery\0");
}
