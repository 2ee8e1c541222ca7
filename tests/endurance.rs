//! The promise as a whole: failover after failover, under load, with one consumer throughout.

use crate::support::*;

const FAILOVERS: u32 = 20;

#[test]
fn twenty_failovers_and_rejoins_lose_and_repeat_nothing() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    for node in [&primary, &standby] {
        node.set("synchronous_standby_names", "walreceiver");
    }
    let mut stream = stream_from(&all_hosts(&[&primary, &standby]));
    let load = Load::start(&[&primary, &standby]);

    for _ in 0..FAILOVERS {
        // Commits wait for the standby, so these also show that it has rejoined.
        load.wait_for_commits(fastrand::usize(10..60));
        primary.kill();
        Process::spawn(&mut standby.client("promote", &[])).succeeds();
        std::mem::swap(&mut primary, &mut standby);
        standby.start_with(&["--follow", &primary.port.conninfo()]);
        assert!(stream.is_running(), "the consumer gave up");
    }

    load.wait_for_commits(10);
    load.audit(&primary, &mut stream);
    standby.catch_up_with(&primary);
    assert!(standby.ids() == primary.ids());
    assert!(primary.directory.join(format!("pg_wal/{:08X}.history", FAILOVERS + 1)).exists());
}
