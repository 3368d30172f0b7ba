//! Checks the README and the manual against the product.

mod command_lines;
mod recipe_keys;

use crate::markdown::{Link, Page};
use crate::sandbox::{Sandbox, TINY_DATA};
use crate::workspace::{assert_no_violations, read_file, resolve_path};
use detr_train::Lab;

/// Returns what is wrong with a relative `link` on `page`.
fn check_link(page: &Page, link: &Link) -> Result<(), String> {
    let (file, anchor) = link.destination.split_once('#').unwrap_or((&link.destination, ""));
    let path = if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
    if !path.exists() {
        return Err("no such file".into());
    }
    if !anchor.is_empty() && !Page::read(&path).anchors.iter().any(|actual| actual == anchor) {
        return Err("no such heading".into());
    }
    // A link such as [`Detr::forward`](model.rs) must lead to the file that has those names.
    let is_name_character = |character: char| character.is_alphanumeric() || character == '_';
    if let Some(item) = &link.code
        && file.ends_with(".rs")
        && item.replace("::", "").chars().all(is_name_character)
    {
        let source = read_file(&path);
        let words: Vec<_> = source.split(|character| !is_name_character(character)).collect();
        if let Some(name) = item.split("::").find(|name| !words.contains(name)) {
            return Err(format!("the file has no `{name}`"));
        }
    }
    Ok(())
}

#[test]
fn relative_links_resolve() {
    let mut violations = Vec::new();
    for page in Page::read_all() {
        for link in page.links.iter().filter(|link| !link.destination.contains("://")) {
            if let Err(reason) = check_link(&page, link) {
                violations.push(format!("{}: {}: {reason}", page.path.display(), link.destination));
            }
        }
    }
    assert_no_violations(&violations);
}

#[test]
fn source_paths_exist() {
    let prefixes = ["crates/", "benches/", "experiments/", "docs/", ".ci/"];
    let mut violations = Vec::new();
    for page in Page::read_all() {
        let texts = page.code_spans.iter().map(String::as_str).chain(page.list_code_blocks("sh"));
        for word in texts.flat_map(str::split_whitespace) {
            if prefixes.iter().any(|prefix| word.starts_with(prefix))
                && !resolve_path(word).exists()
            {
                violations.push(format!("{}: {word} does not exist", page.path.display()));
            }
        }
    }
    assert_no_violations(&violations);
}

#[test]
fn rust_snippets_are_doc_tests() {
    for page in Page::read_all().iter().filter(|page| !page.list_code_blocks("rust").is_empty()) {
        let path = page.path.strip_prefix(resolve_path("")).unwrap().display();
        let is_listed = include_str!("snippets.rs").contains(&format!("../{path}\""));
        assert!(is_listed, "{path} has a Rust snippet, but is not in snippets.rs");
    }
}

#[test]
fn toml_snippets_load() {
    let (mut recipe_count, mut study_count) = (0, 0);
    for text in Page::read_all().iter().flat_map(|page| page.list_code_blocks("toml")) {
        let table: toml::Table = text.parse().unwrap_or_else(|error| panic!("{text}\n{error}"));
        let sandbox = Sandbox::new();
        sandbox.write("snippet.toml", text);
        if table.contains_key("rows") || table.contains_key("grid") {
            sandbox.run_for_json(&format!("ablate snippet.toml {TINY_DATA} --steps 1 --seeds 1"));
            study_count += 1;
        } else if !table.contains_key("dependencies") {
            let path = sandbox.resolve_path("snippet.toml");
            if let Err(error) = Lab::default().recipe(path.to_str().unwrap(), &[], &[]) {
                panic!("{text}\n{error:#}");
            }
            recipe_count += 1;
        }
    }
    assert!(recipe_count > 0 && study_count > 0, "{recipe_count} recipes, {study_count} studies");
}
