//! Which letters have a case, in a database whose locale is `C.UTF-8`. The answers are PostgreSQL's.

use crate::harness::{Client, Node};

fn in_unicode_database(node: &Node) -> Client {
    let mut first = node.connect();
    first.run("CREATE DATABASE wide TEMPLATE template0 LOCALE 'C.UTF-8'");
    let id = first.ask("SELECT oid FROM pg_database WHERE datname = 'wide'");
    let mut client = node.connect_to(Some(wakeline_types::Oid(id.parse().unwrap())));
    client.run(
        r#"CREATE DOMAIN code AS text COLLATE "C";
           CREATE TABLE t (plain text, c text COLLATE "C", d code, n name);
           INSERT INTO t VALUES ('É', 'É', 'É', 'É');
           CREATE VIEW v AS SELECT c || '' AS c, plain COLLATE "C" AS p FROM t"#,
    );
    client
}

#[test]
fn under_the_collation_c_only_ascii_letters_have_a_case() {
    let node = Node::start();
    let mut client = in_unicode_database(&node);
    for (query, answer) in [
        ("SELECT lower(plain), lower(c), lower(d), lower(n) FROM t", "é | É | É | É"),
        (r#"SELECT lower(plain COLLATE "C"), lower(c COLLATE "default") FROM t"#, "É | é"),
        (r#"SELECT lower(plain) COLLATE "C", upper(lower(plain) || c) FROM t"#, "é | éÉ"),
        ("SELECT lower(plain::code), lower(length(c) || plain) FROM t", "É | 1é"),
        ("SELECT lower(CASE c WHEN c THEN plain END) FROM t", "é"),
        ("SELECT lower(string_agg(plain, '' ORDER BY c)), lower(max(c)) FROM t", "é | É"),
        ("SELECT c ILIKE 'é', c ~* 'é', c ILIKE ANY ('{é}'), plain ~* 'é' FROM t", "f | f | f | t"),
        ("SELECT lower(c), lower(p) FROM v", "É | É"),
        ("SELECT lower(c) FROM (SELECT plain AS c FROM t UNION SELECT c FROM t) s", "É"),
        ("SELECT lower((SELECT c FROM t)), (SELECT lower(c)) FROM t", "É | É"),
        ("SELECT lower(c) FROM t GROUP BY lower(c)", "É"),
    ] {
        assert_eq!(client.ask(query), answer, "{query}");
    }
}

#[test]
fn an_index_keeps_the_collation_of_its_expression() {
    let node = Node::start();
    let mut client = in_unicode_database(&node);
    client.run("CREATE UNIQUE INDEX ON t (lower(c)); CREATE UNIQUE INDEX ON t (lower(plain))");
    client.run("INSERT INTO t (c) VALUES ('é')");
    assert_eq!(client.ask("INSERT INTO t (plain) VALUES ('é')"), "23505");
    assert_eq!(client.ask("SELECT c FROM t WHERE lower(c) = 'é'"), "é");
}
