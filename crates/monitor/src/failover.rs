//! Whether a failover now would lose anything.

use wakeline_engine::SyncWait;
use wakeline_settings::SynchronousCommit;

use crate::report::{Failover, Loss, Position, Report, Sender, SenderKind};
use crate::survey::Survey;
use crate::words::{duration, size};

pub(crate) fn judge(survey: &Survey, report: &Report) -> Failover {
    if let Some(group) = &report.group {
        return crate::group::judge_failover(group);
    }
    if survey.fenced_by.is_some() {
        let summary =
            "A promotion of this server is refused until it has finished its change of role.";
        return Failover { loss: Loss::Unknown, candidate: None, summary: summary.to_owned() };
    }
    match &report.upstream {
        None => of_primary(survey, report),
        Some(upstream) => {
            let awaited = survey.receiver.as_ref().is_some_and(|receiver| receiver.was_awaited());
            of_standby(survey.engine.positions().sync_waits(), awaited, upstream.streaming)
        }
    }
}

fn of_primary(survey: &Survey, report: &Report) -> Failover {
    let standbys = report.senders.iter().filter(|sender| sender.kind == SenderKind::Standby);
    let is_safe =
        |it: &Sender| it.is_synchronous() && it.flushed >= Some(Position(survey.acknowledged));
    let best = standbys.max_by_key(|it| (is_safe(it), it.flushed, it.replayed));
    let Some((best, address)) = best.and_then(|best| Some((best, best.address.clone()?))) else {
        let summary = "There is nothing to fail over to: no standby is connected.".to_owned();
        return Failover { loss: Loss::NoStandby, candidate: None, summary };
    };
    let lacks = best.flush_lag.unwrap_or_default();
    // If a consumer counts as a synchronous standby, a commit can be acknowledged although no
    // standby has it.
    let consumers_confirm =
        report.senders.iter().any(|it| it.kind == SenderKind::Consumer && it.is_synchronous());
    let commits_wait = survey.engine.positions().sync_waits().quorum
        && survey.settings.synchronous_commit >= SynchronousCommit::RemoteWrite
        && !consumers_confirm;
    let (loss, summary) = if commits_wait && is_safe(best) {
        let why = "is synchronous, and has every commit that waited for a standby";
        (Loss::Nothing, format!("A failover now would lose nothing: {address} {why}."))
    } else if lacks.has_no_commit() {
        let summary = format!(
            "A failover now would lose nothing: {address} has every commit. But commits do not \
             wait for it, so one under load could lose the last few."
        );
        (Loss::NothingYet, summary)
    } else if let Some(seconds) = lacks.seconds {
        let time = duration(seconds);
        let bytes = size(lacks.bytes);
        let summary = format!(
            "A failover now would lose commits: the best standby, {address}, lacks those of the \
             last {time} ({bytes} of log)."
        );
        (Loss::Commits, summary)
    } else {
        let summary = match best.flushed {
            Some(_) => format!("lacks {} of log", size(lacks.bytes)),
            None => "has yet to say how much log it has".to_owned(),
        };
        let summary =
            format!("A failover now might lose commits: the best standby, {address}, {summary}.");
        (Loss::Unknown, summary)
    };
    Failover { loss, candidate: Some(address), summary }
}

/// The verdict on promoting this standby, based on what its upstream last told it.
fn of_standby(sync_waits: SyncWait, awaited: bool, streaming: bool) -> Failover {
    let (wait, since) = match streaming {
        true => ("wait for it", ""),
        false => (
            "waited for it when it last heard from the primary",
            ", and that its settings have not changed since",
        ),
    };
    let (loss, summary) = match (awaited, sync_waits) {
        (true, SyncWait { quorum: true, slots: false }) => (
            Loss::Nothing,
            format!(
                "Promoting this standby would lose nothing: commits {wait}. That assumes that the \
                 primary's synchronous_commit is not local or off{since}."
            ),
        ),
        (true, _) => (
            Loss::Unknown,
            format!(
                "Promoting this standby might lose the last commits, but none that a failover slot has \
                 sent: consumers {wait}."
            ),
        ),
        (false, SyncWait { quorum: true, .. }) => (
            Loss::Unknown,
            "Promoting this standby loses nothing if enough of the standbys in the primary's \
             synchronous_standby_names answer it, and is refused otherwise."
                .to_owned(),
        ),
        (false, _) => (
            Loss::Unknown,
            "Promoting this standby might lose the last commits: they do not wait for any standby."
                .to_owned(),
        ),
    };
    Failover { loss, candidate: None, summary }
}
