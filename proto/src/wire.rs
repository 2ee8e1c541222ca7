//! One node's connection to another, over TCP or over a simulated network.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tonic::body::Body;
use tonic::codegen::{Service, StdError, http};
use tonic::transport::Channel;
use wakeline_settings::ConnInfo;
use wakeline_types::Result;

pub type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;
pub type Answer = Pending<Result<http::Response<Body>, StdError>>;
pub type Dialler = fn(&ConnInfo) -> Pending<Result<Wire>>;

thread_local! {
    static DIALLER: Cell<Option<Dialler>> = const { Cell::new(None) };
}

/// Any generated client can use it.
#[derive(Clone)]
pub enum Wire {
    Real(Channel),
    Simulated(Arc<dyn Fn(http::Request<Body>) -> Answer + Send + Sync>),
}

impl Wire {
    /// Failure to reach the server is 08001.
    pub async fn open(target: &ConnInfo) -> Result<Wire> {
        match DIALLER.get() {
            Some(dial) => dial(target).await,
            None => Box::pin(crate::connect(target)).await.map(Wire::Real),
        }
    }

    /// Like [`open`](Self::open), for a service that needs no role.
    pub async fn open_without_login(target: &ConnInfo) -> Result<Wire> {
        match DIALLER.get() {
            Some(dial) => dial(target).await,
            None => Box::pin(crate::connect_without_login(target)).await.map(Wire::Real),
        }
    }

    /// Has `dialler` open the calling thread's wires, or with `None` the real network.
    pub fn simulate(dialler: Option<Dialler>) {
        DIALLER.set(dialler);
    }
}

impl std::fmt::Debug for Wire {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Wire")
    }
}

impl Service<http::Request<Body>> for Wire {
    type Response = http::Response<Body>;
    type Error = StdError;
    type Future = Answer;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        match self {
            Wire::Real(channel) => channel.poll_ready(context).map_err(Into::into),
            Wire::Simulated(_) => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, request: http::Request<Body>) -> Answer {
        match self {
            Wire::Real(channel) => {
                let answer = channel.call(request);
                Box::pin(async { answer.await.map_err(Into::into) })
            }
            Wire::Simulated(call) => call(request),
        }
    }
}
