//! What the threads of a relay share for as long as one stream lasts.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use wakeline_settings::ConnInfo;
use wakeline_types::{Backend, Error, Notifier, Oid, Result, SqlState, WaitEvent};

use super::backlog::Backlog;
use super::survey::Survey;
use crate::client::Client;
use crate::worker::Job;

const AWAITING_TURN: WaitEvent = WaitEvent::new("IPC", "LogicalSyncStateChange");

/// Surveys are numbered in the order in which they begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SurveyNumber(u64);

pub(super) struct Session {
    /// The server that the stream comes from. A survey of any other would mean nothing.
    server: ConnInfo,
    turn: Mutex<TurnState>,
    turn_changed: Notifier,
    surveys_begun: AtomicU64,
    /// By its id on the source, the first survey that can judge a table.
    first_judges: Mutex<HashMap<Oid, SurveyNumber>>,
    /// By their ids on the source, the tables that are being copied. Only the turn's holder adds one.
    pub backlogs: Mutex<HashMap<Oid, Arc<Mutex<Backlog>>>>,
    /// The watcher should not wait for its next survey.
    pub wants_survey: AtomicBool,
    /// The longest that a transaction has taken to arrive since the watcher last looked.
    pub delay_micros: AtomicU64,
}

#[derive(Default)]
struct TurnState {
    is_taken: bool,
    /// The stream gives way to these threads, which need the turn only briefly.
    waiting: usize,
}

/// The sole right to change the mirrors. The stream holds it during each transaction, so any other
/// holder acts between two of the source's transactions.
pub(super) struct Turn<'a>(&'a Session);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.turn.lock().is_taken = false;
        self.0.turn_changed.notify();
    }
}

impl Session {
    pub fn new(server: ConnInfo) -> Session {
        Session {
            server,
            turn: Mutex::default(),
            turn_changed: Notifier::default(),
            surveys_begun: AtomicU64::default(),
            first_judges: Mutex::default(),
            backlogs: Mutex::default(),
            wants_survey: AtomicBool::default(),
            delay_micros: AtomicU64::default(),
        }
    }

    fn try_turn(&self, gives_way: bool) -> Option<Turn<'_>> {
        let mut state = self.turn.lock();
        if state.is_taken || gives_way && state.waiting > 0 {
            return None;
        }
        state.is_taken = true;
        Some(Turn(self))
    }

    #[inline]
    pub fn turn_for_stream(&self, backend: &Backend) -> Result<Turn<'_>> {
        let wait =
            || backend.wait_for(AWAITING_TURN, &[&self.turn_changed], || Ok(self.try_turn(true)));
        self.try_turn(true).map_or_else(wait, Ok)
    }

    pub fn turn(&self, backend: &Backend) -> Result<Turn<'_>> {
        self.turn.lock().waiting += 1;
        let turn =
            backend.wait_for(AWAITING_TURN, &[&self.turn_changed], || Ok(self.try_turn(false)));
        self.turn.lock().waiting -= 1;
        self.turn_changed.notify();
        turn
    }

    /// Notes that a table's definition or copy is newer than the surveys that have begun.
    pub fn outdate_surveys(&self, source_id: Oid) {
        let next = SurveyNumber(self.surveys_begun.load(Ordering::Acquire));
        self.first_judges.lock().insert(source_id, next);
    }

    pub fn is_newer_than(&self, source_id: Oid, survey: SurveyNumber) -> bool {
        self.first_judges.lock().get(&source_id).is_some_and(|first| *first > survey)
    }

    /// Notes that no survey before this one is still to be followed.
    pub fn forget_before(&self, survey: SurveyNumber) {
        self.first_judges.lock().retain(|_, first| *first > survey);
    }

    pub fn ask_for_survey(&self, job: &Job) {
        job.shared().set_flag(&self.wants_survey);
    }
}

/// An ordinary connection to the source, which is made when it is needed.
#[derive(Default)]
pub(super) struct Surveyor(Option<Client>);

impl Surveyor {
    /// Fails if the source has not answered within `patience`.
    pub fn survey(
        &mut self,
        job: &Job,
        session: &Session,
        patience: Duration,
    ) -> Result<(SurveyNumber, Survey)> {
        job.backend().set_statement_deadline(Some(Instant::now() + patience));
        let number = SurveyNumber(session.surveys_begun.fetch_add(1, Ordering::AcqRel));
        let attempt =
            |mut client: Client| Ok((Survey::take(&mut client, &job.subscription, None)?, client));
        let on_new_connection = || connect(job, &session.server).and_then(attempt);
        // A connection that has been idle may have been closed.
        let outcome = match self.0.take().map(attempt) {
            Some(Err(error)) if error.is_fatal() || error.code == SqlState::CONNECTION_FAILURE => {
                on_new_connection()
            }
            Some(outcome) => outcome,
            None => on_new_connection(),
        };
        job.backend().set_statement_deadline(None);
        let (survey, client) = outcome?;
        self.0 = Some(client);
        Ok((number, survey))
    }
}

fn connect(job: &Job, wanted: &ConnInfo) -> Result<Client> {
    let mut info = ConnInfo::parse(&job.subscription.conninfo)?;
    info.set("replication", "false")?;
    info.set("fallback_application_name", &job.subscription.name)?;
    Client::connect_where(&info, job.backend(), |client| {
        if (client.server().host(), client.server().port()) != (wanted.host(), wanted.port()) {
            return Err(Error::new(
                SqlState::UNABLE_TO_CONNECT,
                "it is not the server that is streaming",
            ));
        }
        client.prepare_session()
    })
}
