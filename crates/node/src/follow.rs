//! Turning a primary into a standby: of the upstream in `--follow`, or of its own successor.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use wakeline_engine::{Offline, Role, is_unreachable};
use wakeline_peers::{Address, Successor};
use wakeline_settings::{Config, ConnInfo};
use wakeline_types::disk::OsDisk;
use wakeline_types::{Result, TimelineId, world};
use wakeline_walreceiver::{Found, find_upstream};

use crate::directory::{DataDirectory, unusable};
use crate::identity::Identity;
use crate::peers::login_options;
use crate::reload::reload_settings;

const PAUSE: Duration = Duration::from_millis(100);
const STAY: &str = "If this server is still the primary, start it without --follow.";

/// Makes a former primary's directory that of a standby of `successor`. It logs in as it did when
/// it last was a standby, or else as the successor did.
pub(crate) fn follow_successor(
    directory: &DataDirectory,
    config: &Config,
    identity: &Identity,
    successor: &Successor,
) -> Result<()> {
    let Successor { timeline, address, .. } = successor;
    tracing::warn!(
        "{address} is on timeline {timeline}, so this server takes no more writes, and becomes its standby"
    );
    let options = match config.current().primary_conninfo.as_str() {
        "" => login_options(&ConnInfo::parse(&successor.login_options).unwrap_or_default()),
        own => ConnInfo::parse(own)?.with_service()?,
    };
    // The upstream is saved before the role, so that no crash leaves a standby that follows nobody.
    directory.follow(config, &pointed_at(&options, address)?)?;
    identity.note_timeline(*timeline, address)
}

/// Returns `upstream` changed to lead to `primary`. A list of hosts is kept, with `primary` added if it is new,
/// because a standby finds the primary among its hosts by itself.
pub(crate) fn pointed_at(upstream: &ConnInfo, primary: &Address) -> Result<ConnInfo> {
    let mut addresses: Vec<_> = upstream.servers()?.iter().map(Address::of).collect();
    if addresses.contains(primary) && upstream.get("host").is_some() {
        return Ok(upstream.clone());
    }
    if addresses.len() == 1 {
        addresses.clear();
    }
    addresses.push(primary.clone());
    upstream.among(addresses.iter().map(|address| (address.host.as_str(), address.port)))
}

/// Makes an existing data directory that of a standby of the `upstream` in `--follow`.
pub(crate) fn obey_option(
    directory: &DataDirectory,
    config: &Config,
    upstream: &ConnInfo,
    runtime: &Handle,
) -> Result<()> {
    if directory.role() == Role::Primary {
        let is_old_upstream = config.current().primary_conninfo == upstream.to_string();
        if !may_follow(&directory.path, upstream, is_old_upstream, runtime)? {
            return Ok(());
        }
    }
    directory.follow(config, upstream)?;
    reload_settings(config);
    Ok(())
}

/// Checks an upstream before `--follow` turns a primary into its standby. A promoted node that is
/// started again with its old command line must stay a primary.
///
/// The check changes nothing, here or there, and waits until the upstream can be judged.
fn may_follow(
    directory: &Path,
    upstream: &ConnInfo,
    is_old_upstream: bool,
    runtime: &Handle,
) -> Result<bool> {
    let (system, history) = Offline::identify(Arc::new(OsDisk), directory)?;
    let ours = history.timeline();
    let mut last_reason = String::new();
    loop {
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
                if primary || theirs > ours || ours == TimelineId::FIRST {
                    return Ok(true);
                }
                if is_old_upstream {
                    tracing::warn!(
                        "ignoring --follow: this server has been promoted since it followed \
                         {name}, which is now a standby on the same timeline"
                    );
                    return Ok(false);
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
