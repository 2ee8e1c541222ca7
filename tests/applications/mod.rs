//! What applications need beyond one session's SQL, which the `sql` crate's scripts cover.

mod dumps;
mod foreign_keys;
mod notifications;
mod replicated;
mod temporary;

use crate::support::Node;

/// A schema with one object of each kind, and a few rows.
const SHOP: &str = include_str!("shop.sql");

#[track_caller]
fn wait_for_one_lock_waiter(node: &Node) {
    node.wait_for("SELECT count(*) FROM pg_locks WHERE NOT granted", "1");
}
