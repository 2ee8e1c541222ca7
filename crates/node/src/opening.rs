//! What a primary settles between its recovery and its first write.

use std::sync::Arc;

use tokio::runtime::Handle;
use wakeline_archive::{newest_archived_timeline, unlisted_backend};
use wakeline_engine::{Engine, Opening, Promotion, Role, Running};
use wakeline_settings::Config;
use wakeline_timeline::ForkKind;
use wakeline_types::disk::OsDisk;
use wakeline_types::world::Safeguard;
use wakeline_types::{Result, random_u64};

use crate::directory::{DataDirectory, WAS_PRIMARY};
use crate::follow::follow_successor;
use crate::identity::Identity;
use crate::peers::{Peers, Reply};

enum Verdict {
    Start,
    /// A standby may have log that this primary has lost, so it must take no writes yet.
    FetchBack,
    Replaced,
}

/// Opens the engine. It returns `None` for a primary that finds it has been replaced. The directory
/// is then a standby's, and the node must be started again.
pub(crate) fn open_engine(
    directory: &DataDirectory,
    config: &Arc<Config>,
    identity: Identity,
    runtime: &Handle,
) -> Result<Option<(Running, Peers)>> {
    let role = directory.role();
    let opening = Opening::new(Arc::new(OsDisk), &directory.path, config.clone(), role)?;
    let engine = opening.engine().clone();
    engine.roster().identify_as(identity.id);
    let peers = Peers::new(engine, runtime.clone(), identity, directory.recovers_from_archive());
    let verdict = match role {
        Role::Standby => Ok(Verdict::Start),
        Role::Primary if !directory.has(WAS_PRIMARY) || is_strangers_group(opening.engine()) => {
            begin_copy(directory, &opening).map(|()| Verdict::Start)
        }
        Role::Primary => ask_peers(directory, opening.engine(), &peers),
    };
    match verdict {
        Ok(Verdict::Start) => Ok(Some((opening.start()?, peers))),
        Ok(Verdict::FetchBack) => Ok(Some((opening.start_demoted()?, peers))),
        Ok(Verdict::Replaced) | Err(_) => {
            opening.abandon();
            verdict.map(|_| None)
        }
    }
}

/// A directory that starts as a primary without ever having been made one holds a copy of some
/// primary's data. A new timeline shows consumers that the original's later log is not its own.
fn begin_copy(directory: &DataDirectory, opening: &Opening) -> Result<()> {
    let engine = opening.engine();
    if Safeguard::CopyTimeline.stands() {
        let own = engine.wal().segments().timeline();
        let newest_known = newest_archived_timeline(engine, &unlisted_backend("startup"), own)?;
        opening.fork(Promotion { id: random_u64(), kind: ForkKind::Copy, newest_known })?;
    }
    tracing::info!(
        "this data is a copy, so it becomes a cluster of its own: timeline {} begins at {}",
        engine.wal().segments().timeline(),
        engine.wal().flushed()
    );
    directory.mark(WAS_PRIMARY)
}

/// Whether the log is a group's that this node may not lead alone. That is so in a member's
/// directory that has lost both its node file and its `standby.signal`.
fn is_strangers_group(engine: &Engine) -> bool {
    let members = engine.roster().members();
    let is_only_voter = members.voters().map(Some).eq([engine.roster().node_id()]);
    !members.is_empty() && !is_only_voter
}

fn ask_peers(directory: &DataDirectory, engine: &Engine, peers: &Peers) -> Result<Verdict> {
    let early_standbys = engine.early_standbys().listed(engine.wal().segments().timeline())?;
    let survey = peers.survey(early_standbys.values());
    if let Some(successor) = survey.successor.filter(|_| Safeguard::StepDown.stands()) {
        follow_successor(directory, engine.config(), &peers.identity, &successor)?;
        return Ok(Verdict::Replaced);
    }
    let is_ahead = |(_, reply): &(_, Reply)| {
        early_standbys.contains_key(&reply.state.id) && reply.state.end > engine.wal().flushed()
    };
    let may_lack_log = !early_standbys.is_empty() && !engine.early_standbys().has_kept_cache()
        || survey.outcomes.values().flatten().any(is_ahead);
    Ok(if may_lack_log && Safeguard::FetchBack.stands() {
        Verdict::FetchBack
    } else {
        Verdict::Start
    })
}
