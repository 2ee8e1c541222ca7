//! The table of system views. Adding one is one entry, and a function that makes its rows.
//!
//! They have PostgreSQL's names and types. Where we cannot fill a column truly it is null, or, in
//! the views that PostgreSQL fills from statistics and catalogs that we lack, left out.

mod activity;
mod archiver;
mod catalog;
mod replication;

use std::sync::LazyLock;

use wakeline_expr::Signature;
use wakeline_types::{Oid, Pid, Result};
use wakeline_value::{Type, Value};

use crate::context::Context;
use crate::execute::Row;

type MakeRows = fn(&Context) -> Result<Vec<Row>>;

pub struct SystemView {
    pub name: &'static str,
    pub columns: Vec<(&'static str, Type)>,
    pub rows: MakeRows,
}

/// A view's name, its columns, and its rows.
type Entry = (&'static str, &'static str, MakeRows);

const ENTRIES: &[Entry] = &[
    activity::ACTIVITY,
    activity::CONFLICTS,
    archiver::ARCHIVER,
    catalog::DATABASES,
    catalog::SETTINGS,
    catalog::TABLES,
    catalog::TABLE_STATISTICS,
    replication::RECEIVER,
    replication::SENDERS,
    replication::SLOTS,
];

pub fn find(name: &str) -> Option<&'static SystemView> {
    static VIEWS: LazyLock<Vec<SystemView>> = LazyLock::new(|| {
        let view = |&(name, columns, rows): &Entry| {
            let columns =
                Signature::parse_fields(columns).expect("a view's columns are well formed");
            SystemView { name, columns, rows }
        };
        ENTRIES.iter().map(view).collect()
    });
    VIEWS.iter().find(|view| view.name == name)
}

/// A row, from whatever converts to values.
macro_rules! row {
    ($($value:expr),* $(,)?) => { vec![$(::wakeline_value::Value::from($value)),*] };
}
use row;

fn oid(id: Oid) -> i64 {
    id.0.into()
}

fn pid(pid: Pid) -> i64 {
    pid.0.into()
}

/// An `xid` shows the low half of a transaction id or a commit number.
fn xid(number: Option<u64>) -> Value {
    number.map(|number| i64::from(number as u32)).into()
}

fn nonempty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
