//! The read-only HTTP endpoints: the status page, the report, the metrics and the probes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tonic::body::Body;
use tonic::codegen::http::request::Parts;
use tonic::codegen::http::{HeaderValue, Method, Request, Response, StatusCode, header};
use wakeline_monitor::{CONTENT_SECURITY_POLICY, METRICS_TYPE, asset, metrics};
use wakeline_proto::Transport;
use wakeline_types::{Error, Result, SqlState};

use crate::probes::Probe;
use crate::{Peer, Services};

/// The limit on the request line and the headers together.
pub(crate) const HEADER_BYTES_MAX: u32 = 16 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(10);
/// How long to wait for the request on a connection that will be refused in any case.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
const METHODS: &str = "GET, HEAD, OPTIONS";
const TEXT: &str = "text/plain; charset=utf-8";
pub(crate) const JSON: &str = "application/json";

pub(crate) struct Reply {
    pub status: StatusCode,
    pub media_type: &'static str,
    pub body: String,
}

impl Reply {
    fn ok(media_type: &'static str, body: String) -> Reply {
        Reply { status: StatusCode::OK, media_type, body }
    }

    fn text(status: StatusCode, text: &str) -> Reply {
        Reply { status, media_type: TEXT, body: format!("{text}\n") }
    }

    fn failure(error: &Error) -> Reply {
        let status = match (error.code, &error.code.as_str()[..2]) {
            (SqlState::INVALID_PASSWORD, _) => StatusCode::UNAUTHORIZED,
            (SqlState::INSUFFICIENT_PRIVILEGE, _) | (_, "28") => StatusCode::FORBIDDEN,
            (_, "22" | "08") => StatusCode::BAD_REQUEST,
            (_, "53" | "57") => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Reply::text(status, &error.to_string())
    }

    fn into_response(self, method: &Method) -> Response<Body> {
        let length = if method == Method::OPTIONS { 0 } else { self.body.len() };
        let has_body = method != Method::OPTIONS && method != Method::HEAD;
        let mut response =
            Response::new(if has_body { Body::new(self.body) } else { Body::empty() });
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_LENGTH, length.into());
        let challenge = "Basic realm=\"Wakeline\", charset=\"UTF-8\"";
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some(challenge);
        let always = [
            ("content-type", self.media_type),
            ("content-security-policy", CONTENT_SECURITY_POLICY),
            ("cross-origin-resource-policy", "same-origin"),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "no-referrer"),
            ("cache-control", "no-store"),
            ("allow", METHODS),
        ];
        for (name, value) in always.into_iter().chain(challenge.map(|it| ("www-authenticate", it)))
        {
            headers.insert(name, HeaderValue::from_static(value));
        }
        response
    }
}

/// Answers one HTTP/1 request and closes, so that idle connections do not use up the connection
/// limit.
async fn serve_one<F: Future<Output = Response<Body>>>(
    transport: impl Transport,
    header_timeout: Duration,
    answer: impl Fn(Parts) -> F,
) {
    let service = hyper::service::service_fn(|request: Request<_>| {
        let response = answer(request.into_parts().0);
        async { Ok::<_, Infallible>(response.await) }
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(header_timeout)
        .max_buf_size(HEADER_BYTES_MAX as usize)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(transport), service);
    // Ignore errors: hyper has already answered a malformed request, and probes often hang up
    // early.
    drop(served.await);
}

/// Whether a request is for the status page. The path `/` is also Patroni's probe for the primary.
/// A browser lists HTML in its `Accept` header, whereas a probe accepts anything or omits the
/// header.
fn wants_page(request: &Parts) -> bool {
    let accepted = request.headers.get_all(header::ACCEPT).into_iter();
    let mut types =
        accepted.filter_map(|value| value.to_str().ok()).flat_map(|it| it.split([',', ';']));
    request.uri.path() == "/"
        && request.method != Method::OPTIONS
        && types.any(|media_type| media_type.trim().eq_ignore_ascii_case("text/html"))
}

/// Answers an HTTP/1 request with `error`. If the node is only unavailable, the liveness probe
/// still passes, or an orchestrator would kill the node during a long recovery.
pub async fn refuse_http(transport: impl Transport, error: &Error) {
    let answer = |request: Parts| async move {
        let mut reply = Reply::failure(error);
        let is_busy = reply.status == StatusCode::SERVICE_UNAVAILABLE;
        if is_busy && Probe::at(request.uri.path()) == Some(Probe::Alive) {
            reply.status = StatusCode::OK;
        }
        reply.into_response(&request.method)
    };
    serve_one(transport, REFUSAL_TIME, answer).await;
}

impl Services {
    pub async fn serve_http(&self, transport: impl Transport, peer: Peer) {
        let peer = Arc::new(peer);
        serve_one(transport, REQUEST_TIME, |request| self.respond(request, peer.clone())).await;
    }

    /// Answers an HTTP/2 request that is not a gRPC call.
    pub(crate) async fn respond_to_http2(&self, request: Parts) -> Response<Body> {
        let peer = request.extensions.get::<Arc<Peer>>().expect("every socket has a peer").clone();
        self.respond(request, peer).await
    }

    async fn respond(&self, request: Parts, peer: Arc<Peer>) -> Response<Body> {
        let method = request.method.clone();
        let reply = self.reply(request, peer).await;
        reply.unwrap_or_else(|error| Reply::failure(&error)).into_response(&method)
    }

    async fn reply(&self, request: Parts, peer: Arc<Peer>) -> Result<Reply> {
        self.gate.require_known(peer.address.ip())?;
        if ![Method::GET, Method::HEAD, Method::OPTIONS].contains(&request.method) {
            let text = format!("Nothing can be changed over HTTP. The methods are {METHODS}.");
            return Ok(Reply::text(StatusCode::METHOD_NOT_ALLOWED, &text));
        }
        let path = request.uri.path();
        if let Some(probe) = Probe::at(path).filter(|_| !wants_page(&request)) {
            return self.answer_probe(probe, request.uri.query().unwrap_or_default());
        }
        let make: Box<dyn FnOnce(&Services) -> Reply + Send> = match (path, asset(path)) {
            (_, Some((media_type, text))) => Box::new(move |_| Reply::ok(media_type, text.into())),
            ("/status.json", _) => Box::new(|it| Reply::ok(JSON, it.report_as_json())),
            ("/metrics", _) => Box::new(|it| Reply::ok(METRICS_TYPE, metrics(&it.report()))),
            _ => {
                let text = "There are /, /status.json, /metrics, /health, /primary and /replica.";
                return Ok(Reply::text(StatusCode::NOT_FOUND, text));
            }
        };
        self.run_on_monitor_thread(move |services| {
            // Authorize every request, since a proxy can carry several users' requests on one
            // connection.
            services.authorize_request(&request, &peer)?;
            peer.admit();
            Ok(make(services))
        })
        .await
    }
}
