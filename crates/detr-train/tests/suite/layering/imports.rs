//! Finds the imports between the modules of one crate, from the tokens of its source files.

use crate::workspace::read_file;
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// The segments of a path. Those of a module start below the crate's root.
pub type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    /// Every path in a `use` declaration, and every other that starts at `crate` or `super`.
    paths: Vec<Segments>,
    /// The path behind each name that `use` binds.
    bindings: BTreeMap<String, Segments>,
    /// The names of the items that it defines.
    items: BTreeSet<String>,
}

/// The modules of a crate, less those under `#[cfg(test)]` and `#[cfg(doctest)]`.
#[derive(Default)]
pub struct ModuleTree(BTreeMap<Segments, Module>);

pub fn read_tokens(path: &Path) -> TokenStream {
    read_file(path).parse().unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

impl ModuleTree {
    pub fn read(source_directory: &Path) -> Self {
        let mut tree = Self::default();
        tree.scan(read_tokens(&source_directory.join("lib.rs")), &[], source_directory, true);
        tree
    }

    pub fn list_top_level_modules(&self) -> BTreeSet<&str> {
        self.0.keys().filter_map(|module| Some(module.first()?.as_str())).collect()
    }

    /// Returns `(importing module, defining module)` for each import, through any re-exports.
    pub fn list_imports(&self) -> BTreeSet<(Segments, Segments)> {
        let imports = self.0.iter().flat_map(|(name, module)| {
            module.paths.iter().map(|path| (name.clone(), self.resolve(name, path)))
        });
        imports.collect()
    }

    /// Adds `tokens` to `module`, and reads the modules that they declare under `root`.
    fn scan(&mut self, tokens: TokenStream, module: &[String], root: &Path, is_item_level: bool) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        self.0.entry(module.into()).or_default();
        while let [token, tail @ ..] = rest {
            let entry = self.0.get_mut(module).unwrap();
            rest = match (token, tail) {
                (TokenTree::Group(group), _) if is_test_attribute(group) => skip_item(tail),
                (TokenTree::Group(group), _) => {
                    self.scan(group.stream(), module, root, false);
                    tail
                }
                (TokenTree::Ident(word), [TokenTree::Ident(name), body, tail @ ..])
                    if word == "mod" =>
                {
                    let child = [module, &[name.to_string()]].concat();
                    let base = root.join(child.join("/"));
                    let tokens = match body {
                        TokenTree::Group(body) => body.stream(),
                        _ if base.join("mod.rs").exists() => read_tokens(&base.join("mod.rs")),
                        _ => read_tokens(&base.with_extension("rs")),
                    };
                    self.scan(tokens, &child, root, true);
                    tail
                }
                (TokenTree::Ident(word), _) if word == "use" => {
                    let (paths, tail) = parse_paths(tail, Vec::new());
                    for (name, path) in paths {
                        entry.paths.push(path.clone());
                        if is_item_level {
                            entry.bindings.insert(name, path);
                        }
                    }
                    tail
                }
                (TokenTree::Ident(word), _) if word == "crate" || word == "super" => {
                    let (paths, tail) = parse_paths(rest, Vec::new());
                    entry.paths.extend(paths.into_iter().map(|(_, path)| path));
                    tail
                }
                (TokenTree::Ident(word), [TokenTree::Ident(name), ..]) if is_item_level => {
                    let keywords = ["const", "enum", "fn", "static", "struct", "trait", "type"];
                    if keywords.iter().any(|keyword| word == keyword) {
                        entry.items.insert(name.to_string());
                    }
                    tail
                }
                _ => tail,
            };
        }
    }

    /// Returns the module that defines what `path` names in `module`. For an item of another crate,
    /// that is the last module on the way to it.
    fn resolve(&self, module: &[String], path: &[String]) -> Segments {
        let [name, tail @ ..] = path else { return module.into() };
        let child = [module, &path[..1]].concat();
        let entry = &self.0[module];
        let binding = entry.bindings.get(name).filter(|target| target[0] != *name);
        match (name.as_str(), binding) {
            ("crate", _) => self.resolve(&[], tail),
            ("super", _) => self.resolve(&module[..module.len() - 1], tail),
            ("self" | "*", _) => self.resolve(module, tail),
            _ if self.0.contains_key(&child) && !(tail.is_empty() && binding.is_some()) => {
                self.resolve(&child, tail)
            }
            (_, Some(target)) => self.resolve(module, &[target, tail].concat()),
            _ => self.find_through_globs(module, name).unwrap_or_else(|| module.into()),
        }
    }

    /// Returns the module that defines `name`, if `module` has it from a child through `use child::*`.
    fn find_through_globs(&self, module: &[String], name: &String) -> Option<Segments> {
        self.0[module].paths.iter().find_map(|path| {
            let [child @ .., glob] = &path[..] else { return None };
            let child = [module, child].concat();
            let entry = self.0.get(&child).filter(|_| glob == "*")?;
            (entry.items.contains(name) || entry.bindings.contains_key(name))
                .then(|| self.resolve(&child, std::slice::from_ref(name)))
        })
    }
}

fn is_test_attribute(group: &proc_macro2::Group) -> bool {
    let text = group.to_string().replace(' ', "");
    ["[cfg(test)]", "[cfg(doctest)]"].contains(&text.as_str())
}

/// Returns the tokens after the first item, which ends with `;` or with a block.
fn skip_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let end = tokens.iter().position(|token| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        other => is_punctuation(other, ';'),
    });
    &tokens[end.map_or(tokens.len(), |index| index + 1)..]
}

fn is_punctuation(token: &TokenTree, expected: char) -> bool {
    matches!(token, TokenTree::Punct(punctuation) if punctuation.as_char() == expected)
}

/// Parses a path or a `use` tree after `prefix`. Returns each path with the name that it binds, and
/// the remaining tokens.
fn parse_paths(
    tokens: &[TokenTree],
    mut prefix: Segments,
) -> (Vec<(String, Segments)>, &[TokenTree]) {
    match tokens {
        [TokenTree::Group(group), tail @ ..] => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            let branches = tokens.split(|token| is_punctuation(token, ','));
            (branches.flat_map(|branch| parse_paths(branch, prefix.clone()).0).collect(), tail)
        }
        [segment, tail @ ..]
            if matches!(segment, TokenTree::Ident(_)) || is_punctuation(segment, '*') =>
        {
            if segment.to_string() != "self" || prefix.is_empty() {
                prefix.push(segment.to_string());
            }
            match tail {
                [first, second, tail @ ..]
                    if is_punctuation(first, ':') && is_punctuation(second, ':') =>
                {
                    parse_paths(tail, prefix)
                }
                [TokenTree::Ident(word), name, tail @ ..] if word == "as" => {
                    (vec![(name.to_string(), prefix)], tail)
                }
                _ => (vec![(prefix.last().unwrap().clone(), prefix)], tail),
            }
        }
        // A path that ends in `::<`.
        [_, ..] if !prefix.is_empty() => (vec![(String::new(), prefix)], tokens),
        _ => (Vec::new(), tokens),
    }
}
