//! `kill -9` at any moment: under load, in checkpoints and clean-ups, and during recovery itself.

use std::thread;
use std::time::Duration;

use crate::support::*;

const KILLS: u32 = 24;

#[test]
fn kills_at_random_moments_leave_sound_files_and_one_history() {
    let mut primary = Node::primary();
    let mut standby = primary.standby();
    primary.sql("CREATE TABLE churn AS SELECT g AS id, '' AS body FROM generate_series(1, 200) g");
    let mut stream = stream_from(&all_hosts(&[&primary]));
    let load = Load::start(&[&primary]);
    // The pause chooses the moment of a kill, and waits for nothing.
    let any_moment = || thread::sleep(Duration::from_millis(fastrand::u64(..40)));

    for round in 0..KILLS {
        load.wait_for_commits(5);
        primary.sql(&format!("UPDATE churn SET body = repeat('c', {})", fastrand::u32(..5000)));
        let (victim, upkeep) = match round % 3 {
            0 => (&mut primary, "VACUUM"),
            1 => (&mut primary, "CHECKPOINT"),
            _ => (&mut standby, "CHECKPOINT"),
        };
        let mut busy = victim.connect();
        busy.submit(upkeep);
        any_moment();
        victim.kill();
        victim.launch(&[]);
        any_moment();
        victim.kill();
        Process::spawn(&mut victim.check_command()).succeeds();
        victim.start();
    }

    load.audit(&primary, &mut stream);
    standby.catch_up_with(&primary);
    assert!(standby.ids() == primary.ids());
    let churned = "SELECT count(*), min(length(body)), max(length(body)) FROM churn";
    assert_eq!(standby.sql(churned), primary.sql(churned));
}
