//! One node's connection to another, over TCP or over a simulated network.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tonic::body::Body;
use tonic::codegen::{Service, StdError, http};
use wakeline_settings::ConnInfo;
use wakeline_types::Result;

pub type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;
pub type Answer = Pending<Result<http::Response<Body>, StdError>>;
pub type Dialler = fn(&ConnInfo) -> Pending<Result<Channel>>;

thread_local! {
    static DIALLER: Cell<Option<Dialler>> = const { Cell::new(None) };
}

/// A real or simulated connection, which any generated gRPC client can use.
#[derive(Clone)]
pub enum Channel {
    Real(tonic::transport::Channel),
    Simulated(Arc<dyn Fn(http::Request<Body>) -> Answer + Send + Sync>),
}

impl Channel {
    /// Connects and logs in. Fails with 08001 if the server cannot be reached.
    pub async fn open(target: &ConnInfo) -> Result<Channel> {
        match DIALLER.get() {
            Some(dial) => dial(target).await,
            None => Box::pin(crate::connect(target)).await.map(Channel::Real),
        }
    }

    /// Like [`open`](Self::open), for a service that needs no role.
    pub async fn open_without_login(target: &ConnInfo) -> Result<Channel> {
        match DIALLER.get() {
            Some(dial) => dial(target).await,
            None => Box::pin(crate::connect_without_login(target)).await.map(Channel::Real),
        }
    }

    /// Makes `dialler` open the calling thread's channels. `None` restores the real network.
    pub fn simulate(dialler: Option<Dialler>) {
        DIALLER.set(dialler);
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Channel")
    }
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Body>;
    type Error = StdError;
    type Future = Answer;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        match self {
            Channel::Real(channel) => channel.poll_ready(context).map_err(Into::into),
            Channel::Simulated(_) => Poll::Ready(Ok(())),
        }
    }

    fn call(&mut self, request: http::Request<Body>) -> Answer {
        match self {
            Channel::Real(channel) => {
                let answer = channel.call(request);
                Box::pin(async { answer.await.map_err(Into::into) })
            }
            Channel::Simulated(call) => call(request),
        }
    }
}
