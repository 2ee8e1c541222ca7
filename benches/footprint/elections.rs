//! How soon a group replaces its primary, and that it leaves a busy one alone.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::rig::{self, Kind, Rig, Server};

const KILLS: usize = 50;
const FREEZES: usize = 20;
const BUSY_TIME: Duration = Duration::from_secs(600);
const IS_PRIMARY: &str = "SELECT NOT pg_is_in_recovery()";
const BOTH_STREAM: &str = "SELECT count(*) = 2 FROM pg_stat_replication WHERE state = 'streaming'";

pub fn failover() {
    let rig = Rig::new(Kind::Wakeline);
    let mut members = rig.group();
    members[0].sql("CREATE TABLE t (id serial PRIMARY KEY)");
    let ports = Vec::from_iter(members.iter().map(|member| member.port.to_string())).join(",");
    let hosts = format!(
        "host=127.0.0.1,127.0.0.1,127.0.0.1 port={ports} user=postgres dbname=postgres \
         target_session_attrs=read-write"
    );
    let commits = || {
        let insert = ["-X", "-c", "INSERT INTO t DEFAULT VALUES", &hosts];
        rig.stock("psql").args(insert).output().unwrap().status.success()
    };

    let kills = (0..KILLS).map(|_| {
        let primary = take_primary(&mut members);
        let (name, port) = (primary.name(), primary.port);
        let gap = rig::timed(|| {
            primary.kill();
            while !commits() {}
        });
        members.push(rig.start_on(port, &name, &[]));
        gap
    });
    report("From kill -9 to the next commit of psql", kills.collect());

    let freezes = (0..FREEZES).map(|_| {
        let primary = take_primary(&mut members);
        let gap = rig::timed(|| {
            primary.signal(Signal::STOP);
            position_of_primary(&members);
        });
        primary.signal(Signal::CONT);
        rig::wait_until("it to step down", || {
            primary.try_sql(IS_PRIMARY).is_ok_and(|it| it == "f")
        });
        members.push(primary);
        gap
    });
    report("From SIGSTOP to a new primary", freezes.collect());
}

/// Takes the primary out of `members`, once both others stream from it.
fn take_primary(members: &mut Vec<Server>) -> Server {
    let primary = members.remove(position_of_primary(members));
    primary.wait_for(BOTH_STREAM);
    primary
}

fn position_of_primary(members: &[Server]) -> usize {
    let mut position = None;
    rig::wait_until("a primary", || {
        position = members.iter().position(|it| it.try_sql(IS_PRIMARY).is_ok_and(|it| it == "t"));
        position.is_some()
    });
    position.expect("the wait has ended")
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let (median, longest) = (times[times.len() / 2], times[times.len() - 1]);
    println!("{what}: median {median:.0?}, longest {longest:.0?}, of {}", times.len());
}

/// `pgbench` fails if its server is deposed, so reaching the end means that there was no election.
pub fn saturated() {
    let rig = Rig::new(Kind::Wakeline);
    let members = rig.group();
    let primary = members[0].conninfo();
    rig::run(rig.stock("pgbench").args(["-i", "-q", "-s20", &primary]));
    let (seconds, begun) = (BUSY_TIME.as_secs().to_string(), Instant::now());
    rig::run(rig.stock("pgbench").args(["-nMprepared", "-c16", "-j2", "-T", &seconds, &primary]));
    println!("No election in {:.0?} of pgbench", begun.elapsed());
}
