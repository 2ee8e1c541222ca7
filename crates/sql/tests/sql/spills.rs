//! A query gives the same rows whether or not they fit in `work_mem`.

use crate::harness::{Client, Node};

const TABLE: &str = "
    CREATE TABLE t AS
    SELECT g AS id, nullif(g * 7919 % 3001, 5) AS many, g % 3 AS few, md5(g::text) AS word,
           (g % 11)::numeric / 4 AS amount, ARRAY[g, g % 5] AS list
    FROM generate_series(1, 6000) g";

fn answers_in_much_and_in_little_memory(client: &mut Client, query: &str) -> [String; 2] {
    ["64MB", "64kB"].map(|size| {
        client.run(&format!("SET work_mem = '{size}'"));
        let transcript = client.transcript(query);
        assert_eq!(transcript.error, None, "{query}");
        format!("{:?}", transcript.rows)
    })
}

#[test]
fn every_operator_that_holds_rows_spills_them() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TABLE);
    client.run("CREATE INDEX ON t (few)");
    for query in [
        "SELECT * FROM t ORDER BY many DESC, word",
        "SELECT id FROM t ORDER BY few",
        "SELECT id FROM t ORDER BY word OFFSET 3000 LIMIT 700",
        "SELECT id, repeat(word, 30) AS long FROM t ORDER BY many, long",
        "SELECT id FROM t ORDER BY word FOR UPDATE",
        "SELECT DISTINCT many, few FROM t ORDER BY 1, 2",
        "SELECT few FROM (SELECT DISTINCT few, word FROM t ORDER BY few LIMIT 4500) s",
        "SELECT DISTINCT ON (many) id FROM t ORDER BY many, word",
        "SELECT many, sum(amount), array_agg(id), count(DISTINCT few) FROM t GROUP BY 1 ORDER BY 1",
        "SELECT count(DISTINCT word), md5(string_agg(word, '' ORDER BY many, id)) FROM t GROUP BY few ORDER BY 2",
        "SELECT a.id, b.id FROM t a JOIN t b USING (many) ORDER BY 1, 2",
        "SELECT a.id, b.list FROM t a FULL JOIN t b ON a.many = b.id + 1000 ORDER BY 1, 2",
        "SELECT a.id, md5(b.long) FROM t a JOIN (SELECT many, repeat(word, id % 50) AS long FROM t OFFSET 0) b
         USING (many) ORDER BY 1, 2",
        "SELECT id FROM t WHERE (id, few) NOT IN (SELECT many, few FROM t WHERE id > 3000) AND id < 99 ORDER BY 1",
        "SELECT count(*), sum(b.id) FROM (VALUES (0), (1)) a (n) LEFT JOIN t b ON b.few + 0 = a.n",
        "SELECT id FROM t WHERE id IN (SELECT many FROM t) ORDER BY 1",
        "SELECT count(*) FROM t WHERE id NOT IN (SELECT many FROM t)",
        "SELECT id FROM t a WHERE NOT EXISTS (SELECT FROM t WHERE many = a.id) ORDER BY 1",
        "SELECT id FROM t WHERE id < 20 AND word > ALL (SELECT word FROM t WHERE word < 'c') ORDER BY 1",
        "SELECT id FROM t EXCEPT SELECT many FROM t ORDER BY 1",
        "SELECT many FROM t EXCEPT ALL SELECT id FROM t ORDER BY 1",
        "SELECT many FROM t INTERSECT ALL SELECT id / 2 FROM t ORDER BY 1",
        "SELECT many FROM t INTERSECT SELECT id / 2 FROM t ORDER BY 1",
        "WITH twice AS (TABLE t) TABLE twice UNION ALL TABLE twice",
        "SELECT id, rank() OVER w, lag(word, 900) OVER w, sum(amount) OVER w, count(*) OVER (ORDER BY word)
         FROM t WINDOW w AS (PARTITION BY few ORDER BY many)",
        "SELECT sum(id) OVER (ORDER BY many GROUPS BETWEEN 2 PRECEDING AND 1 FOLLOWING) FROM t",
    ] {
        let [much, little] = answers_in_much_and_in_little_memory(&mut client, query);
        assert!(much == little, "{query}");
    }
}

#[test]
fn a_held_cursor_and_an_update_from_a_large_table_spill() {
    let node = Node::start();
    let mut client = node.connect();
    client.run(TABLE);
    client.run("SET work_mem = '64kB'");
    client
        .run("BEGIN; DECLARE held CURSOR WITH HOLD FOR SELECT id, word FROM t ORDER BY id; COMMIT");
    client.run("UPDATE t SET few = other.id FROM t other WHERE other.word = t.word");
    client.run("MOVE 5999 IN held");
    assert!(client.ask("FETCH held").starts_with("6000"));
    assert_eq!(client.ask("SELECT count(*) FROM t WHERE few = id"), "6000");
}
