//! The transactions that are prepared for two-phase commit.

use super::{Entry, row, xid};

pub const TRANSACTIONS: Entry = (
    "pg_prepared_xacts",
    "transaction xid, gid text, prepared timestamptz, owner name, database name",
    |context| {
        let catalog = context.engine.current_catalog();
        let rows = context.engine.log().prepared_transactions().into_iter().map(|prepared| {
            let owner = catalog.role(prepared.owner).map(|role| role.name.clone());
            let database = context.database_name(prepared.database);
            row![xid(Some(prepared.xid.0)), prepared.gid, prepared.time, owner, database]
        });
        Ok(rows.collect())
    },
);
