//! What monitors read: counts of work, and locks. A count that is not kept is null.

use wakeline_catalog::Object;
use wakeline_engine::{AdvisoryKey, LockEntry, Locked};
use wakeline_value::Value::Null;

use super::relations::indexes;
use super::{Entry, class_id, oid, pid, view};
use crate::dictionary::Dictionary;

pub const DATABASES: Entry = view!("pg_stat_database",
    |all| all.context.catalog(|catalog| catalog.databases_with_templates()),
    |database| {
    let engine = &all.context.engine;
    let counts = engine.transactions().statistics.of_database(database.id);
    let conflicts = engine.readers().conflicts(database.id);
}
    datid oid = oid(database.id),
    datname name = database.name.as_str(),
    numbackends int4 = engine.backends().in_database(database.id).len() as i64,
    xact_commit int8 = counts.commits as i64,
    xact_rollback int8 = counts.rollbacks as i64,
    blks_read int8 = Null,
    blks_hit int8 = Null,
    tup_returned int8 = Null,
    tup_fetched int8 = Null,
    tup_inserted int8 = counts.rows.inserted as i64,
    tup_updated int8 = counts.rows.updated as i64,
    tup_deleted int8 = counts.rows.deleted as i64,
    conflicts int8 = (conflicts.snapshot + conflicts.active_logical_slot) as i64,
    temp_files int8 = Null,
    temp_bytes int8 = Null,
    deadlocks int8 = counts.deadlocks as i64,
    checksum_failures int8 = Null,
    checksum_last_failure timestamptz = Null,
    blk_read_time float8 = Null,
    blk_write_time float8 = Null,
    session_time float8 = Null,
    active_time float8 = Null,
    idle_in_transaction_time float8 = Null,
    sessions int8 = Null,
    sessions_abandoned int8 = Null,
    sessions_fatal int8 = Null,
    sessions_killed int8 = Null,
    stats_reset timestamptz = engine.transactions().statistics.since,
);

pub const TABLES: Entry = view!("pg_stat_user_tables",
    |all| all.tables().into_iter().zip(std::iter::repeat(std::rc::Rc::new(
        all.context.engine.checkpointer().dead_versions(all.context.transaction()?.database())
    ))),
    |(table, dead)| {
    let transactions = all.context.engine.transactions();
    let counts = transactions.statistics.of_table(table.id);
}
    relid oid = oid(table.id),
    schemaname name = table.schema.as_str(),
    relname name = table.name.as_str(),
    seq_scan int8 = Null,
    last_seq_scan timestamptz = Null,
    seq_tup_read int8 = Null,
    idx_scan int8 = Null,
    last_idx_scan timestamptz = Null,
    idx_tup_fetch int8 = Null,
    n_tup_ins int8 = counts.inserted as i64,
    n_tup_upd int8 = counts.updated as i64,
    n_tup_del int8 = counts.deleted as i64,
    n_tup_hot_upd int8 = Null,
    n_live_tup int8 = transactions.usage(table.database, table.space)?.rows.max(0),
    n_dead_tup int8 = dead.get(&table.id).map_or(0, |count| *count as i64),
    n_mod_since_analyze int8 = Null,
    n_ins_since_vacuum int8 = Null,
    last_vacuum timestamptz = Null,
    last_autovacuum timestamptz = Null,
    last_analyze timestamptz = Null,
    last_autoanalyze timestamptz = Null,
    vacuum_count int8 = Null,
    autovacuum_count int8 = Null,
    analyze_count int8 = Null,
    autoanalyze_count int8 = Null,
);

/// Blocks are not counted by table. Sequelize reads this view for the names of tables.
pub const TABLE_IO: Entry = view!("pg_statio_all_tables", |all| all.tables(), |table| {}
    relid oid = oid(table.id),
    schemaname name = table.schema.as_str(),
    relname name = table.name.as_str(),
    heap_blks_read int8 = Null,
    heap_blks_hit int8 = Null,
    idx_blks_read int8 = Null,
    idx_blks_hit int8 = Null,
    toast_blks_read int8 = Null,
    toast_blks_hit int8 = Null,
    tidx_blks_read int8 = Null,
    tidx_blks_hit int8 = Null,
);

pub const INDEXES: Entry = view!("pg_stat_user_indexes", |all| indexes(all), |(table, index)| {}
    relid oid = oid(table.id),
    indexrelid oid = oid(index.id),
    schemaname name = table.schema.as_str(),
    relname name = table.name.as_str(),
    indexrelname name = index.name.as_str(),
    idx_scan int8 = Null,
    last_idx_scan timestamptz = Null,
    idx_tup_read int8 = Null,
    idx_tup_fetch int8 = Null,
);

/// Decoding reads a transaction from the log as it sends it, so nothing is ever spilled.
pub const SLOTS: Entry = view!("pg_stat_replication_slots",
    |all| all.context.engine.slots().list().into_iter().filter(|slot| !slot.state.is_physical()),
    |slot| {}
    slot_name text = slot.state.name.to_string(),
    spill_txns int8 = 0_i64,
    spill_count int8 = 0_i64,
    spill_bytes int8 = 0_i64,
    stream_txns int8 = Null,
    stream_count int8 = Null,
    stream_bytes int8 = Null,
    total_txns int8 = slot.decoded.transactions as i64,
    total_bytes int8 = slot.decoded.log_bytes as i64,
    stats_reset timestamptz = all.context.engine.transactions().statistics.since,
);

/// The columns of `pg_locks` that say what is locked.
#[derive(Default)]
struct Target {
    kind: &'static str,
    database: Option<i64>,
    relation: Option<i64>,
    transaction: Option<u64>,
    /// `classid`, `objid` and `objsubid`.
    object: Option<[i64; 3]>,
}

fn target(all: &Dictionary, locked: &Locked) -> Target {
    let of_object = |class, id| Some([class_id(class), oid(id), 0]);
    match *locked {
        Locked::Object(id) => match all.context.catalog(|catalog| catalog.object(id)) {
            Some(Object::Database(_)) => {
                Target { kind: "object", object: of_object("pg_database", id), ..Target::default() }
            }
            Some(Object::Role(_)) => {
                Target { kind: "object", object: of_object("pg_authid", id), ..Target::default() }
            }
            Some(Object::Type(_)) => {
                Target { kind: "object", object: of_object("pg_type", id), ..Target::default() }
            }
            Some(Object::Schema(_)) => Target {
                kind: "object",
                object: of_object("pg_namespace", id),
                ..Target::default()
            },
            other => {
                let database = other.map(|object| oid(object.database()));
                Target { kind: "relation", database, relation: Some(oid(id)), ..Target::default() }
            }
        },
        Locked::Advisory(database, key) => {
            let (high, low, form) = match key {
                AdvisoryKey::One(key) => ((key >> 32) as u32, key as u32, 1),
                AdvisoryKey::Two(high, low) => (high as u32, low as u32, 2),
            };
            let object = Some([high.into(), low.into(), form]);
            Target { kind: "advisory", database: Some(oid(database)), object, ..Target::default() }
        }
        Locked::Name => Target { kind: "object", ..Target::default() },
        Locked::Transaction(holder) => {
            let holder = holder.and_then(|pid| all.context.engine.backends().connection(pid));
            let transaction = holder.and_then(|backend| backend.activity().xid).map(|xid| xid.0);
            Target { kind: "transactionid", transaction, ..Target::default() }
        }
    }
}

pub const LOCKS: Entry = view!("pg_locks",
    |all| all.context.engine.transactions().lock_entries(),
    |LockEntry { locked, mode, pid: holder, is_granted }| {
    let target = target(all, &locked);
}
    locktype text = target.kind,
    database oid = target.database,
    relation oid = target.relation,
    page int4 = Null,
    tuple int2 = Null,
    virtualxid text = Null,
    transactionid xid = super::xid(target.transaction),
    classid oid = target.object.map(|it| it[0]),
    objid oid = target.object.map(|it| it[1]),
    objsubid int2 = target.object.map(|it| it[2]),
    virtualtransaction text = Null,
    pid int4 = holder.map(pid),
    mode text = format!("{mode:?}Lock"),
    granted bool = is_granted,
    fastpath bool = false,
    waitstart timestamptz = Null,
);
