//! `--post`: delivers the lines to an HTTP endpoint, one request at a time, until each has had a 2xx.

use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Url, redirect};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use wakeline_client::Batch;
use wakeline_client::changes::Change;
use wakeline_client::changes::json::write_line;
use wakeline_types::{Backoff, Error, Lsn, SqlState, root_cause};

use super::outbox::{Lines, Outbox, Request};
use crate::failure::{Failure, Outcome, note};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), 2.0);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// The longest `Retry-After` that is obeyed.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(600);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// How many of the server's batches may wait while a request is under way.
const QUEUED_BATCHES: usize = 64;

/// Where to post. No message shows more of it than its host, because the rest may be a secret.
pub struct Address {
    url: Url,
    headers: HeaderMap,
}

fn usage(message: &str, hint: &str) -> Failure {
    Failure::Usage(Error::new(SqlState::INVALID_PARAMETER_VALUE, message).hint(hint))
}

impl Address {
    pub fn parse(url: &str, headers: &[String]) -> Outcome<Address> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url
            .ok_or_else(|| usage("invalid URL for --post", "Begin it with https:// or http://."))?;
        let parse_header = |text: &String| {
            let (name, value) = text.split_once(':')?;
            Some((
                name.trim().parse::<HeaderName>().ok()?,
                value.trim().parse::<HeaderValue>().ok()?,
            ))
        };
        let headers = headers.iter().map(parse_header).collect::<Option<_>>();
        let hint = "Write it as in --header 'Authorization: Bearer TOKEN'.";
        Ok(Address { url, headers: headers.ok_or_else(|| usage("invalid --header", hint))? })
    }
}

pub struct Endpoint {
    queue: mpsc::Sender<Lines>,
    /// The newest position that has been queued.
    queued: watch::Sender<Lsn>,
    delivered: watch::Receiver<Lsn>,
}

impl Endpoint {
    /// Starts to deliver in the background. `source` names the stream within the idempotency keys.
    pub fn start(address: Address, source: String) -> Outcome<Endpoint> {
        wakeline_auth::install_provider();
        let client = Client::builder()
            .user_agent(concat!("wakeline/", env!("CARGO_PKG_VERSION")))
            .default_headers(address.headers)
            // A redirect could turn the POST into a GET, whose 200 would say nothing of the lines.
            .redirect(redirect::Policy::none())
            .timeout(REQUEST_TIMEOUT)
            .build()
            .map_err(|cause| Failure::system("prepare for HTTP", root_cause(&cause)))?;
        let (queue, batches) = mpsc::channel(QUEUED_BATCHES);
        let (report, delivered) = watch::channel(Lsn::ZERO);
        let courier = Courier { client, url: address.url };
        tokio::spawn(courier.run(Outbox::new(source), batches, report));
        Ok(Endpoint { queue, queued: watch::Sender::new(Lsn::ZERO), delivered })
    }

    /// Queues a batch, and waits while the queue is full. A heartbeat only moves the slot.
    pub async fn send(&self, batch: &Batch) -> Outcome {
        let mut lines = Lines { position: batch.position, ..Lines::default() };
        for event in batch.events.iter().filter(|it| !matches!(it.change, Change::Heartbeat { .. }))
        {
            write_line(&mut lines.bytes, event)
                .map_err(|cause| Failure::system("write JSON", cause))?;
            lines.ends.push((lines.bytes.len(), event.resume.is_some()));
        }
        self.queue.send(lines).await.map_err(|cause| Failure::system("post", cause))?;
        self.queued.send_modify(|queued| *queued = batch.position.max(*queued));
        Ok(())
    }

    pub fn delivered(&self) -> Lsn {
        *self.delivered.borrow()
    }

    /// Waits until every position that was queued has been delivered.
    pub async fn drain(&self) {
        let queued = *self.queued.borrow();
        drop(self.delivered.clone().wait_for(|delivered| *delivered >= queued).await);
    }
}

struct Courier {
    client: Client,
    url: Url,
}

/// Why a request must be sent again, and after how long the endpoint wants that.
struct Refusal {
    reason: String,
    retry_after: Option<Duration>,
}

impl Courier {
    async fn run(
        self,
        mut outbox: Outbox,
        mut batches: mpsc::Receiver<Lines>,
        report: watch::Sender<Lsn>,
    ) {
        loop {
            while !outbox.is_full()
                && let Ok(lines) = batches.try_recv()
            {
                outbox.add(lines);
            }
            let request = outbox.take_request();
            if let Some(request) = &request {
                self.deliver(request).await;
            }
            if let Some(position) = outbox.take_position() {
                report.send_modify(|delivered| *delivered = position.max(*delivered));
            }
            if request.is_none() {
                let Some(lines) = batches.recv().await else { return };
                outbox.add(lines);
            }
        }
    }

    async fn deliver(&self, request: &Request) {
        let host = self.url.host_str().unwrap_or_default();
        let mut backoff = BACKOFF;
        let mut announced = None;
        while let Err(Refusal { reason, retry_after }) = self.post(request).await {
            // Each reason is announced once, and not at each attempt.
            if announced.as_ref() != Some(&reason) {
                note(format_args!("Waiting, and posting to {host} again: {reason}"));
            }
            announced = Some(reason);
            let asked = retry_after.unwrap_or_default().min(LONGEST_ASKED_PAUSE);
            sleep(backoff.next_pause(LONGEST_PAUSE).max(asked)).await;
        }
        if announced.is_some() {
            note(format_args!("{host} takes the changes again."));
        }
    }

    async fn post(&self, request: &Request) -> Result<(), Refusal> {
        let post = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/x-ndjson");
        let sent =
            post.header("Idempotency-Key", &request.key).body(request.body.clone()).send().await;
        let response = sent.map_err(|cause| Refusal {
            reason: root_cause(&cause.without_url()),
            retry_after: None,
        })?;
        if response.status().is_success() {
            return Ok(());
        }
        let seconds =
            response.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        let reason = format!("it answered {}", response.status());
        Err(Refusal { reason, retry_after: seconds.map(Duration::from_secs) })
    }
}
