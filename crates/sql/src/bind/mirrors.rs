//! Reading a relay's mirrors.

use std::sync::Arc;

use wakeline_catalog::{Column, Table};
use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};

use crate::context::Context;
use crate::plan::{Plan, Scan, Select};

/// The plan that reads a mirror. Its indexes are only shown, and so are never used.
pub fn scan_mirror(context: &Context, table: Arc<Table>) -> Result<Plan> {
    if !table.is_mirrored_parent() {
        return Ok(Plan::Scan(Scan::whole(table).into()));
    }
    let partitions = context.transaction()?.partitions_of(&table)?;
    let plans = partitions.into_iter().map(|partition| as_rows_of(&table, partition));
    Ok(union(plans.collect::<Result<_>>()?))
}

/// A partition has the columns of its parent, but may have them in another order.
fn as_rows_of(parent: &Table, partition: Arc<Table>) -> Result<Plan> {
    let value = |column: &Column| match partition.column_named(&column.name) {
        _ if column.dropped => Ok(Expr::null(column.ty)),
        Some((position, own)) if own.ty == column.ty => Ok(Expr::column(position, own.ty)),
        _ => {
            let message = format!(
                "the relay's copy of partition \"{}\" lacks column \"{}\" of \"{}\"",
                partition.name, column.name, parent.name
            );
            Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Read the partitions one by one."))
        }
    };
    let values = parent.columns.iter().map(value).collect::<Result<_>>()?;
    Ok(Plan::Select(Select::projection(Plan::Scan(Scan::whole(partition).into()), values).into()))
}

/// The tree is balanced, so that thousands of partitions do not make it deep.
fn union(mut plans: Vec<Plan>) -> Plan {
    if plans.len() < 2 {
        return plans.pop().unwrap_or(Plan::Values(Vec::new()));
    }
    let second_half = plans.split_off(plans.len() / 2);
    Plan::Append([union(plans), union(second_half)].into())
}
