//! The state of sequences: `pg_sequences`, and the single row of a sequence that is read as a
//! table.

use wakeline_catalog::Sequence;
use wakeline_types::Result;
use wakeline_value::{Type, Value};

use super::{Entry, oid, row, view};
use crate::context::Context;
use crate::execute::Row;
use crate::functions::last_value;

pub const SEQUENCE_COLUMNS: [(&str, Type); 3] =
    [("last_value", Type::Int8), ("log_cnt", Type::Int8), ("is_called", Type::Bool)];

pub fn sequence_row(context: &Context, sequence: &Sequence) -> Result<Row> {
    let state = context.transaction()?.sequence_state(sequence);
    Ok(row![state.last_value, state.log_count, state.is_called])
}

pub const DEFINITIONS: Entry = view!("pg_sequence", |all| all.sequences(), |sequence| {}
    seqrelid oid = oid(sequence.id),
    seqtypid oid = oid(sequence.ty.oid()),
    seqstart int8 = sequence.series.start,
    seqincrement int8 = sequence.series.increment,
    seqmax int8 = sequence.series.maximum,
    seqmin int8 = sequence.series.minimum,
    seqcache int8 = sequence.cache.unwrap_or(1),
    seqcycle bool = sequence.series.cycle,
);

pub const SEQUENCES: Entry = view!("pg_sequences", |all| all.sequences(), |sequence| {}
    schemaname name = sequence.schema.as_str(),
    sequencename name = sequence.name.as_str(),
    sequenceowner name = all.role_name(sequence.owner),
    data_type regtype = Value::named(Type::Regtype, sequence.ty.oid()),
    start_value int8 = sequence.series.start,
    min_value int8 = sequence.series.minimum,
    max_value int8 = sequence.series.maximum,
    increment_by int8 = sequence.series.increment,
    cycle bool = sequence.series.cycle,
    cache_size int8 = sequence.cache.unwrap_or(1),
    last_value int8 = last_value(all.context, &sequence)?,
);
