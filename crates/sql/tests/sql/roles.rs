//! Roles, which live outside any database.

use wakeline_types::SqlState;

use crate::harness::Node;

#[test]
fn roles_outlive_cleaning_crashes_and_the_database_that_they_were_made_in() {
    let mut node = Node::start();
    node.connect().run("CREATE DATABASE brief");
    let brief = node.engine.database_named("brief").ok();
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
    let refusal = |name| node.engine.require_role(name).unwrap_err().code;
    assert_eq!(refusal("kept"), SqlState::FEATURE_NOT_SUPPORTED);
    assert_eq!(refusal("gone"), SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
}
