//! What the archiver has done since start-up, and how far history and the archive reach.

use wakeline_engine::Tally;

use super::{Entry, row};
use crate::execute::Row;

pub const ARCHIVER: Entry = (
    "pg_stat_archiver",
    "archived_count int8, last_archived_wal text, last_archived_time timestamptz,
     failed_count int8, last_failed_wal text, last_failed_time timestamptz,
     stats_reset timestamptz",
    |context| {
        let all = context.engine.archiving().statistics().clone();
        Ok(vec![[columns(all.archived), columns(all.failed), row![all.since]].concat()])
    },
);

pub const HISTORY: Entry = (
    "wakeline_history",
    "oldest_lsn pg_lsn, oldest_time timestamptz, archived_lsn pg_lsn,
     newest_backup_time timestamptz",
    |context| {
        let history = context.engine.history();
        let extent = history.extent(context.connection.database());
        let backup = history.uploaded().and_then(|uploaded| uploaded.newest_backup);
        Ok(vec![row![extent.oldest_position, extent.oldest_time, history.archived_end(), backup]])
    },
);

fn columns(tally: Tally) -> Row {
    let (file, time) = tally.last.unzip();
    row![tally.count as i64, file, time]
}
