//! The node's report, for HTTP and for the `Monitor` service.

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tonic::{Request, Response, Status};
use wakeline_monitor::{Report, Watched, survey};
use wakeline_proto::monitor_server;
use wakeline_proto::{DescribeRequest, Description, to_status};
use wakeline_types::{Error, Result, SqlState};

use crate::Services;
use crate::call::Caller;

/// Watching, and guessing passwords, may take this many threads however many ask.
const THREADS_MAX: usize = 2;

#[derive(Clone)]
pub struct Monitor {
    pub(crate) node: Arc<dyn Watched>,
    pub(crate) stopping: watch::Receiver<bool>,
    turns: Arc<Semaphore>,
}

impl Monitor {
    /// `stopping` must also be marked as changed after each change of role.
    pub fn new(node: Arc<dyn Watched>, stopping: watch::Receiver<bool>) -> Monitor {
        Monitor { node, stopping, turns: Arc::new(Semaphore::new(THREADS_MAX)) }
    }
}

impl Services {
    /// Runs blocking `work` away from the runtime, once there is a thread for it.
    pub(crate) async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Services) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, services) = (self.monitor.turns.clone().acquire_owned().await, self.clone());
        let outcome = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work(&services)
        });
        let panicked = |_| Error::new(SqlState::INTERNAL_ERROR, "the request failed unexpectedly");
        outcome.await.map_err(panicked)?
    }

    /// Blocks.
    pub(crate) fn report(&self) -> Report {
        survey(&*self.monitor.node)
    }

    pub(crate) fn report_as_json(&self) -> String {
        serde_json::to_string(&self.report()).expect("a report has only text for keys")
    }
}

#[tonic::async_trait]
impl monitor_server::Monitor for Services {
    /// It takes no place among the senders, so it works when those are all in use.
    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<Description>, Status> {
        let caller = Caller::new(&request, "Describe").by(request.into_inner().client);
        let json =
            self.in_turn(move |it| it.authorize(&caller).map(|()| it.report_as_json())).await;
        json.map(|json| Response::new(Description { json })).map_err(|error| to_status(&error))
    }
}
