//! The state of sequences: `pg_sequences`, and the single row of a sequence that is read as a
//! table.

use wakeline_catalog::Sequence;
use wakeline_types::Result;
use wakeline_value::{Type, Value};

use super::{Entry, row};
use crate::context::Context;
use crate::dictionary::{Dictionary, Relation};
use crate::execute::Row;
use crate::functions::last_value;

pub const SEQUENCE_COLUMNS: [(&str, Type); 3] =
    [("last_value", Type::Int8), ("log_cnt", Type::Int8), ("is_called", Type::Bool)];

pub fn sequence_row(context: &Context, sequence: &Sequence) -> Result<Row> {
    let state = context.transaction()?.sequence_state(sequence);
    Ok(row![state.last_value, state.log_count, state.is_called])
}

#[rustfmt::skip]
pub const SEQUENCES: Entry = (
    "pg_sequences",
    "schemaname name, sequencename name, sequenceowner name, data_type regtype, start_value int8,
     min_value int8, max_value int8, increment_by int8, cycle bool, cache_size int8,
     last_value int8",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let mut rows = Vec::new();
        for relation in dictionary.relations() {
            let Relation::Sequence(sequence) = &relation else { continue };
            let series = sequence.series;
            rows.push(row![
                relation.schema(), relation.name(), dictionary.role_name(relation.owner()),
                Value::named(Type::Regtype, sequence.ty.oid()), series.start,
                series.minimum, series.maximum, series.increment, series.cycle, 1_i64,
                last_value(context, sequence)?,
            ]);
        }
        Ok(rows)
    },
);
