//! History and the archive of `archive_url`, and what is wrong with them.

use wakeline_types::Error;

use crate::concerns::{LAGGING_SECONDS, concern};
use crate::report::{Archive, Concern, Failure, Held, History, Level, Position, Report, Role};
use crate::survey::{Survey, unix};
use crate::words::size;

pub(crate) fn describe_history(survey: &Survey) -> Option<History> {
    let history = survey.engine.history();
    let extent = history.extent(history.relay_database());
    extent.is_kept.then(|| History {
        oldest: Position(extent.oldest_position),
        oldest_time: unix(extent.oldest_time),
        bytes: survey.engine.positions().applied().bytes_since(extent.oldest_position),
    })
}

fn describe_failure(error: Error) -> Failure {
    let detail = error.detail.as_ref().map(|detail| format!(": {}", detail.trim_end_matches('.')));
    Failure {
        sqlstate: error.code.to_string(),
        message: format!("{}{}", error.message, detail.unwrap_or_default()),
        hint: error.hint.clone(),
    }
}

pub(crate) fn describe_archive(survey: &mut Survey) -> Option<Archive> {
    let history = survey.engine.history();
    let uploaded = history.uploaded()?;
    let status = history.upload_status().clone();
    let archived = uploaded.to.max(status.archived);
    Some(Archive {
        oldest: Position(uploaded.from),
        archived: Position(archived),
        lag: (!survey.engine.in_recovery()).then(|| survey.backlog.after_any(archived)),
        newest_backup_time: uploaded.newest_backup.map(unix),
        failure: status.failure.or(status.upkeep_failure).map(describe_failure),
    })
}

pub(crate) fn concerns(survey: &Survey, report: &Report) -> Option<Concern> {
    let has_url = !survey.settings.archive_url.is_empty();
    let Some(archive) = &report.archive else {
        let stranded = report.slots.iter().find(|it| {
            let oldest_bytes = report.log.flushed.0.bytes_since(report.log.oldest.0);
            !has_url && it.invalidation_reason.is_none() && it.retained_bytes > oldest_bytes
        })?;
        let problem =
            format!("Slot \"{}\" needs archived log, and archive_url is not set.", stranded.name);
        return Some(concern(Level::Warning, &[Held::Log], problem, "Set it again, and reload."));
    };
    if report.role == Role::Standby && !has_url {
        let problem = "The primary has archive_url, and this standby has none.".to_owned();
        let advice = "Set it here too, or archiving stops when this node is promoted.";
        return Some(concern(Level::Warning, &[], problem, advice));
    }
    let lag = archive.lag?;
    match &archive.failure {
        Some(Failure { message, hint, .. }) => {
            let problem =
                format!("Archiving fails, with {} of log waiting: {message}.", size(lag.bytes));
            let advice = hint.as_deref().unwrap_or("The server's log says more.");
            Some(concern(Level::Warning, &[Held::Log], problem, advice))
        }
        None if lag.exceeds(LAGGING_SECONDS) => {
            let problem = format!("The archive is behind by {lag}.");
            let advice = "Check its speed, and that the synchronous standbys are there.";
            Some(concern(Level::Warning, &[Held::Log], problem, advice))
        }
        None => None,
    }
}
