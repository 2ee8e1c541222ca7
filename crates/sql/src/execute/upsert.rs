//! `INSERT … ON CONFLICT`.

use wakeline_engine::{TableWriter, Upsert as Outcome};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;

use super::{Operator, Row, Rows, start};
use crate::context::Context;
use crate::plan::{ConflictUpdate, Upsert};
use crate::rules::Rules;

pub struct Upserting {
    writer: TableWriter<Rules>,
    source: Rows,
    arbiters: Vec<Oid>,
    update: Option<ConflictUpdate>,
}

impl Upserting {
    pub fn open(
        context: &mut Context,
        writer: TableWriter<Rules>,
        upsert: Upsert,
    ) -> Result<Upserting> {
        let Upsert { source, arbiters, update } = upsert;
        Ok(Upserting { writer, source: start(context, source)?, arbiters, update })
    }

    /// Returns the inserted or updated row, or `None` if nothing was written.
    fn write(&self, context: &mut Context, proposed: &mut [Value]) -> Result<Option<Row>> {
        let transaction = context.transaction()?;
        let complete = self.writer.complete(&transaction, context, proposed)?;
        let proposed = complete.values();
        loop {
            let Outcome::Conflict { id, values, written_by_this_statement } =
                self.writer.insert_unless_taken(&transaction, context, complete, &self.arbiters)?
            else {
                return Ok(Some(proposed.to_vec()));
            };
            let Some(ConflictUpdate { assignments, filter }) = &self.update else {
                return Ok(None);
            };
            if written_by_this_statement {
                let message = "ON CONFLICT DO UPDATE command cannot affect row a second time";
                return Err(Error::new(SqlState::CARDINALITY_VIOLATION, message)
                    .hint("Give each key once in a statement."));
            }
            let mut declined = false;
            let change = |context: &mut Context, old: &[Value], is_newer: bool| {
                // A newer version may no longer conflict, so the insert is tried again.
                if is_newer {
                    return Ok(None);
                }
                let both = [old, proposed].concat();
                if let Some(filter) = filter
                    && !filter.holds(&both, context)?
                {
                    declined = true;
                    return Ok(None);
                }
                let mut new = old.to_vec();
                for (place, value) in assignments {
                    new[*place] = value.eval(&both, context)?;
                }
                Ok(Some(new))
            };
            let updated = self.writer.update(&transaction, context, id, values, change)?;
            if updated.is_some() || declined {
                return Ok(updated);
            }
            context.backend.check()?;
        }
    }
}

impl Operator for Upserting {
    fn next(&mut self, context: &mut Context, row: &mut Row) -> Result<bool> {
        while self.source.next(context, row)? {
            if let Some(written) = self.write(context, row)? {
                *row = written;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
