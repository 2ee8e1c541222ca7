//! A server process from its start to its end.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use tokio::net::TcpListener;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use wakeline_auth::Gate;
use wakeline_engine::Role;
use wakeline_frontend::{Frontend, Pool};
use wakeline_peers::NodeId;
use wakeline_proto::tasks::{block_on, within};
use wakeline_rpc::Monitor;
use wakeline_settings::{Config, ConnInfo, PinnedUpstream, Settings};
use wakeline_sql::Host;
use wakeline_subscriber::Relay;
use wakeline_types::{Error, Result, SERVER_VERSION, SqlState};

use crate::archiving::prepare_recovery;
use crate::directory::{DataDirectory, NODE_FILE, is_unfinished};
use crate::identity::{Identity, remembered_options};
use crate::listener::{self, Router, Services};
use crate::node::Node;
use crate::opening::open_engine;
use crate::shutdown::COURTESY_WAIT;
use crate::signals::{Request, Signals};
use crate::{follow, join, logging, recovery_end, rejoin, supervisor};

const DEFAULT_SEGMENT_MEGABYTES: u32 = 16;

/// Why a server that ran has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Asked,
    /// The node must be started again, in a new process and without `follow`. It rewinds its log as
    /// it starts.
    ToRejoin,
}

pub struct StartOptions {
    pub directory: PathBuf,
    /// Settings that outrank the files.
    pub overrides: Vec<(String, String)>,
    pub follow: Option<ConnInfo>,
    /// Any server of the group to join. A node that is a member already ignores it.
    pub join: Option<ConnInfo>,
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

/// Runs a server until SIGINT or SIGTERM. `progress` is told how many bytes of a base backup have
/// arrived, and how many there are.
pub fn run(options: StartOptions, progress: &mut dyn FnMut(u64, u64)) -> Result<Exit> {
    let logged_config = Arc::<OnceLock<_>>::default();
    logging::start(logged_config.clone());
    raise_file_limit();
    crate::faults::dismiss_default_handler();
    let runtime = new_runtime()?;
    let within_runtime = runtime.enter();
    crate::faults::listen()?;
    let process = Process { runtime: runtime.handle(), signals: &Signals::listen()?, host: None };
    let exit = run_node(options, progress, process, &logged_config)?;
    drop(within_runtime);
    runtime.shutdown_background();
    tracing::info!("stopped");
    Ok(exit)
}

/// Runs a server that opens no port, for the simulator. Once the server is up, `host` is given its
/// services.
pub fn run_hosted(
    options: StartOptions,
    runtime: &Handle,
    signals: &Signals,
    host: &dyn Fn(wakeline_rpc::Services),
) -> Result<Exit> {
    let process = Process { runtime, signals, host: Some(host) };
    run_node(options, &mut |_, _| {}, process, &OnceLock::new())
}

/// What a node is given by the process that it runs in.
struct Process<'a> {
    runtime: &'a Handle,
    signals: &'a Signals,
    host: Option<&'a dyn Fn(wakeline_rpc::Services)>,
}

impl Process<'_> {
    /// Opens the server's ports. A hosted node has none.
    fn bind(&self, settings: &Settings) -> Result<Vec<TcpListener>> {
        if self.host.is_some() { Ok(Vec::new()) } else { listener::bind(settings) }
    }

    fn tell_supervisor(&self, state: &str) {
        if self.host.is_none() {
            supervisor::tell(state);
        }
    }
}

fn run_node(
    mut options: StartOptions,
    progress: &mut dyn FnMut(u64, u64),
    process: Process<'_>,
    logged_config: &OnceLock<Arc<Config>>,
) -> Result<Exit> {
    let Process { runtime, signals, .. } = process;
    options.overrides.splice(..0, remembered_options(&options.directory)?);
    let (directory, was_vacant) = claim_directory(&options, &process, progress)?;
    if is_member(&directory)? {
        let config = load_config(&options, &directory)?;
        options.overrides.extend(join::without_recovery_targets(&directory, &config)?);
    }
    let config = Arc::new(load_config(&options, &directory)?);
    drop(logged_config.set(config.clone()));
    warn_of_ignored_settings(&config);

    // The port opens early, so that a client is told that the server is starting.
    let gate = Arc::new(Gate::load(&config.current())?);
    let router = Router::new(config.clone(), gate.clone());
    for listener in process.bind(&config.current())? {
        runtime.spawn(router.clone().accept_from(listener));
    }

    if let Some(upstream) = options.follow.as_ref().filter(|_| !was_vacant) {
        if is_member(&directory)? {
            tracing::warn!("ignoring --follow: a member follows the primary that its group elects");
        } else {
            follow::obey_option(&directory, &config, upstream, runtime)?;
        }
    }
    prepare_recovery(&directory, &config.current())?;
    directory.mark_if_new()?;
    let identity = Identity::open(&directory)?;
    join::prepare_member(&directory, &identity, &config, &options.overrides)?;
    if directory.role() == Role::Standby && !directory.recovers_from_archive() {
        rejoin::rewind_if_needed(&directory, &config, &identity, runtime, signals, progress)?;
    }
    if identity.membership().is_some() {
        config.pin_upstream(Some(PinnedUpstream::default()));
    }
    let Some((running, peers)) = open_engine(&directory, &config, identity, runtime)? else {
        return Ok(Exit::ToRejoin);
    };
    let node = Node::start(
        directory,
        running,
        peers,
        gate.clone(),
        runtime,
        signals.clone(),
        options.overrides.clone(),
    )?;
    recovery_end::watch(&node)?;
    if let Some(relay) = options.relay {
        node.establish(relay).inspect_err(|_| drop(node.stop()))?;
    }
    serve(&node, gate, &router, &process)
}

/// Locks the data directory, and fills it if it is vacant. Returns it, and whether it was vacant.
fn claim_directory(
    options: &StartOptions,
    process: &Process<'_>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<(DataDirectory, bool)> {
    // Bad settings are refused before anything is written. The files of an unfinished directory
    // may be torn, and are about to be discarded, so they are not read.
    if !is_unfinished(&options.directory) {
        Config::load(&options.directory, &options.overrides)?;
    }
    if let Some(relay) = options.relay.as_ref().filter(|_| !options.directory.exists()) {
        relay.check()?;
    }
    let mut directory = DataDirectory::lock(&options.directory)?;
    let is_vacant = directory.is_vacant()?;
    let early_config = Config::load(&directory.path, &options.overrides)?;
    let listeners = process.bind(&early_config.current())?;

    directory.finish_promotion()?;
    if let Some(hosts) = &options.join {
        let is_listed = |id| join::may_be_listed(process.runtime, hosts, id);
        if is_vacant || !member_id(&directory)?.is_some_and(is_listed) {
            // The port stays open meanwhile, so that the primary can check that it reaches it.
            let settings = early_config.current();
            join::join(
                &directory,
                hosts,
                &settings,
                &options.overrides,
                process.runtime,
                progress,
            )?;
        }
        directory.announce()?;
        return Ok((directory, is_vacant));
    }
    drop(listeners);
    match (&options.follow, is_vacant) {
        (None, true) => directory.initialise(DEFAULT_SEGMENT_MEGABYTES)?,
        (Some(upstream), true) => directory.clone_from(process.runtime, upstream, progress)?,
        (_, false) => {}
    }
    directory.announce()?;
    Ok((directory, is_vacant))
}

fn is_member(directory: &DataDirectory) -> Result<bool> {
    Ok(member_id(directory)?.is_some())
}

fn member_id(directory: &DataDirectory) -> Result<Option<NodeId>> {
    let identity = directory.has(NODE_FILE).then(|| Identity::open(directory)).transpose()?;
    Ok(identity.filter(|identity| identity.membership().is_some()).map(|identity| identity.id))
}

fn load_config(options: &StartOptions, directory: &DataDirectory) -> Result<Config> {
    let config = Config::load(&directory.path, &options.overrides)?;
    config.set_internal("data_directory", &directory.path.to_string_lossy());
    Ok(config)
}

fn warn_of_ignored_settings(config: &Config) {
    let names = Vec::from_iter(config.passed_over()).join(", ");
    if !names.is_empty() {
        tracing::warn!("these settings of PostgreSQL mean nothing here, and are ignored: {names}");
    }
}

/// Lets clients in, and serves them until the node is asked to stop.
fn serve(
    node: &Arc<Node>,
    gate: Arc<Gate>,
    router: &Router,
    process: &Process<'_>,
) -> Result<Exit> {
    let Process { runtime, signals, host } = *process;
    let services = wakeline_rpc::Services {
        engine: node.engine.clone(),
        gate: gate.clone(),
        shutdown: node.shutdown.clone(),
        roles: node.controller.clone(),
        monitor: Monitor::new(node.clone(), node.controller.watch_role()),
    };
    host.inspect(|host| host(services.clone()));
    let http = services.clone();
    let (stop_grpc, stopped) = oneshot::channel::<()>();
    let (grpc, connections) = mpsc::channel(16);
    let serving = services.serve(ReceiverStream::new(connections), async { drop(stopped.await) });
    let grpc_server = host.is_none().then(|| runtime.spawn(serving));

    signals.begin_serving();
    let frontend = Arc::new(Frontend {
        pool: Pool::default(),
        engine: node.engine.clone(),
        gate,
        host: node.clone(),
        shutdown: node.shutdown.clone(),
    });
    drop(router.services.set(Services { frontend, grpc, http }));
    announce_readiness(node);
    process.tell_supervisor(supervisor::READY);

    let exit = loop {
        match signals.next() {
            Request::Reload => node.reload_configuration(),
            Request::Stop => break Exit::Asked,
            Request::Restart => break Exit::ToRejoin,
        }
    };
    if exit == Exit::Asked {
        process.tell_supervisor(supervisor::STOPPING);
    }
    let outcome = node.stop().and(node.outcome());
    drop(stop_grpc);
    drop(grpc_server.map(|server| block_on(runtime, within(COURTESY_WAIT, server))));
    node.directory.withdraw();
    outcome.map(|()| exit)
}

fn announce_readiness(node: &Node) {
    let role = if node.engine.in_recovery() { "standby" } else { "primary" };
    let port = node.engine.config().current().port;
    let end = node.engine.wal().flushed();
    tracing::info!("{SERVER_VERSION} is ready as a {role} on port {port}, with its log at {end}");
}

/// The runtime only accepts connections and moves messages, so it gets few threads. Tokio wakes
/// threads that have no work too, and each wake-up delays a synchronous commit.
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
