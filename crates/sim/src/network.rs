//! gRPC calls between simulated machines. The generated clients and servers are the real ones.
//! Below them, each call is a pair of ordered pipes, which can be delayed, partitioned or reset.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame};
use tokio::runtime::Handle;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{Service, http};
use wakeline_proto::channel::{Answer, Channel, Pending};
use wakeline_proto::tasks::{block_on, sleep, within};
use wakeline_rpc::Peer;
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, Result, SqlState};

use crate::chance;
use crate::cluster::{FIRST_PORT, cluster};
use crate::scheduler::{self, elapsed};

/// A sender waits while this many frames are in flight.
const WINDOW_FRAMES: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a pipe checks whether a partition has ended.
const PARTITION_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A node's index, or `None` for the machine that the consumers run on.
pub type Place = Option<usize>;

#[derive(Default)]
pub struct Network {
    /// One-way partitions: the source, the destination, and the time at which the cut ends.
    cuts: Vec<(Place, Place, Duration)>,
    /// This node is cut off from the other nodes until the operator clears the field.
    pub fenced: Option<usize>,
    /// Until this time, messages take up to 200 ms.
    pub slow_until: Duration,
    pipes: Vec<Weak<Mutex<Pipe>>>,
}

impl Network {
    pub fn cut(&mut self, from: Place, to: Place, time: Duration) {
        self.cuts.retain(|(.., until)| *until > elapsed());
        self.cuts.push((from, to, elapsed() + time));
    }

    pub fn isolate(&mut self, node: usize, time: Duration) {
        for other in cluster().all().map(Some).chain([None]) {
            self.cut(Some(node), other, time);
            self.cut(other, Some(node), time);
        }
    }

    /// Breaks the calls to and from `node`, and drops the messages in flight.
    pub fn reset(&mut self, node: usize) {
        self.break_calls(|from, to| [from, to].contains(&Some(node)));
    }

    /// Ends every partition. The calls that one held up are broken, as after a long outage.
    pub fn heal(&mut self) {
        self.break_calls(|from, to| !self.is_open(from, to) || !self.is_open(to, from));
        self.cuts.clear();
    }

    fn break_calls(&self, is_chosen: impl Fn(Place, Place) -> bool) {
        for pipe in self.pipes.iter().filter_map(Weak::upgrade) {
            let pipe = &mut *lock(&pipe);
            if is_chosen(pipe.from, pipe.to) {
                pipe.parcels = [(elapsed(), Parcel::Broken)].into();
                pipe.broken = true;
                pipe.reader.take().into_iter().chain(pipe.writer.take()).for_each(Waker::wake);
            }
        }
    }

    pub fn is_calm(&self) -> bool {
        self.cuts.iter().all(|(.., until)| *until <= elapsed())
    }

    fn is_open(&self, from: Place, to: Place) -> bool {
        let fenced =
            from.and(to).is_some() && self.fenced.is_some_and(|it| [from, to].contains(&Some(it)));
        let now = elapsed();
        !fenced && !self.cuts.iter().any(|cut| (cut.0, cut.1) == (from, to) && now < cut.2)
    }

    fn latency(&self) -> Duration {
        chance::micros(50..if elapsed() < self.slow_until { 200_000 } else { 1500 })
    }
}

fn network<T>(act: impl FnOnce(&mut Network) -> T) -> T {
    act(&mut cluster().network.borrow_mut())
}

pub enum Parcel {
    Head(http::response::Parts),
    Frame(Frame<Bytes>),
    /// A message on a connection that is not a gRPC call.
    Value(Box<dyn std::any::Any + Send>),
    End,
    Broken,
}

struct Pipe {
    from: Place,
    to: Place,
    /// The messages in flight, each with its arrival time.
    parcels: VecDeque<(Duration, Parcel)>,
    broken: bool,
    /// When the writer learns that the reader was dropped.
    abandoned: Option<Duration>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

fn lock(pipe: &Mutex<Pipe>) -> MutexGuard<'_, Pipe> {
    pipe.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Whether a message due at `due` has arrived. If not, schedules a wake-up so that the caller
/// checks again.
fn has_arrived(from: Place, to: Place, due: Duration) -> bool {
    let wait = match due.checked_sub(elapsed()).filter(|left| !left.is_zero()) {
        Some(left) => left,
        None if network(|network| network.is_open(from, to)) => return true,
        None => PARTITION_POLL_INTERVAL,
    };
    scheduler::wake_by(scheduler::now() + wait);
    false
}

pub struct Writer(Arc<Mutex<Pipe>>);

pub struct Reader(Arc<Mutex<Pipe>>);

pub fn pipe(from: Place, to: Place) -> (Writer, Reader) {
    let pipe = Arc::new(Mutex::new(Pipe {
        from,
        to,
        parcels: VecDeque::new(),
        broken: false,
        abandoned: None,
        reader: None,
        writer: None,
    }));
    network(|network| {
        network.pipes.retain(|pipe| pipe.strong_count() > 0);
        network.pipes.push(Arc::downgrade(&pipe));
    });
    (Writer(pipe.clone()), Reader(pipe))
}

impl Writer {
    pub fn send(&self, parcel: Parcel) {
        let pipe = &mut *lock(&self.0);
        if !pipe.broken {
            pipe.parcels.push_back((elapsed() + network(|network| network.latency()), parcel));
            pipe.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    fn is_closed(&self, context: &Context<'_>) -> bool {
        let pipe = &mut *lock(&self.0);
        pipe.writer = Some(context.waker().clone());
        pipe.broken || pipe.abandoned.is_some_and(|due| has_arrived(pipe.to, pipe.from, due))
    }

    async fn unless_closed<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        poll_fn(|context| match self.is_closed(context) {
            true => Poll::Ready(None),
            false => work.as_mut().poll(context).map(Some),
        })
        .await
    }

    async fn send_all(&self, mut body: Body) {
        loop {
            let next = poll_fn(|context| match lock(&self.0).parcels.len() {
                WINDOW_FRAMES.. => Poll::Pending,
                _ => Pin::new(&mut body).poll_frame(context),
            });
            match self.unless_closed(next).await {
                Some(Some(Ok(frame))) => self.send(Parcel::Frame(frame)),
                Some(None) => return self.send(Parcel::End),
                Some(Some(Err(_))) | None => return,
            }
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.send(Parcel::Broken);
    }
}

impl Reader {
    pub fn poll(&self, context: &Context<'_>) -> Poll<Parcel> {
        let pipe = &mut *lock(&self.0);
        pipe.reader = Some(context.waker().clone());
        let arrived = |(due, _): &mut (Duration, Parcel)| has_arrived(pipe.from, pipe.to, *due);
        let Some((_, parcel)) = pipe.parcels.pop_front_if(arrived) else { return Poll::Pending };
        if pipe.parcels.len() + 1 == WINDOW_FRAMES {
            pipe.writer.take().into_iter().for_each(Waker::wake);
        }
        Poll::Ready(parcel)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let pipe = &mut *lock(&self.0);
        pipe.abandoned = Some(elapsed() + network(|network| network.latency()));
        pipe.writer.take().into_iter().for_each(Waker::wake);
    }
}

fn broken() -> Status {
    Status::unavailable("connection reset")
}

/// A pipe's frames, as the body of a request or a response.
struct Incoming(Reader, bool);

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Incoming(reader, ended) = &mut *self;
        if *ended {
            return Poll::Ready(None);
        }
        reader.poll(context).map(|parcel| {
            *ended = !matches!(parcel, Parcel::Frame(_));
            match parcel {
                Parcel::Frame(frame) => Some(Ok(frame)),
                Parcel::End => None,
                Parcel::Head(_) | Parcel::Value(_) | Parcel::Broken => Some(Err(broken())),
            }
        })
    }
}

pub fn dial(target: &ConnInfo) -> Pending<Result<Channel>> {
    let from = scheduler::machine();
    let to = usize::from(target.port() - FIRST_PORT);
    Box::pin(async move {
        sleep(network(|network| network.latency())).await;
        let handshake = poll_fn(|_| {
            let open = |from, to| has_arrived(from, to, Duration::ZERO);
            if open(from, Some(to)) && open(Some(to), from) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        if within(CONNECT_TIMEOUT, handshake).await.is_none() || !cluster().is_up(to) {
            return Err(Error::new(SqlState::UNABLE_TO_CONNECT, format!("could not reach n{to}")));
        }
        Ok(Channel::Simulated(Arc::new(move |request| call(from, to, request))))
    })
}

fn call(from: Place, to: usize, request: http::Request<Body>) -> Answer {
    let (mut head, body) = request.into_parts();
    let runtime = Handle::current();
    let (requests, inbound) = pipe(from, Some(to));
    let (outbound, responses) = pipe(Some(to), from);
    head.extensions.insert(Arc::new(Peer::new(([127, 0, 0, 1], 0).into(), None, None)));
    let due = elapsed() + network(|network| network.latency());
    cluster().spawn_on(to, "serve", move |node| {
        let serve = async {
            let arrival = poll_fn(|_| {
                if has_arrived(from, Some(to), due) { Poll::Ready(()) } else { Poll::Pending }
            });
            outbound.unless_closed(arrival).await?;
            let request = http::Request::from_parts(head, Body::new(Incoming(inbound, false)));
            let Ok(response) = outbound.unless_closed(node.routes.clone().call(request)).await?;
            let (head, body) = response.into_parts();
            outbound.send(Parcel::Head(head));
            outbound.send_all(body).await;
            Some(())
        };
        block_on(&Handle::current(), serve);
    });
    scheduler::spawn(scheduler::process(), "send", move || {
        block_on(&runtime, requests.send_all(body))
    });
    Box::pin(async move {
        match poll_fn(|context| responses.poll(context)).await {
            Parcel::Head(head) => {
                Ok(http::Response::from_parts(head, Body::new(Incoming(responses, false))))
            }
            _ => Err(broken().into()),
        }
    })
}
