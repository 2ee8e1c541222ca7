//! The node's report, for HTTP and for the `Monitor` service.

use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use tonic::{Request, Response, Status};
use wakeline_monitor::{Report, Watched, survey};
use wakeline_proto::monitor_server;
use wakeline_proto::{DescribeRequest, Description, to_status};
use wakeline_types::{Error, Result, SqlState};

use crate::Services;
use crate::access::Access;
use crate::call::Caller;

/// The most threads that make reports and check their passwords, however many clients ask.
const THREADS_MAX: usize = 2;

#[derive(Clone)]
pub struct Monitor {
    pub(crate) node: Arc<dyn Watched>,
    pub(crate) stopping: watch::Receiver<bool>,
    thread_permits: Arc<Semaphore>,
}

impl Monitor {
    /// `stopping` must also be marked as changed after each change of role.
    pub fn new(node: Arc<dyn Watched>, stopping: watch::Receiver<bool>) -> Monitor {
        Monitor { node, stopping, thread_permits: Arc::new(Semaphore::new(THREADS_MAX)) }
    }
}

impl Services {
    /// Runs blocking `work` outside the runtime, once fewer than [`THREADS_MAX`] others are
    /// running.
    pub(crate) async fn run_on_monitor_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Services) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.monitor.thread_permits.clone().acquire_owned().await;
        let services = self.clone();
        let outcome = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            work(&services)
        });
        let panicked = |_| Error::new(SqlState::INTERNAL_ERROR, "the request failed unexpectedly");
        outcome.await.map_err(panicked)?
    }

    /// Makes the node's report. This blocks, so call it outside the runtime.
    pub(crate) fn report(&self) -> Report {
        survey(&*self.monitor.node)
    }

    pub(crate) fn report_as_json(&self) -> String {
        serde_json::to_string(&self.report()).expect("a report has only text for keys")
    }
}

#[tonic::async_trait]
impl monitor_server::Monitor for Services {
    /// Uses no walsender, so that it works when all of them are in use.
    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<Description>, Status> {
        let caller = Caller::new(&request, "Describe", Access::Monitor)
            .with_client(request.into_inner().client);
        let json = self
            .run_on_monitor_thread(move |it| it.authorize(&caller).map(|()| it.report_as_json()))
            .await;
        json.map(|json| Response::new(Description { json })).map_err(|error| to_status(&error))
    }
}
