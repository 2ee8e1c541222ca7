//! A bug in one connection. The real front end runs here, over a host that has one.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use wakeline_auth::Gate;
use wakeline_engine::testing::TestEngine;
use wakeline_frontend::{Arrival, Frontend, Pool};
use wakeline_settings::Settings;
use wakeline_sql::{Host, ReceiverStatus, STACK_BYTES};
use wakeline_subscriber::{Subscriber, Subscriptions};

use crate::support::*;

struct FaultyHost(Arc<Subscriber>);

impl Host for FaultyHost {
    fn reload_configuration(&self) {
        panic!("a bug")
    }

    fn request_promotion(
        self: Arc<Self>,
        _: wakeline_sql::PromotionDone,
    ) -> wakeline_types::Result<()> {
        unreachable!("it is a primary")
    }

    fn receiver_status(&self) -> Option<ReceiverStatus> {
        None
    }

    fn subscriber(&self) -> Arc<dyn Subscriptions> {
        self.0.clone()
    }
}

#[test]
fn a_panic_rolls_back_and_ends_its_own_connection_alone() {
    let directory = tempfile::tempdir().unwrap();
    let engine = TestEngine::primary(directory.path());
    let data_directory = directory.path().display().to_string();
    let frontend = Frontend {
        pool: Pool::default(),
        engine: Arc::clone(&engine),
        gate: Arc::new(Gate::load(&Settings { data_directory, ..<_>::default() }).unwrap()),
        host: Arc::new(FaultyHost(Subscriber::new(Arc::clone(&engine)))),
        shutdown: Arc::default(),
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    std::thread::scope(|scope| {
        let connect = || {
            let serve =
                || frontend.serve(Arrival { socket: listener.accept().unwrap().0, tls: None });
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, serve).unwrap();
            Connection::open_number(listener.local_addr().unwrap().port(), &[]).unwrap()
        };
        let (mut victim, mut bystander) = (connect(), connect());
        bystander.sql("CREATE TABLE t (id int PRIMARY KEY)");
        bystander.sql("BEGIN; INSERT INTO t VALUES (1)");
        victim.sql("BEGIN; INSERT INTO t VALUES (2), (3); SELECT pg_advisory_lock(1)");

        let answer = victim.query("INSERT INTO t VALUES (4) RETURNING pg_reload_conf()");
        assert!(answer.closed);
        assert_eq!(answer.failure(), "FATAL XX000");

        assert_eq!(bystander.sql("SELECT pg_try_advisory_lock(1)"), "t");
        bystander.sql("INSERT INTO t VALUES (2); COMMIT");
        assert_eq!(connect().sql("SELECT id FROM t ORDER BY id"), "1\n2");
    });
}
