//! `INSERT … ON CONFLICT`.

use std::sync::Arc;

use wakeline_catalog::Table;
use wakeline_engine::Upsert as Outcome;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;

use super::{Operator, Row, Rows, start};
use crate::bind::Checks;
use crate::context::Context;
use crate::plan::{ConflictUpdate, Upsert};

pub struct Upserting {
    table: Arc<Table>,
    checks: Checks,
    source: Rows,
    arbiters: Vec<Oid>,
    update: Option<ConflictUpdate>,
}

impl Upserting {
    pub fn open(
        context: &mut Context,
        table: Arc<Table>,
        checks: Checks,
        upsert: Upsert,
    ) -> Result<Upserting> {
        let Upsert { source, arbiters, update } = upsert;
        Ok(Upserting { table, checks, source: start(context, source)?, arbiters, update })
    }

    /// Returns the inserted or updated row, or `None` if nothing was written.
    fn write(&self, context: &mut Context, proposed: &[Value]) -> Result<Option<Row>> {
        let transaction = context.transaction()?;
        self.checks.verify(context, proposed)?;
        loop {
            let Outcome::Conflict { id, values, written_by_this_statement } =
                transaction.insert_unless_taken(&self.table, proposed, &self.arbiters)?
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
            let change = |old: &[Value], is_newer: bool| {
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
                self.checks.verify(context, &new).map(|()| Some(new))
            };
            let updated = transaction.update(&self.table, id, values, change)?;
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
