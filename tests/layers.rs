//! The crates depend on each other as the table in `docs/architecture.md` says, and the files of
//! the engine form no cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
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

/// The modules of one crate, by their paths such as `txn::rows`, and the text of each.
fn modules_in(directory: &Path, prefix: &[String], modules: &mut BTreeMap<Vec<String>, String>) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = prefix.to_vec();
        if name != "mod" {
            module.push(name.to_owned());
        }
        if ["lib", "tests"].contains(&name) {
            continue;
        } else if path.is_dir() {
            modules_in(&path, &module, modules);
        } else {
            let text = fs::read_to_string(&path).unwrap();
            let without_tests = text.split("#[cfg(test)]").next().unwrap();
            modules.insert(module, without_tests.to_owned());
        }
    }
}

/// The paths that the code of `module` names within its crate, from the crate's root.
fn paths_named(module: &[String], text: &str) -> Vec<Vec<String>> {
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let words =
        code.flat_map(|line| line.split(|c: char| !(c.is_alphanumeric() || "_:".contains(c))));
    let resolve = |word: &str| {
        let mut segments = word.split("::").filter(|segment| !segment.is_empty());
        let mut path = match segments.next()? {
            "crate" if word.contains("::") => Vec::new(),
            "super" if word.contains("::") => module[..module.len() - 1].to_vec(),
            "self" if word.contains("::") => module.to_vec(),
            _ => return None,
        };
        path.extend(segments.map(str::to_owned));
        Some(path)
    };
    words.filter_map(resolve).collect()
}

#[test]
fn no_file_of_the_engine_imports_itself_through_others() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/engine/src");
    let mut modules = BTreeMap::new();
    modules_in(&source, &[], &mut modules);
    let mut imports = BTreeMap::new();
    for (module, text) in &modules {
        let file_of = |path: Vec<String>| {
            let file =
                modules.keys().filter(|file| path.starts_with(file)).max_by_key(|it| it.len());
            file.unwrap_or_else(|| panic!("{module:?} names {path:?}, and not its file"))
        };
        let files = paths_named(module, text).into_iter().map(file_of);
        imports.insert(module, BTreeSet::from_iter(files.filter(|file| *file != module)));
    }
    assert!(imports.values().any(|files| files.len() > 10), "the imports have been found");

    // A file that imports none of the remaining files is in no cycle, and can be set aside.
    while let Some((&leaf, _)) = imports.iter().find(|(_, files)| files.is_empty()) {
        imports.remove(leaf);
        imports.values_mut().for_each(|files| _ = files.remove(leaf));
    }
    assert!(imports.is_empty(), "these files are in a cycle, or import one: {imports:?}");
}
