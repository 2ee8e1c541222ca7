//! A sweep repeats one operation, and injects a mishap at each of its disk calls in turn.

use std::time::Duration;

use clap::ValueEnum;
use wakeline_engine::NewSlot;
use wakeline_settings::SynchronousCommit::{Local, On};
use wakeline_types::Thread;

use crate::clients::{self, tolerate};
use crate::cluster::{Shape, address, cluster};
use crate::consumer::{Consumer, Kind};
use crate::conversion::OldDirectory;
use crate::disk::{Mishap, Unsynced};
use crate::failover;
use crate::machine::STRIKES;
use crate::operator::{self, command};
use crate::run::start;
use crate::scheduler::{stall, violate};
use crate::settle::{converge, is_caught_up};
use crate::slots::upheaval;
use crate::tables::Plan;
use crate::{Outcome, Scenario, run_all};

/// The operation to sweep. It also decides which node's disk has the mishap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    /// Small, chunked and prepared commits, one of which crosses into a new segment.
    Commit,
    /// The same, on the synchronous standby.
    Receive,
    /// A fold into several files, the recycling of log, and compaction.
    Checkpoint,
    /// Of a store from format 1.
    Conversion,
    /// Making, advancing and dropping a local slot and a failover slot.
    SlotSave,
    Promotion,
    /// A third node's move onto the promoted one's timeline.
    Follow,
    /// An old primary that can cut its log.
    RejoinByCut,
    /// An old primary that has folded what was lost.
    RejoinByBackup,
    /// On the primary that hands over.
    Switchover,
}

/// One run of a sweep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strike {
    pub operation: Operation,
    /// How many of the operation's calls to the disk come before the mishap.
    pub call: usize,
    pub mishap: Mishap,
}

/// Injects each of the `mishaps` at each disk call of `operation`. Returns the runs in which a
/// mishap struck, and any other run that failed.
pub fn sweep(operation: Operation, mishaps: impl Fn(usize) -> Vec<Mishap> + Send) -> Vec<Outcome> {
    let strikes = (0..).flat_map(move |call| {
        mishaps(call).into_iter().map(move |mishap| Strike { operation, call, mishap })
    });
    let mut outcomes = Vec::new();
    // The seed is fixed, so all runs are the same up to their mishap, and no call is skipped.
    run_all(
        strikes.map(|strike| Scenario { sweep: Some(strike), ..Scenario::default() }),
        |outcome| {
            let struck = outcome.tallies.contains_key(STRIKES);
            outcomes.extend((struck || outcome.violation.is_some()).then_some(outcome));
            struck
        },
    );
    outcomes
}

fn commit(node: usize, plan: Plan, level: wakeline_settings::SynchronousCommit) {
    cluster().await_up(node);
    cluster()
        .on(node, move |running| tolerate(running.connect(|it| clients::commit(it, plan, level))));
}

fn catch_up() {
    converge("the nodes do not catch up", is_caught_up);
}

fn consumer(kind: Kind, node: usize) -> Option<Thread> {
    Consumer::create(kind, node).map(|consumer| start("consumer", || consumer.read()))
}

impl Strike {
    pub(crate) fn shape(self) -> Shape {
        let settings = vec![
            ("synchronous_standby_names", "ANY 1 (*)"),
            ("wal_retrieve_retry_interval", "300ms"),
        ];
        let nodes = if self.operation == Operation::Follow { 3 } else { 2 };
        Shape { nodes, members: 0, synchronous: true, threshold_shift: 13, settings }
    }

    /// Runs `operation` with the trap set on the disk of `node`.
    fn during(self, node: usize, operation: impl FnOnce()) {
        let cluster = cluster();
        cluster.nodes[node].disk.borrow_mut().trap = Some((self.call, self.mishap));
        operation();
        cluster.nodes[node].disk.borrow_mut().trap = None;
    }

    /// Runs the operation with its mishap. Returns the consumers' threads.
    pub(crate) fn play(self) -> Vec<Thread> {
        let cluster = cluster();
        let mut consumers = Vec::from_iter(consumer(Kind::Failover, 0));
        consumers.extend(consumer(Kind::Local(1), 1));
        let varied = Plan {
            sizes: vec![300; 3],
            adds_column: true,
            chunked: true,
            rolls_back_savepoint: true,
            ..Plan::default()
        };
        (0..3).for_each(|_| commit(0, varied.clone(), On));
        catch_up();
        match self.operation {
            Operation::Commit | Operation::Receive => {
                self.during(usize::from(self.operation == Operation::Receive), || {
                    for plan in
                        [Plan::small(), varied, Plan { sizes: vec![1 << 20], ..Plan::default() }]
                    {
                        commit(0, plan, On);
                    }
                    cluster.on(0, |it| {
                        tolerate(it.connect(|it| clients::prepare(it, Plan::small(), On, true)))
                    });
                    stall(Duration::from_millis(500));
                });
            }
            Operation::Checkpoint => {
                command(0, |engine, _| engine.log().switch_segment().map(drop));
                commit(0, Plan { truncates: true, ..varied }, On);
                stall(Duration::from_secs(1));
                self.during(0, || {
                    command(0, |engine, backend| engine.checkpointer().checkpoint(backend));
                    command(0, |engine, backend| {
                        engine.checkpointer().vacuum(
                            engine.admission().database_named("postgres")?,
                            None,
                            backend,
                        )
                    });
                });
            }
            Operation::Conversion => {
                let old = OldDirectory::unpack(1);
                self.during(1, || old.convert());
                old.lose_power_and_check();
            }
            Operation::SlotSave => self.during(0, || {
                consumers.extend(
                    [Kind::Local(0), Kind::Failover].into_iter().filter_map(|it| consumer(it, 0)),
                );
                commit(0, varied, On);
                stall(Duration::from_millis(400));
                cluster.on(0, |running| {
                    tolerate(running.connect(|connection| {
                        connection.create_logical_slot(NewSlot::local("brief", "wakeline"))?;
                        connection.drop_slot("brief", false)
                    }))
                });
            }),
            Operation::Switchover => upheaval(|| self.during(0, || operator::switch_over(1))),
            _ => upheaval(|| self.fail_over()),
        }
        // Data that the mishap left unsynced is noticed only if later work relies on it and power
        // then fails.
        catch_up();
        commit(cluster.primary.get(), Plan::small(), On);
        stall(Duration::from_millis(250));
        cluster.all().for_each(|node| cluster.crash(node, Some(Unsynced::Dropped)));
        consumers
    }

    /// The primary commits a transaction that no standby receives. It is then replaced, and
    /// rejoins.
    fn fail_over(self) {
        let cluster = cluster();
        let step = |operation, node, work: &dyn Fn()| {
            if self.operation == operation { self.during(node, work) } else { work() }
        };
        cluster.network.borrow_mut().fenced = Some(0);
        commit(0, Plan::small(), Local);
        let by_backup = self.operation == Operation::RejoinByBackup;
        if by_backup {
            command(0, |engine, backend| engine.checkpointer().checkpoint(backend));
        }
        cluster.nodes[0].held_down.set(true);
        cluster.crash(0, Some(Unsynced::Dropped));
        cluster.network.borrow_mut().reset(0);
        cluster.network.borrow_mut().fenced = None;
        let join = |node| {
            operator::point(node, address([1]));
            let timeline = || cluster.peek(node, |engine| engine.wal().segments().timeline());
            converge("a node does not follow", || timeline() == Some(cluster.timeline.get()));
        };
        // The third node may find the new primary by itself, so its trap is set first.
        step(Operation::Follow, 2, &|| {
            step(Operation::Promotion, 1, &|| failover::promote(1));
            commit(1, Plan::small(), Local);
            cluster.all().skip(2).for_each(join);
            // The node reports the new timeline before the switch has finished, so keep the trap
            // set a little longer.
            stall(Duration::from_millis(20));
        });
        let rejoin = if by_backup { Operation::RejoinByBackup } else { Operation::RejoinByCut };
        step(rejoin, 0, &|| join(0));

        let lost = wakeline_types::disk::list_directory(&cluster.nodes[0].directory.join("lost"));
        let lost = lost.unwrap_or_default();
        let saved = lost.iter().filter(|name| name.ends_with(".jsonl")).count();
        let set_aside = lost.iter().any(|name| !name.contains('.'));
        if saved != 1 || set_aside != by_backup {
            violate(format_args!("the rejoin has left {lost:?}"));
        }
    }
}
