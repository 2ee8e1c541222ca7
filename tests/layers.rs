//! The crates depend on each other as the table in `docs/architecture.md` says.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::support::Process;

/// The second column of the table under "Crates", from the top.
fn documented_order() -> Vec<&'static str> {
    let (_, section) = include_str!("../docs/architecture.md").split_once("## Crates").unwrap();
    let is_row = |line: &&str| line.starts_with('|');
    let rows = section.lines().skip_while(|line| !is_row(line)).take_while(is_row).skip(2);
    rows.map(|row| row.split('|').nth(2).unwrap().trim().trim_matches('`')).collect()
}

fn short_name(package: &Value) -> Option<&str> {
    package["name"].as_str()?.strip_prefix("wakeline-")
}

#[test]
fn each_crate_is_in_the_table_and_depends_only_on_those_before_it() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let metadata = Process::spawn(cargo.current_dir(env!("CARGO_MANIFEST_DIR"))).succeeds();
    let metadata: Value = metadata.parse().unwrap();
    let (packages, order) = (metadata["packages"].as_array().unwrap(), documented_order());
    assert_eq!(
        BTreeSet::from_iter(packages.iter().filter_map(short_name)),
        BTreeSet::from_iter(order.iter().copied()),
        "the workspace's crates, and the table's"
    );

    let place = |name| order.iter().position(|listed| *listed == name).unwrap();
    for package in packages {
        for needed in package["dependencies"].as_array().unwrap().iter().filter_map(short_name) {
            match short_name(package) {
                Some(name) => assert!(place(needed) < place(name), "{name} depends on {needed}"),
                None => assert_ne!(needed, "sim", "the simulator is no part of the binary"),
            }
        }
    }
}
