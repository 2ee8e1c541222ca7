//! A record or a change in one line. `docs/formats.md` says what the fields mean.

use wakeline_catalog::Object;
use wakeline_engine::RosterRecord;
use wakeline_types::{Origin, Result, Timestamp, Xid};
use wakeline_wal::{Change, Chunk, Commit, Prepare, Record};

use super::names::Names;
use crate::text::printable;

const KEY_BYTES_SHOWN: usize = 32;

pub fn xid_of(record: &Record) -> Option<Xid> {
    match record {
        Record::Commit(Commit { xid, .. })
        | Record::Chunk(Chunk { xid, .. })
        | Record::Prepare(Prepare { xid, .. })
        | Record::RollbackPrepared { xid, .. }
        | Record::Abort { xid }
        | Record::Rollback { xid, .. } => Some(*xid),
        _ => None,
    }
}

pub fn record(record: &Record, body: &[u8], names: &Names) -> String {
    let text = || String::from_utf8_lossy(body);
    match record {
        Record::Startup { id, logical } => format!("id={id:016x} logical={logical}"),
        Record::Commit(Commit { database, xid, number, time, chunks, origin }) => {
            let database = names.of(*database);
            let time = instant(*time);
            let origin = from(origin);
            let chunks = chunks.len();
            format!(
                "xid={xid} database={database} number={number} time={time} chunks={chunks}{origin}"
            )
        }
        Record::Chunk(Chunk { database, xid, origin, .. }) => {
            format!("xid={xid} database={}{}", names.of(*database), from(origin))
        }
        Record::Prepare(Prepare { database, xid, time, chunks, gid, origin, .. }) => {
            let database = names.of(*database);
            let time = instant(*time);
            let origin = from(origin);
            let chunks = chunks.len();
            format!("xid={xid} database={database} gid={gid:?} time={time} chunks={chunks}{origin}")
        }
        Record::RollbackPrepared { xid, time, origin } => {
            format!("xid={xid} time={}{}", instant(*time), from(origin))
        }
        Record::Message { database, origin } => {
            format!("database={}{}", names.of(*database), from(origin))
        }
        Record::Abort { xid } => format!("xid={xid}"),
        Record::Rollback { xid, from, .. } => format!("xid={xid} from={from}"),
        Record::Horizon { database, rows, catalog } => {
            format!("database={} rows={rows} catalog={catalog}", names.of(*database))
        }
        Record::Sequence { counter, reserved } => {
            format!("sequence={} reserved={reserved}", names.of(*counter))
        }
        Record::Padding => String::new(),
        Record::Slots => printable(&text()),
        // The body also holds the cluster key, which is a secret.
        Record::Roster => match RosterRecord::decode(body) {
            Ok(logged) => printable(&serde_json::json!(logged.roster).to_string()),
            Err(cause) => printable(&cause.message),
        },
        Record::Guards { quorum, slots } => format!("quorum={quorum} slots={slots}"),
        Record::RestorePoint => format!("name={:?}", text()),
        Record::Archived { before } => before.map_or("off".into(), |at| format!("before={at}")),
        Record::History(None) => "off".into(),
        Record::History(Some(kept)) => {
            let on_disk = kept.on_disk_from.map(|from| format!(" on_disk_from={from}"));
            format!("from={}{}", kept.from, on_disk.unwrap_or_default())
        }
        Record::Uploaded(it) => format!("from={} to={} active={}", it.from, it.to, it.is_active),
    }
}

/// A definition is never shown: it can hold a password.
pub fn change(change: &Change<'_>, names: &Names) -> Result<String> {
    let row = |verb, space, key, row: &[u8]| {
        format!("{verb} {} key={} row_bytes={}", names.of(space), hex(key), row.len())
    };
    Ok(match *change {
        Change::Insert { space, key, row: new } => row("insert", space, key, new),
        Change::Update { space, key, old_key: [], row: new, .. } => row("update", space, key, new),
        Change::Update { space, key, old_key, row: new, .. } => {
            format!("{} old_key={}", row("update", space, key, new), hex(old_key))
        }
        Change::Delete { space, key, .. } => format!("delete {} key={}", names.of(space), hex(key)),
        Change::Rewrite { space, key, row: new } => row("write", space, key, new),
        Change::Relayed { space, action, row, .. } => {
            let verb = format!("{action:?}").to_lowercase();
            format!("relay {verb} {} row_bytes={}", names.of(space), row.len())
        }
        Change::Unindex { space, key } => format!("unindex {} key={}", names.of(space), hex(key)),
        Change::Truncate { ref tables, .. } => {
            format!("truncate {}", Vec::from_iter(tables.iter().map(|id| names.of(*id))).join(" "))
        }
        Change::Define { object, replaces, definition, .. } => {
            let verb = if replaces { "alter" } else { "create" };
            format!("{verb} {} {}", Object::decode(definition)?.kind_name(), names.of(object))
        }
        Change::Remove { object, .. } => format!("drop {}", names.of(object)),
        Change::Retire { space } => format!("retire {} space={space}", names.of(space)),
        Change::Savepoint { xid } => format!("savepoint xid={xid}"),
        Change::Message { prefix, content } => {
            format!("message prefix={prefix:?} content_bytes={}", content.len())
        }
        Change::Advance { sequence, reserved } => {
            format!("advance {} reserved={reserved}", names.of(sequence))
        }
    })
}

fn hex(key: &[u8]) -> String {
    let digits = key.iter().take(KEY_BYTES_SHOWN).map(|byte| format!("{byte:02x}"));
    digits.chain((key.len() > KEY_BYTES_SHOWN).then(|| "...".into())).collect()
}

fn instant(time: Timestamp) -> String {
    let known = jiff::Timestamp::from_microsecond(time.unix_micros());
    known.map_or_else(|_| time.0.to_string(), |time| format!("{time:.6}"))
}

fn from(origin: &Option<Origin>) -> String {
    origin.as_ref().map_or(String::new(), |origin| format!(" origin={:?}", origin.name))
}
