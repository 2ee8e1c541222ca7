//! A node from its start to its end.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tokio::runtime::{Handle, Runtime};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_stream::wrappers::ReceiverStream;
use wakeline_auth::Gate;
use wakeline_engine::{Engine, Role};
use wakeline_frontend::Frontend;
use wakeline_monitor::Watched;
use wakeline_proto::tasks::{block_on, within};
use wakeline_rpc::{Monitor, PromotionKind};
use wakeline_settings::{Config, ConnInfo, Settings};
use wakeline_sql::{Host, PromotionDone, ReceiverStatus, WorkerSessions};
use wakeline_subscriber::{Relay, Subscriber};
use wakeline_types::sync::Mutex;
use wakeline_types::{Error, Result, SERVER_VERSION, SqlState, Thread};
use wakeline_walreceiver::{Receiver, SlotRelay};
use wakeline_walsender::Shutdown;

use crate::archiving::Archiving;
use crate::directory::DataDirectory;
use crate::identity::Identity;
use crate::listener::{self, Router, Services};
use crate::opening::open_engine;
use crate::peers::{Greeter, Peers};
use crate::shutdown::COURTESY_WAIT;
use crate::signals::{Request, Signals};
use crate::{follow, logging, rejoin, supervisor};

const DEFAULT_SEGMENT_MEGABYTES: u32 = 16;

/// Why a server that ran has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Asked,
    /// Start it again, in a new process and without `follow`: it mends itself as it starts.
    ToRejoin,
}

pub struct StartOptions {
    pub directory: PathBuf,
    /// Settings that outrank the files.
    pub overrides: Vec<(String, String)>,
    pub follow: Option<ConnInfo>,
    pub relay: Option<Relay>,
}

/// Makes a new cluster in a directory that is empty or missing.
pub fn init(directory: &Path, segment_mb: u32) -> Result<()> {
    wakeline_timeline::SegmentSize::from_megabytes(segment_mb)?;
    let directory = DataDirectory::lock(directory)?;
    if !directory.is_vacant()? {
        let message = format!("directory \"{}\" already holds a cluster", directory.path.display());
        return Err(Error::new(SqlState::DUPLICATE_OBJECT, message)
            .hint("Start it with \"wakeline start\", or name an empty directory."));
    }
    directory.initialise(segment_mb)
}

/// Runs a server until SIGINT or SIGTERM. `progress` hears of a base backup's bytes, done and in all.
pub fn run(options: StartOptions, progress: &mut dyn FnMut(u64, u64)) -> Result<Exit> {
    let logged_config = Arc::<OnceLock<_>>::default();
    logging::start(logged_config.clone());
    raise_file_limit();
    crate::faults::dismiss_default_handler();
    let runtime = new_runtime()?;
    let within_runtime = runtime.enter();
    crate::faults::listen()?;
    let process = Process { runtime: runtime.handle(), signals: &Signals::listen()?, host: None };
    let exit = live(options, progress, process, &logged_config)?;
    drop(within_runtime);
    runtime.shutdown_background();
    tracing::info!("stopped");
    Ok(exit)
}

/// Runs a server that opens no port, for the simulator: once it is up, `host` is given its services.
pub fn run_hosted(
    options: StartOptions,
    runtime: &Handle,
    signals: &Signals,
    host: &dyn Fn(wakeline_rpc::Services),
) -> Result<Exit> {
    live(options, &mut |_, _| {}, Process { runtime, signals, host: Some(host) }, &OnceLock::new())
}

/// What a node is given by the process that it runs in.
struct Process<'a> {
    runtime: &'a Handle,
    signals: &'a Signals,
    host: Option<&'a dyn Fn(wakeline_rpc::Services)>,
}

fn live(
    options: StartOptions,
    progress: &mut dyn FnMut(u64, u64),
    Process { runtime, signals, host }: Process<'_>,
    logged_config: &OnceLock<Arc<Config>>,
) -> Result<Exit> {
    let bind =
        |settings: &Settings| host.map_or_else(|| listener::bind(settings), |_| Ok(Vec::new()));

    // What can be refused is refused before anything is written.
    let load = |directory: &Path| Config::load(directory, &options.overrides);
    load(&options.directory)?;
    if let Some(relay) = options.relay.as_ref().filter(|_| !options.directory.exists()) {
        relay.check()?;
    }
    let mut directory = DataDirectory::lock(&options.directory)?;
    let (vacant, early) = (directory.is_vacant()?, load(&directory.path)?);
    drop(bind(&early.current())?);
    directory.finish_promotion()?;
    match (&options.follow, vacant) {
        (None, true) => directory.initialise(DEFAULT_SEGMENT_MEGABYTES)?,
        (Some(upstream), true) => directory.clone_from(runtime, upstream, progress)?,
        (_, false) => {}
    }
    directory.announce()?;

    let config = Arc::new(load(&directory.path)?);
    drop(logged_config.set(config.clone()));
    config.set_internal("data_directory", &directory.path.to_string_lossy());
    let passed_over = Vec::from_iter(config.passed_over()).join(", ");
    if !passed_over.is_empty() {
        tracing::warn!(
            "these settings of PostgreSQL mean nothing here, and are ignored: {passed_over}"
        );
    }
    let gate = Arc::new(Gate::load(&config.current())?);
    let router = Router::new(config.clone(), gate.clone());
    for listener in bind(&config.current())? {
        runtime.spawn(router.clone().accept_from(listener));
    }
    if let Some(upstream) = options.follow.as_ref().filter(|_| !vacant) {
        if directory.role() == Role::Primary {
            follow::require_successor(&directory.path, upstream, runtime)?;
        }
        directory.follow(&config, upstream)?;
        config.reload().iter().for_each(|problem| tracing::warn!("{problem}"));
    }
    let role = directory.role();
    directory.prepare_recovery(&config.current(), role)?;
    directory.mark_if_new()?;
    let identity = Identity::open(&directory.path)?;
    if role == Role::Standby && !directory.recovers_from_archive() {
        rejoin::mend(&directory, &config, &identity, runtime, signals, progress)?;
    }
    let Some((engine, peers)) = open_engine(&directory, &config, identity, runtime)? else {
        return Ok(Exit::ToRejoin);
    };
    let node = Node::start(directory, engine, peers, gate.clone(), runtime, signals.clone())?;

    if let Some(relay) = &options.relay {
        node.establish(relay).inspect_err(|_| drop(node.stop()))?;
    }

    let (stop_grpc, stopped) = oneshot::channel::<()>();
    let (grpc, connections) = mpsc::channel(16);
    let (engine, shutdown) = (node.engine.clone(), node.shutdown.clone());
    let services = wakeline_rpc::Services {
        engine: engine.clone(),
        gate: gate.clone(),
        shutdown: shutdown.clone(),
        roles: node.clone(),
        monitor: Monitor::new(node.clone(), node.standing.subscribe()),
    };
    host.inspect(|host| host(services.clone()));
    let http = services.clone();
    let serve = services.serve(ReceiverStream::new(connections), async { drop(stopped.await) });
    let grpc_server = host.is_none().then(|| runtime.spawn(serve));
    signals.begin_serving();
    drop(router.services.set(Services {
        frontend: Arc::new(Frontend { engine, gate, host: node.clone(), shutdown }),
        grpc,
        http,
    }));
    node.announce(role);
    let tell_supervisor = |state| host.is_none().then(|| supervisor::tell(state));
    tell_supervisor(supervisor::READY);

    let exit = loop {
        match signals.next() {
            Request::Reload => node.reload_configuration(),
            Request::Stop => break Exit::Asked,
            Request::Restart => break Exit::ToRejoin,
        }
    };
    if exit == Exit::Asked {
        tell_supervisor(supervisor::STOPPING);
    }
    let outcome = node.stop().and(node.archiving.outcome());
    drop(stop_grpc);
    drop(grpc_server.map(|server| block_on(runtime, within(COURTESY_WAIT, server))));
    node.directory.withdraw();
    outcome.map(|()| exit)
}

/// It only accepts connections and moves messages. A thread that it does not need is woken all the
/// same, which a synchronous commit pays for.
fn new_runtime() -> Result<Runtime> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let built = tokio::runtime::Builder::new_multi_thread()
        .worker_threads((cores / 2).clamp(1, 4))
        .thread_name("network")
        .enable_all()
        .build();
    built.map_err(|cause| {
        Error::new(
            SqlState::INSUFFICIENT_RESOURCES,
            format!("could not start the network threads: {cause}"),
        )
    })
}

/// The usual soft limit of 1,024 files is below the default number of connections.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(cause) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::debug!("could not raise the limit on open files: {cause}");
    }
}

pub(crate) struct Node {
    pub directory: Arc<DataDirectory>,
    pub engine: Arc<Engine>,
    pub peers: Peers,
    pub greeter: Arc<Greeter>,
    gate: Arc<Gate>,
    pub runtime: Handle,
    /// Held through each change of role. It says whether the node is stopping.
    pub role: Mutex<bool>,
    /// The same for health checks, which must not wait. Each change of role marks it as changed.
    pub standing: watch::Sender<bool>,
    pub receiver: Mutex<Option<Arc<Receiver>>>,
    /// The newest timeline that a receiver, since stopped, has heard of.
    pub newest_timeline: std::sync::atomic::AtomicU32,
    pub archiving: Archiving,
    pub subscriber: Arc<Subscriber>,
    pub shutdown: Arc<Shutdown>,
    pub requests: Signals,
}

impl Node {
    fn start(
        directory: DataDirectory,
        engine: Arc<Engine>,
        peers: Peers,
        gate: Arc<Gate>,
        runtime: &Handle,
        requests: Signals,
    ) -> Result<Arc<Node>> {
        let segment_bytes = engine.wal().segments().size().bytes();
        engine.config().set_internal("wal_segment_size", &segment_bytes.to_string());
        engine.set_upstream(Box::new(SlotRelay {
            engine: Arc::downgrade(&engine),
            runtime: runtime.clone(),
        }));
        let (directory, runtime) = (Arc::new(directory), runtime.clone());
        let node = Arc::new(Node {
            archiving: Archiving::start(&engine)?,
            subscriber: Subscriber::new(engine.clone()),
            directory,
            engine,
            peers,
            greeter: Arc::default(),
            gate,
            runtime,
            role: Mutex::new(false),
            standing: watch::Sender::new(false),
            receiver: Mutex::default(),
            newest_timeline: 0.into(),
            shutdown: Arc::default(),
            requests,
        });
        node.start_archive_cleanup()?;
        let sessions = WorkerSessions { engine: node.engine.clone(), host: node.clone() };
        node.subscriber.start(Arc::new(sessions))?;
        if node.engine.in_recovery() {
            node.start_recovery()?;
        }
        node.greeter.start(node.clone())?;
        Ok(node)
    }

    fn establish(self: &Arc<Self>, relay: &Relay) -> Result<()> {
        let sessions = WorkerSessions { engine: self.engine.clone(), host: self.clone() };
        relay.establish(&self.subscriber, &sessions)
    }

    fn announce(&self, role: Role) {
        let (role, port) = (
            if role == Role::Standby { "standby" } else { "primary" },
            self.engine.config().current().port,
        );
        tracing::info!(
            "{SERVER_VERSION} is ready as a {role} on port {port}, with its log at {}",
            self.engine.wal().flushed()
        );
    }
}

impl Watched for Node {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn receiver(&self) -> Option<Arc<Receiver>> {
        self.receiver.lock().clone()
    }

    fn subscriptions(&self) -> &Subscriber {
        &self.subscriber
    }
}

impl Host for Node {
    fn reload_configuration(&self) {
        tracing::info!("reloading the configuration");
        self.engine.config().reload().iter().for_each(|problem| tracing::warn!("{problem}"));
        let problems = self.gate.reload(&self.engine.config().current());
        problems.iter().for_each(|problem| tracing::warn!("{problem}"));
        self.engine.apply_settings();
    }

    fn request_promotion(self: Arc<Self>, done: PromotionDone) -> Result<()> {
        let promote = move || {
            let outcome = self.promote_as(PromotionKind::Failover);
            if let Err(cause) = &outcome {
                tracing::error!("the promotion has failed: {cause}");
            }
            done(outcome);
        };
        Thread::spawn("promotion", promote).map(drop)
    }

    fn subscriber(&self) -> &Arc<Subscriber> {
        &self.subscriber
    }

    fn receiver_status(&self) -> Option<ReceiverStatus> {
        let (status, wal) = (self.receiver.lock().as_ref()?.status()?, self.engine.wal());
        let timeline = wal.segments().timeline();
        Some(ReceiverStatus {
            pid: status.pid,
            status: "streaming",
            receive_start: Some((status.start, timeline)),
            flushed: Some(wal.flushed()),
            written: Some(wal.tip().end),
            received_timeline: Some(timeline),
            last_message_sent: status.last_sent,
            last_message_received: Some(status.last_heard),
            latest_end: Some(status.upstream_end),
            slot_name: status.slot,
            sender_host: status.upstream.host().to_owned(),
            sender_port: status.upstream.port(),
            conninfo: status.upstream.without_secrets().to_string(),
        })
    }
}
