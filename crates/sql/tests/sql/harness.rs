//! A test node, its clients, and transcripts of the messages that they receive.
//!
//! The tests of `wakeline-subscriber` include this file too. Each test crate defines `subscriber`.

use std::sync::Arc;

use tempfile::TempDir;
use wakeline_engine::testing::TestEngine;
use wakeline_engine::{Engine, Registered, Role};
use wakeline_settings::{SessionSettings, Settings};
use wakeline_sql::subscriptions::Subscriptions;
use wakeline_sql::{Host, Output, ReceiverStatus, ResultColumn, STACK_BYTES, Session};
use wakeline_types::disk::OsDisk;
use wakeline_types::{BackendKind, Error, Oid, Result};
use wakeline_value::{Style, Type, Value};

pub struct Node {
    pub engine: TestEngine,
    directory: TempDir,
}

struct TestHost {
    engine: Arc<Engine>,
    subscriber: Option<Arc<dyn Subscriptions>>,
}

impl Host for TestHost {
    fn request_promotion(
        self: Arc<Self>,
        _: wakeline_sql::PromotionDone,
    ) -> wakeline_types::Result<()> {
        unreachable!("it is a primary")
    }

    fn reload_configuration(&self) {
        self.engine.config().reload();
    }

    fn subscriber(&self) -> Arc<dyn Subscriptions> {
        self.subscriber.clone().expect("tests of subscriptions belong to wakeline-subscriber")
    }

    fn receiver_status(&self) -> Option<ReceiverStatus> {
        None
    }
}

impl Node {
    pub fn start() -> Node {
        let directory = tempfile::tempdir().unwrap();
        Node { engine: TestEngine::primary(directory.path()), directory }
    }

    pub fn with_memory_budget(bytes: u64) -> Node {
        let Node { engine, directory } = Node::start();
        drop(engine);
        let settings = Settings { memory_budget: bytes, ..Settings::default() };
        let engine =
            TestEngine::open_on(Arc::new(OsDisk), directory.path(), settings, Role::Primary);
        Node { engine, directory }
    }

    /// Stops as in a crash, and recovers.
    pub fn restart(self) -> Node {
        let Node { engine, directory } = self;
        drop(engine);
        Node { engine: TestEngine::primary(directory.path()), directory }
    }

    pub fn connect(&self) -> Client {
        self.connect_to(Some(self.engine.admission().database_named("postgres").unwrap()))
    }

    pub fn connect_to(&self, database: Option<Oid>) -> Client {
        let engine = Arc::clone(&self.engine);
        let backend = engine.backends().register(BackendKind::Client).unwrap();
        let settings = SessionSettings::new(engine.config().clone(), "postgres", &[]).unwrap();
        let host =
            Arc::new(TestHost { engine: engine.clone(), subscriber: crate::subscriber(&engine) });
        let session = Session::new(engine, host, Arc::clone(&backend), database, settings).unwrap();
        Client { session, backend }
    }
}

pub struct Client {
    pub session: Session,
    pub backend: Registered,
}

impl Client {
    pub fn transcript(&mut self, query: &str) -> Transcript {
        let mut transcript = Transcript::default();
        if let Err(error) = self.session.simple_query(query, &mut transcript) {
            transcript.report("ERROR", error.code.as_str());
            transcript.error = Some(error);
        }
        transcript
    }

    /// The rows of a query, joined by semicolons, or its SQLSTATE.
    pub fn ask(&mut self, query: &str) -> String {
        let transcript = self.transcript(query);
        transcript.error.map_or(transcript.rows.join("; "), |error| error.code.to_string())
    }

    #[track_caller]
    pub fn run(&mut self, query: &str) {
        assert_eq!(self.transcript(query).error, None, "{query}");
    }
}

/// One line for each message, leaving out whatever depends on the server's wording.
#[derive(Default)]
pub struct Transcript {
    pub lines: Vec<String>,
    pub rows: Vec<String>,
    pub error: Option<Error>,
}

impl Transcript {
    pub fn header(&mut self, columns: impl Iterator<Item = (String, Oid)>) {
        let name = |oid| Type::from_oid(oid).map_or("defined", Type::name);
        let columns: Vec<_> =
            columns.map(|(column, oid)| format!("{column}:{}", name(oid))).collect();
        self.lines.push(format!("[{}]", columns.join(", ")));
    }

    pub fn values(&mut self, values: impl Iterator<Item = Option<String>>) {
        let show = |value: Option<String>| match value {
            None => "NULL".to_owned(),
            Some(text) if text.is_empty() || text.trim() != text || text.contains('\n') => {
                format!("{text:?}")
            }
            Some(text) => text,
        };
        let row = values.map(show).collect::<Vec<_>>().join(" | ");
        self.lines.push(if row.is_empty() { "()".into() } else { row.clone() });
        self.rows.push(row);
    }

    pub fn tag(&mut self, tag: &str) {
        if !tag.starts_with("SELECT") {
            self.lines.push(tag.to_owned());
        }
    }

    /// An error replaces a column header just before it, so that a transcript does not depend on
    /// whether the error came before or after the header.
    pub fn report(&mut self, severity: &str, code: &str) {
        self.lines.pop_if(|line| severity == "ERROR" && line.starts_with('['));
        self.lines.push(format!("{severity} {code}"));
    }
}

impl Output for Transcript {
    fn describe(&mut self, columns: &[ResultColumn]) -> Result<()> {
        self.header(columns.iter().map(|column| (column.name.clone(), column.ty.oid())));
        Ok(())
    }

    fn row(&mut self, values: &[Value], style: &Style) -> Result<()> {
        self.values(values.iter().map(|value| (!value.is_null()).then(|| value.to_text(style))));
        Ok(())
    }

    fn complete(&mut self, tag: &str) -> Result<()> {
        self.tag(tag);
        Ok(())
    }

    fn notice(&mut self, notice: &Error) -> Result<()> {
        self.report(notice.severity.as_str(), notice.code.as_str());
        Ok(())
    }

    fn empty_query(&mut self) -> Result<()> {
        self.complete("EMPTY")
    }
}

/// Runs `test` on a thread with exactly [`STACK_BYTES`] of stack.
pub fn on_session_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(test).unwrap().join().unwrap();
}
