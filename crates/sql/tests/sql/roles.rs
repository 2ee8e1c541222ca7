//! Roles, which live outside any database.

use wakeline_types::SqlState;

use crate::harness::Node;

#[test]
fn roles_outlive_cleaning_crashes_and_the_database_that_they_were_made_in() {
    let mut node = Node::start();
    node.connect().run("CREATE DATABASE brief");
    let brief = node.engine.admission().database_named("brief").ok();
    node.connect_to(brief).run("CREATE ROLE kept; CREATE ROLE gone");
    for statement in ["DROP DATABASE brief", "ALTER ROLE kept LOGIN", "DROP ROLE gone"] {
        node.connect().run(statement);
    }
    for upkeep in ["SELECT", "VACUUM", "CHECKPOINT"] {
        node.connect().run(upkeep);
        node = node.restart();
        let roles = node.connect().ask("SELECT rolname FROM pg_roles WHERE rolcanlogin");
        assert_eq!(roles, "postgres; kept");
    }
    assert_eq!(node.engine.admission().require_role("kept"), Ok(()));
    assert_eq!(
        node.engine.admission().require_role("gone").unwrap_err().code,
        SqlState::INVALID_AUTHORIZATION_SPECIFICATION
    );
}

#[test]
fn a_role_that_owns_a_table_is_shown_and_cannot_be_dropped() {
    let node = Node::start();
    let mut client = node.connect();
    client.run("CREATE ROLE clerk; CREATE TABLE t (id int PRIMARY KEY)");
    assert_eq!(client.ask("ALTER TABLE t OWNER TO nobody"), "42704");
    client.run("ALTER TABLE t OWNER TO clerk");
    assert_eq!(client.ask("SELECT tableowner FROM pg_tables WHERE tablename = 't'"), "clerk");
    let of_index = "SELECT pg_get_userbyid(relowner) FROM pg_class WHERE relname = 't_pkey'";
    assert_eq!(client.ask(of_index), "clerk");
    assert_eq!(client.ask("DROP ROLE clerk"), "2BP01");
    client.run("ALTER TABLE t OWNER TO postgres; DROP ROLE clerk");
}
