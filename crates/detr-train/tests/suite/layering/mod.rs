//! Checks the imports between crates and between modules against `docs/architecture.md`.

mod imports;

use crate::markdown::Page;
use crate::workspace::{assert_no_violations, list_files, resolve_path};
use imports::{ModuleTree, Segments, read_tokens};
use proc_macro2::{TokenStream, TokenTree};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

/// Returns the code spans in the last column of the table under `section`, by crate.
fn read_architecture_table(section: &str) -> BTreeMap<String, Vec<String>> {
    let rows = Page::read(&resolve_path("docs/architecture.md")).table_rows.into_iter();
    rows.filter(|row| row.section == section)
        .map(|mut row| (row.columns[0][0].clone(), row.columns.pop().unwrap()))
        .collect()
}

fn read_module_tree(crate_name: &str) -> ModuleTree {
    ModuleTree::read(&resolve_path(format!("crates/{crate_name}/src")))
}

/// Returns the cycles among modules with one parent. A module counts with all its descendants.
fn find_cycles(imports: &BTreeSet<(Segments, Segments)>) -> Vec<String> {
    let mut edges = BTreeSet::new();
    for (source, target) in imports {
        if let Some(depth) = source.iter().zip(target).position(|(left, right)| left != right) {
            edges.insert((source[..=depth].join("::"), target[..=depth].join("::")));
        }
    }
    // An edge is on a cycle, or between two, only if another leads to it and another from it.
    loop {
        let (sources, targets): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        let edge_count = edges.len();
        edges.retain(|(source, target)| targets.contains(source) && sources.contains(target));
        if edges.len() == edge_count {
            return edges.iter().map(|(source, target)| format!("{source} -> {target}")).collect();
        }
    }
}

#[test]
fn crates_import_only_their_allowed_dependencies() {
    let table = read_architecture_table("crates");
    let output = std::process::Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--format-version=1"])
        .output()
        .unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap().iter();
    let published: BTreeMap<_, _> = packages
        .filter(|package| package["publish"].is_null())
        .map(|package| (package["name"].as_str().unwrap(), &package["dependencies"]))
        .collect();
    assert_eq!(Vec::from_iter(published.keys()), Vec::from_iter(table.keys()));

    let mut violations = Vec::new();
    for (name, dependencies) in published {
        for dependency in dependencies.as_array().unwrap() {
            let dependency = dependency["name"].as_str().unwrap();
            let short_name = match dependency.split_once('-').unwrap_or((dependency, dependency)) {
                ("candle", _) => "candle",
                ("detr", suffix) => suffix,
                _ => continue,
            };
            if !table[name].iter().any(|allowed| allowed == short_name) {
                violations.push(format!("{name} imports {dependency}"));
            }
        }
    }
    assert_no_violations(&violations);
}

#[test]
fn modules_import_only_earlier_modules() {
    let table = read_architecture_table("modules");
    assert!(table.keys().eq(read_architecture_table("crates").keys()), "{:?}", table.keys());
    let mut violations = Vec::new();
    for (name, order) in &table {
        let tree = read_module_tree(name);
        let actual = tree.list_top_level_modules();
        if actual != order.iter().map(String::as_str).collect() {
            violations.push(format!("{name} has the modules {actual:?}, expected {order:?}"));
            continue;
        }
        let get_rank = |module: &Segments| order.iter().position(|top| module.first() == Some(top));
        for (source, target) in tree.list_imports() {
            if !source.is_empty() && get_rank(&source) < get_rank(&target) {
                let (source, target) = (source.join("::"), target.join("::"));
                violations.push(format!("{name}: {source} imports the later module {target}"));
            }
        }
    }
    assert_no_violations(&violations);
}

#[test]
fn sibling_modules_have_no_import_cycle() {
    let mut violations = Vec::new();
    for name in read_architecture_table("crates").keys() {
        let cycles = find_cycles(&read_module_tree(name).list_imports());
        violations.extend(cycles.iter().map(|edge| format!("{name}: {edge}")));
    }
    assert_no_violations(&violations);
}

#[test]
fn cycle_through_reexports_is_detected() {
    let directory = tempfile::tempdir().unwrap();
    let source = "
        mod first { use crate::{outer::{self, Second}}; pub struct First; }
        mod outer {
            mod second { pub struct Second(super::super::First); }
            pub use second::Second;
        }
        mod third { #[cfg(test)] use crate::fourth; }
        mod fourth { use crate::third; }
        pub use first::*;
    ";
    std::fs::write(directory.path().join("lib.rs"), source).unwrap();
    let cycles = find_cycles(&ModuleTree::read(directory.path()).list_imports());
    assert_eq!(cycles, ["first -> outer", "outer -> first"]);
}

#[test]
fn unsafe_code_is_confined_to_detr_kernels() {
    fn contains_unsafe(tokens: TokenStream) -> bool {
        tokens.into_iter().any(|token| match token {
            TokenTree::Group(group) => contains_unsafe(group.stream()),
            TokenTree::Ident(word) => word == "unsafe",
            _ => false,
        })
    }
    let files =
        ["crates", "benches", "experiments"].map(|name| list_files(&resolve_path(name), "rs"));
    let (inside, outside): (Vec<_>, Vec<_>) = (files.concat().into_iter())
        .filter(|path| contains_unsafe(read_tokens(path)))
        .partition(|path| path.starts_with(resolve_path("crates/detr-kernels")));
    assert_no_violations(&Vec::from_iter(outside.iter().map(|path| path.display().to_string())));
    assert!(!inside.is_empty(), "the search finds no `unsafe` in detr-kernels either");
}
