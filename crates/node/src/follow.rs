//! Checking an upstream before `--follow` turns a primary into its standby.
//!
//! A promoted node that is started again with its old command line must stay a primary.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_engine::{Offline, is_unreachable};
use wakeline_settings::ConnInfo;
use wakeline_types::disk::OsDisk;
use wakeline_types::{Result, TimelineId, world};
use wakeline_walreceiver::{Found, find_upstream};

use crate::directory::unusable;

const PAUSE: Duration = Duration::from_millis(100);
const STAY: &str = "If this server is still the primary, start it without --follow.";

/// Changes nothing, here or there. It waits until the upstream can be judged.
pub(crate) fn require_successor(
    directory: &Path,
    upstream: &ConnInfo,
    runtime: &Handle,
) -> Result<()> {
    let (system, ours) = Offline::identify(Arc::new(OsDisk), directory)?;
    let mut last_reason = String::new();
    loop {
        // With our lineage given, a primary on an older timeline would step down.
        let reason = match find_upstream(runtime, upstream, None) {
            Err(cause) if is_unreachable(&cause) => cause.message.clone(),
            Err(cause) => return Err(cause),
            Ok(Found { target, lineage, primary, .. }) => {
                let name = format!("{}:{}", target.host(), target.port());
                let theirs = lineage.history.timeline();
                if lineage.system != system {
                    return Err(unusable(format!("cannot follow {name}, of another cluster"))
                        .detail(format!("Its identifier is {}, and ours {system}.", lineage.system))
                        .hint("Correct --follow, or name an empty directory."));
                }
                if theirs < ours {
                    return Err(unusable(format!("cannot follow {name}, on an older timeline"))
                        .detail(format!("It is on timeline {theirs}, and this server on {ours}."))
                        .hint(STAY));
                }
                // After a promotion, the former upstream may well be this node's own standby.
                if primary || theirs > ours || ours == TimelineId::FIRST {
                    return Ok(());
                }
                format!("{name} is a standby, and has not been promoted")
            }
        };
        if reason != last_reason {
            tracing::warn!("waiting to compare histories with the upstream: {reason}. {STAY}");
            last_reason = reason;
        }
        world::sleep(PAUSE);
    }
}
