//! Start-up and shutdown, in order.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use wakeline_engine::{Engine, Role};
use wakeline_feedback::{SenderState, SenderStatus};
use wakeline_frontend::Frontend;
use wakeline_settings::{Config, ConnInfo};
use wakeline_sql::{Host, ReceiverStatus};
use wakeline_types::disk::OsDisk;
use wakeline_types::{Backend, BackendKind, Error, Latch, Result, SERVER_VERSION, SqlState};
use wakeline_walreceiver::Receiver;
use wakeline_walsender::Shutdown;

use crate::directory::DataDirectory;
use crate::listener::{self, Router, Services};
use crate::logging;
use crate::signals::{Request, Signals};

const DEFAULT_SEGMENT_MEGABYTES: u32 = 16;
/// The longest wait for clients to leave, and for standbys to get the last of the log.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);
/// The wait for what loses nothing by being cut short: a consumer's slot sends the rest again.
const COURTESY_WAIT: Duration = Duration::from_secs(1);

pub struct StartOptions {
    pub directory: PathBuf,
    /// Settings that outrank the files.
    pub overrides: Vec<(String, String)>,
    pub follow: Option<ConnInfo>,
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
pub fn run(options: StartOptions, progress: &mut dyn FnMut(u64, u64)) -> Result<()> {
    let logged_config = Arc::<OnceLock<_>>::default();
    logging::start(logged_config.clone());
    raise_file_limit();
    let runtime = new_runtime()?;
    let within_runtime = runtime.enter();
    let signals = Signals::listen()?;

    // What can be refused is refused before anything is written.
    let load = |directory: &Path| Config::load(directory, &options.overrides);
    load(&options.directory)?;
    let mut directory = DataDirectory::lock(&options.directory)?;
    let (vacant, early) = (directory.is_vacant()?, load(&directory.path)?);
    drop(listener::bind(&early.current())?);
    match (&options.follow, vacant) {
        (None, true) => directory.initialise(DEFAULT_SEGMENT_MEGABYTES)?,
        (None, false) => {}
        (Some(upstream), true) => directory.clone_from(runtime.handle(), upstream, progress)?,
        (Some(upstream), false) => directory.follow(&early, upstream)?,
    }
    directory.announce()?;

    let (config, role) = (Arc::new(load(&directory.path)?), directory.role()?);
    drop(logged_config.set(config.clone()));
    let router = Router::new(config.clone());
    for listener in listener::bind(&config.current())? {
        runtime.spawn(router.clone().accept_from(listener));
    }
    let node = Node::start(&directory.path, config, role, &runtime)?;

    let (stop_grpc, stopped) = oneshot::channel::<()>();
    let (grpc, connections) = mpsc::channel(16);
    let (engine, shutdown) = (node.engine.clone(), node.shutdown.clone());
    let services = wakeline_rpc::Services { engine: engine.clone(), shutdown: shutdown.clone() };
    let grpc_server = runtime
        .spawn(services.serve(ReceiverStream::new(connections), async { drop(stopped.await) }));
    signals.begin_serving();
    drop(router.services.set(Services {
        frontend: Arc::new(Frontend { engine, host: node.clone(), shutdown }),
        grpc,
    }));
    node.announce(role);

    while signals.next() == Request::Reload {
        node.reload_configuration();
    }
    let outcome = node.stop();
    drop(stop_grpc);
    drop(runtime.block_on(tokio::time::timeout(COURTESY_WAIT, grpc_server)));
    drop(within_runtime);
    runtime.shutdown_background();
    outcome.inspect(|()| tracing::info!("stopped"))
}

/// Two threads are plenty, since the runtime only accepts connections and moves messages.
fn new_runtime() -> Result<Runtime> {
    let built = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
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

struct Node {
    engine: Arc<Engine>,
    receiver: Option<Receiver>,
    shutdown: Arc<Shutdown>,
}

impl Node {
    fn start(
        directory: &Path,
        config: Arc<Config>,
        role: Role,
        runtime: &Runtime,
    ) -> Result<Arc<Node>> {
        let engine = Engine::open(Arc::new(OsDisk), directory, config.clone(), role)?;
        config.set_internal("data_directory", &directory.to_string_lossy());
        config
            .set_internal("wal_segment_size", &engine.wal().segments().size().bytes().to_string());
        config.set_internal("in_hot_standby", if role == Role::Standby { "on" } else { "off" });
        let receiver = (role == Role::Standby)
            .then(|| Receiver::start(engine.clone(), runtime.handle().clone()))
            .transpose()?;
        Ok(Arc::new(Node { engine, receiver, shutdown: Arc::default() }))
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

    /// Clients, the last checkpoint, logical senders, physical senders: so standbys get everything.
    fn stop(&self) -> Result<()> {
        tracing::info!("shutting down");
        let (engine, backends) = (&self.engine, self.engine.backends());
        let senders = |wanted: fn(&SenderStatus) -> bool| {
            let senders = engine.senders().list().into_iter();
            senders.filter(wanted).map(|sender| sender.backend).collect::<Vec<_>>()
        };
        let of_kind = |kind| {
            backends.list().into_iter().filter(|backend| backend.kind == kind).collect::<Vec<_>>()
        };

        backends.close();
        let not_streaming =
            senders(|sender| matches!(sender.state, SenderState::Startup | SenderState::Backup));
        self.terminate([of_kind(BackendKind::Client), not_streaming].concat(), SHUTDOWN_WAIT);
        self.receiver.iter().for_each(Receiver::stop);
        engine.stop_writing()?;

        self.shutdown.finish_logical();
        self.wait_for(&senders(|sender| sender.logical), COURTESY_WAIT);
        self.terminate(senders(|sender| sender.logical), COURTESY_WAIT);
        self.shutdown.finish_physical();
        self.wait_for(&senders(|sender| sender.state != SenderState::Startup), SHUTDOWN_WAIT);
        self.terminate(of_kind(BackendKind::Walsender), COURTESY_WAIT);
        engine.close()
    }

    fn terminate(&self, backends: Vec<Arc<Backend>>, limit: Duration) {
        backends.iter().for_each(|backend| backend.terminate(Backend::administrator_command()));
        self.wait_for(&backends, limit);
    }

    fn wait_for(&self, leaving: &[Arc<Backend>], limit: Duration) {
        let (backends, latch, deadline) =
            (self.engine.backends(), Arc::<Latch>::default(), Instant::now() + limit);
        let _subscription = backends.left().subscribe(&latch);
        for backend in leaving {
            while backends.connection(backend.pid).is_some() && Instant::now() < deadline {
                latch.wait(Some(deadline));
            }
        }
    }
}

impl Host for Node {
    fn reload_configuration(&self) {
        tracing::info!("reloading the configuration");
        self.engine.config().reload().iter().for_each(|problem| tracing::warn!("{problem}"));
    }

    fn receiver_status(&self) -> Option<ReceiverStatus> {
        let (status, wal) = (self.receiver.as_ref()?.status()?, self.engine.wal());
        let timeline = wal.segments().timeline();
        Some(ReceiverStatus {
            pid: status.pid,
            status: "streaming",
            receive_start: Some((status.start, timeline)),
            flushed: Some(wal.flushed()),
            written: Some(wal.tip().end),
            received_timeline: Some(timeline),
            last_message_sent: None,
            last_message_received: Some(status.last_heard),
            latest_end: Some(status.upstream_end),
            slot_name: status.slot,
            sender_host: status.upstream.host().to_owned(),
            sender_port: status.upstream.port(),
            conninfo: status.upstream.without_secrets().to_string(),
        })
    }
}
