//! Finds a node's problems, such as whatever holds back log removal, clean-up or consumers, and
//! gives advice for each.

use wakeline_value::quote_literal;

use crate::report::{Concern, Held, Level, Report, Role, Sender, Slot, SlotKind};
use crate::survey::Survey;
use crate::transactions;
use crate::words::{count, duration, size};

/// A shorter wait for a standby is an ordinary round trip, and is not reported.
const ROUND_TRIP_SECONDS: f64 = 1.0;
pub(crate) const LAGGING_SECONDS: f64 = 60.0;
/// Feedback that trails by up to this many transactions is normal under load.
const FEEDBACK_AGE_MAX: u64 = 100_000;

pub(crate) fn concern(
    level: Level,
    holds: &[Held],
    problem: String,
    advice: impl Into<String>,
) -> Concern {
    Concern { level, holds: holds.into(), slot: None, problem, advice: advice.into() }
}

pub(crate) fn warning_if(is_serious: bool) -> Level {
    if is_serious { Level::Warning } else { Level::Note }
}

pub(crate) fn find(survey: &Survey, report: &Report) -> Vec<Concern> {
    let mut all = Vec::new();
    if report.role == Role::Primary {
        all.extend(quorum(survey, report));
        all.extend(crate::peers::absent_standbys(survey));
        all.extend(synchronized_slots(survey, report));
        all.extend(subscriptions(report));
        let relays = report.subscriptions.iter().filter_map(|it| it.relay.as_ref());
        all.extend(relays.flat_map(crate::relay::concerns));
    }
    let is_primary = report.role == Role::Primary;
    all.extend(report.group.iter().flat_map(|group| crate::group::concerns(group, is_primary)));
    all.extend(replay(survey, report));
    all.extend(archiver(survey, report));
    all.extend(crate::history::concerns(survey, report));
    all.extend(report.senders.iter().filter_map(slow_standby));
    all.extend(report.slots.iter().filter_map(|each| {
        Some(Concern { slot: Some(each.name.clone()), ..slot(survey, report, each)? })
    }));
    all.extend(transactions::keeping_log(survey, report));
    all.extend(transactions::keeping_rows(survey));
    all.sort_by_key(|concern| concern.level);
    all
}

fn quorum(survey: &Survey, report: &Report) -> Option<Concern> {
    let wanted = survey.settings.synchronous_standbys()?;
    let members: Vec<_> = report.senders.iter().filter(|it| it.is_synchronous()).collect();
    let setting = quote_literal(&survey.settings.synchronous_standby_names);
    let problem = if report.commits_blocked {
        format!(
            "Commits and consumers wait: synchronous_standby_names = {setting} needs {}, and has {}.",
            count(wanted.count as u64, "standby"),
            members.len()
        )
    } else {
        let acknowledged = survey.acknowledged;
        let waited = report.log.unreleased.seconds.filter(|waited| {
            *waited > ROUND_TRIP_SECONDS
                && acknowledged == report.log.released.0
                && acknowledged < report.log.applied.0
        })?;
        let late = members.iter().filter(|it| it.flushed.is_none_or(|at| at.0 <= acknowledged));
        let late: Vec<_> = late.map(|sender| name_of(sender)).collect();
        let whom = if late.is_empty() { setting } else { late.join(" and ") };
        format!("Commits and consumers have waited {} for {whom}.", duration(waited))
    };
    let advice = "Bring the standby back, or change synchronous_standby_names and reload.";
    Some(concern(Level::Warning, &[Held::Release], problem, advice))
}

fn synchronized_slots(survey: &Survey, report: &Report) -> Vec<Concern> {
    let judge = |name: String| {
        let slot = report.slots.iter().find(|it| it.name == name && it.kind == SlotKind::Physical);
        let why = match slot {
            None => "is no physical slot here".to_owned(),
            Some(slot) if slot.reader.is_none() => "is not in use".to_owned(),
            Some(slot) => {
                format!("is behind by {}", slot.lag.filter(|it| it.exceeds(ROUND_TRIP_SECONDS))?)
            }
        };
        let problem = format!(
            "Failover slots wait for \"{name}\" of synchronized_standby_slots, which {why}."
        );
        let advice = "Bring its standby back, or take it out of the setting and reload.";
        Some(concern(Level::Warning, &[Held::Release], problem, advice))
    };
    survey.settings.synchronized_slots().into_iter().filter_map(judge).collect()
}

fn subscriptions(report: &Report) -> impl Iterator<Item = Concern> {
    let troubled = report.subscriptions.iter().filter(|it| !it.streaming || it.failure.is_some());
    troubled.map(|each| {
        let (state, advice) = match (each.enabled, each.streaming) {
            (true, true) => ("failing", "The server's log says more."),
            (true, false) => ("not streaming", "The server's log says why."),
            (false, _) => {
                ("disabled", "Enable it or drop it: its slot keeps log on the publisher.")
            }
        };
        let failure = each.failure.as_ref();
        let cause = failure.map(|it| format!(": {} ({})", it.message, it.sqlstate));
        let advice = failure.and_then(|it| it.hint.as_deref()).unwrap_or(advice);
        let problem = format!(
            "Subscription \"{}\" in database \"{}\" is {state}{}.",
            each.name,
            each.database,
            cause.unwrap_or_default()
        );
        concern(warning_if(each.enabled || each.errors > 0), &[], problem, advice)
    })
}

fn replay(survey: &Survey, report: &Report) -> Vec<Concern> {
    let (Some(upstream), settings) = (&report.upstream, &survey.settings) else {
        return Vec::new();
    };
    let mut all = Vec::new();
    // A member with no upstream is waiting for an election, which the group's concerns report.
    let needs_upstream = settings.restore_command.is_empty() && report.group.is_none();
    if let Some(cause) = &survey.fenced_by {
        let problem = format!("This server takes no writes and follows nobody: {}.", cause.message);
        let advice = cause.hint.as_deref().unwrap_or("It keeps trying, and its log says more.");
        all.push(concern(Level::Warning, &[], problem, advice));
    } else if !upstream.streaming && upstream.servers.is_empty() && needs_upstream {
        let problem = "This standby has no upstream.".to_owned();
        let advice = "Set primary_conninfo and reload, or promote it.";
        all.push(concern(Level::Warning, &[], problem, advice));
    } else if !upstream.streaming && !upstream.servers.is_empty() {
        let servers: Vec<_> = upstream.servers.iter().map(ToString::to_string).collect();
        let problem = format!("This standby is not streaming from {}.", servers.join(" or "));
        let advice = "Its log says why. If the primary is lost, promote a standby.";
        all.push(concern(Level::Warning, &[], problem, advice));
    }
    let holds: &[_] = if settings.hot_standby_feedback { &[Held::CleanUp] } else { &[] };
    let allowed = LAGGING_SECONDS + settings.recovery_min_apply_delay.as_secs_f64();
    if upstream.paused {
        let problem = format!("Replay is paused, and is behind by {}.", upstream.lag);
        all.push(concern(Level::Warning, holds, problem, "Run SELECT pg_wal_replay_resume()."));
    } else if upstream.lag.exceeds(allowed) {
        let problem = format!("Replay is behind by {}.", upstream.lag);
        all.push(concern(Level::Warning, holds, problem, "See whether its disk or CPU is busy."));
    }
    all
}

fn archiver(survey: &Survey, report: &Report) -> Option<Concern> {
    let statistics = survey.engine.archiving().statistics().clone();
    let (file, failed) = statistics.failed.last?;
    statistics.archived.last.is_none_or(|(_, archived)| archived < failed).then(|| {
        let kept = size(report.log.flushed.0.bytes_since(survey.engine.archiving().kept_from()));
        let problem = format!("Archiving fails at \"{file}\", and keeps {kept} of log.");
        let advice = "Correct archive_command; the server's log has its error.";
        concern(Level::Warning, &[Held::Log], problem, advice)
    })
}

fn name_of(sender: &Sender) -> String {
    match &sender.address {
        Some(address) => format!("\"{}\" at {address}", sender.name),
        None => format!("\"{}\"", sender.name),
    }
}

/// Warns of a standby that receives the log too slowly. A standby that only replays slowly reports
/// that itself.
fn slow_standby(sender: &Sender) -> Option<Concern> {
    let lag = sender.flush_lag.filter(|lag| lag.exceeds(LAGGING_SECONDS))?;
    let problem = format!("Standby {} is behind by {lag} in receiving the log.", name_of(sender));
    Some(concern(Level::Warning, &[Held::Log], problem, "Check its disk, and the network."))
}

fn slot(survey: &Survey, report: &Report, slot: &Slot) -> Option<Concern> {
    let name = &slot.name;
    let kept = size(slot.retained_bytes);
    let removal = format!("SELECT pg_drop_replication_slot('{name}')");
    let is_physical = slot.kind == SlotKind::Physical;
    let is_copy = slot.kind == SlotKind::Failover && report.role == Role::Standby;
    if let Some(reason) = &slot.invalidation_reason {
        if is_copy {
            // The slot may be valid elsewhere, so do not advise a drop, which would remove it from
            // every node.
            let problem = format!("This node's copy of slot \"{name}\" is invalid ({reason}).");
            let advice = "If the slot is valid on the primary, the copy recovers when its consumer \
                          moves on. Promoting this node before then loses the slot.";
            return Some(concern(Level::Warning, &[], problem, advice));
        }
        let next = match is_physical {
            true => "If its standby's log is gone, make that from a new base backup",
            false => "Its consumer needs a new slot, and a new copy of the data",
        };
        let problem = format!("Slot \"{name}\" is invalid ({reason}).");
        return Some(concern(Level::Warning, &[], problem, format!("Run {removal}. {next}.")));
    }
    // Only the primary knows whether a failover slot is in use.
    if is_copy {
        return None;
    }
    let lag = slot.lag?;
    let is_large = slot.wal_status.as_deref() != Some("reserved");
    let rows_age = slot.rows_age.filter(|age| *age > 0);
    let holds: &[_] = if rows_age.is_some() { &[Held::Log, Held::CleanUp] } else { &[Held::Log] };
    let rows = rows_age.map(|age| format!(" and the dead rows of {}", count(age, "transaction")));
    let keeps = format!("keeps {kept} of log{}", rows.unwrap_or_default());
    let reader = if is_physical { "standby" } else { "consumer" };
    if let Some(idle) = slot.idle_seconds {
        // A consumer that polls is disconnected most of the time, which is harmless while it keeps
        // up.
        let is_serious = is_large || is_physical && slot.rows_age.is_some();
        let problem =
            format!("Slot \"{name}\" has been unused for {}, and {keeps}.", duration(idle));
        let advice = format!("Start its {reader}, or if that is gone for good, run {removal}.");
        return (is_serious || !lag.has_no_commit())
            .then(|| concern(warning_if(is_serious), holds, problem, advice));
    }
    if is_large || !is_physical && lag.exceeds(LAGGING_SECONDS) {
        let problem = format!("The {reader} of slot \"{name}\" is behind by {lag}, and {keeps}.");
        let advice =
            "See that it reads and acknowledges. max_slot_wal_keep_size caps what it keeps.";
        return Some(concern(warning_if(is_large), holds, problem, advice));
    }
    let age = rows_age?;
    let is_quiet = survey.engine.log().last_commit_time().map(|time| survey.seconds_since(time));
    let is_quiet = is_quiet.is_some_and(|seconds| seconds > ROUND_TRIP_SECONDS);
    let (who, advice) = match is_physical {
        true => ("Feedback through", "Ask that standby for its status: it names the cause."),
        false => ("The unfinished snapshot of", "It lets go once its consumer has all the rows."),
    };
    let problem =
        format!("{who} slot \"{name}\" keeps the dead rows of {}.", count(age, "transaction"));
    (is_quiet || age > FEEDBACK_AGE_MAX)
        .then(|| concern(Level::Note, &[Held::CleanUp], problem, advice))
}
