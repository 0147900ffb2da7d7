//! Checks that `src/` follows the import rules described in `docs/architecture.md`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::visit::{self, Visit};

/// The top-level folders, lowest layer first. Each may import only from the ones before it.
const LAYERS: [&str; 14] = [
    "runtime",
    "model",
    "tls",
    "policy",
    "parts",
    "mesh",
    "dataplane",
    "cluster",
    "workload_api",
    "consul_api",
    "feed",
    "remote",
    "server",
    "testing",
];

/// A module's path within the crate, such as `["cluster", "store"]`.
type ModulePath = Vec<String>;

/// The text of each source file of the library.
#[derive(Clone)]
struct Sources(BTreeMap<ModulePath, String>);

impl Sources {
    fn read() -> Self {
        let mut sources = Self(BTreeMap::new());
        for layer in LAYERS {
            sources.add_folder(
                &Path::new(env!("CARGO_MANIFEST_DIR"))
                    .join("src")
                    .join(layer),
                &[layer.into()],
            );
        }
        sources
    }

    fn add_folder(&mut self, folder: &Path, module: &[String]) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_stem().unwrap().to_str().unwrap();
            let child = [module, &[name.into()]].concat();
            if path.is_dir() {
                self.add_folder(&path, &child);
            } else if path.extension().is_some_and(|extension| extension == "rs")
                && name != "generated"
            {
                let module = if name == "mod" {
                    module.to_vec()
                } else {
                    child
                };
                self.0.insert(module, fs::read_to_string(&path).unwrap());
            }
        }
    }

    /// Returns a copy of the sources with `line` appended to `module`.
    fn with_line(&self, module: &str, line: &str) -> Self {
        let mut modified = self.clone();
        modified
            .0
            .get_mut(&parse_module_path(module))
            .unwrap()
            .push_str(line);
        modified
    }

    /// Returns a `(module, target)` pair for every crate-internal path that a module refers to.
    fn imports(&self) -> Vec<(ModulePath, ModulePath)> {
        let mut imports = Vec::new();
        for (module, text) in &self.0 {
            let mut paths = PathCollector::default();
            paths.visit_file(&syn::parse_file(text).unwrap());
            let resolved = paths.0.iter().filter_map(|path| resolve(module, path));
            imports.extend(resolved.map(|target| (module.clone(), target)));
        }
        imports
    }

    fn is_folder(&self, path: &[String]) -> bool {
        self.0
            .keys()
            .any(|module| module.len() > path.len() && module.starts_with(path))
    }

    /// Returns a description of each violation of the import rules.
    fn violations(&self) -> BTreeSet<String> {
        let mut violations = BTreeSet::new();
        let mut folder_imports = BTreeSet::new();
        for (module, target) in self.imports() {
            if !is_allowed(&module, &target) {
                violations.insert(format!(
                    "{} may not import {}",
                    module.join("::"),
                    target.join("::")
                ));
            }
            let common_prefix = module
                .iter()
                .zip(&target)
                .take_while(|(a, b)| a == b)
                .count();
            if let (Some(from), Some(to)) =
                (module.get(..=common_prefix), target.get(..=common_prefix))
                && self.is_folder(from)
                && self.is_folder(to)
            {
                folder_imports.insert((from.join("::"), to.join("::")));
            }
        }
        for (from, to) in &folder_imports {
            if is_reachable(&folder_imports, to, from) {
                violations.insert(format!("{from} and {to} import each other"));
            }
        }
        for (module, text) in &self.0 {
            if module[0] != "server" && text.contains(r#"feature = "server""#) {
                violations.insert(format!("{} names the feature server", module.join("::")));
            }
        }
        violations
    }
}

/// Returns whether the layering lets `module` import `target`.
fn is_allowed(module: &[String], target: &[String]) -> bool {
    let layer = |path: &[String]| LAYERS.iter().position(|layer| *layer == path[0]);
    // A re-export such as `crate::Cluster` is in no layer, and is rejected here. Importing items by
    // their public paths would otherwise bypass every other rule.
    let is_downward = layer(target).is_some_and(|target| Some(target) <= layer(module));
    match (module[0].as_str(), target[0].as_str()) {
        ("remote" | "feed" | "consul_api" | "workload_api", "cluster") => false,
        ("server", "remote") => module.get(1).is_some_and(|folder| folder == "agent"),
        _ => is_downward,
    }
}

/// Returns whether the directed graph `edges` has a path from `start` to `goal`.
fn is_reachable(edges: &BTreeSet<(String, String)>, start: &str, goal: &str) -> bool {
    let mut seen = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(folder) = pending.pop() {
        if seen.insert(folder) {
            pending.extend(
                edges
                    .iter()
                    .filter(|(from, _)| from == folder)
                    .map(|(_, to)| to.as_str()),
            );
        }
    }
    seen.contains(goal)
}

/// Resolves `path`, as written in `module`, to a path from the crate root. Returns `None` if `path`
/// does not start with `crate`, `super` or `self`.
fn resolve(module: &[String], path: &[String]) -> Option<ModulePath> {
    let super_count = path
        .iter()
        .take_while(|segment| *segment == "super")
        .count();
    let resolved = match path[0].as_str() {
        "crate" => path[1..].to_vec(),
        "self" => [module, &path[1..]].concat(),
        "super" => [
            &module[..module.len().checked_sub(super_count)?],
            &path[super_count..],
        ]
        .concat(),
        _ => return None,
    };
    (!resolved.is_empty()).then_some(resolved)
}

fn parse_module_path(path: &str) -> ModulePath {
    path.split("::").map(String::from).collect()
}

/// Collects the paths in a file's imports and in its code.
#[derive(Default)]
struct PathCollector(Vec<ModulePath>);

impl PathCollector {
    fn add_tree(&mut self, prefix: &[String], tree: &syn::UseTree) {
        let extended = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        match tree {
            syn::UseTree::Path(path) => self.add_tree(&extended(&path.ident), &path.tree),
            syn::UseTree::Group(group) => {
                for item in &group.items {
                    self.add_tree(prefix, item);
                }
            }
            syn::UseTree::Name(name) => self.0.push(extended(&name.ident)),
            syn::UseTree::Rename(rename) => self.0.push(extended(&rename.ident)),
            syn::UseTree::Glob(_) => self.0.push(prefix.to_vec()),
        }
    }
}

impl Visit<'_> for PathCollector {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.0.push(
            path.segments
                .iter()
                .map(|segment| segment.ident.to_string())
                .collect(),
        );
        visit::visit_path(self, path);
    }

    /// Skips visibilities, because the path in `pub(super)` is not an import.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    /// Keeps only the `crate::` paths of an inline module, such as a unit test module. Inside such
    /// a module, `super` refers to the file itself.
    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let mut inner = Self::default();
        visit::visit_item_mod(&mut inner, item);
        self.0
            .extend(inner.0.into_iter().filter(|path| path[0] == "crate"));
    }
}

#[test]
fn the_source_follows_the_import_rules() {
    assert_eq!(Sources::read().violations(), BTreeSet::new());
}

#[test]
fn every_folder_is_a_layer() {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap();
    let folders = entries
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_dir());
    let names = folders.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned());
    assert_eq!(
        BTreeSet::from_iter(names),
        BTreeSet::from_iter(LAYERS.into_iter().chain(["bin"]).map(String::from))
    );
}

#[test]
fn each_kind_of_forbidden_import_is_detected() {
    let sources = Sources::read();
    let cases = [
        (
            "dataplane::workload",
            "use crate::{model, cluster::Cluster};",
            "may not import cluster",
        ),
        (
            "dataplane::workload",
            "fn f(_: crate::remote::Remote) {}",
            "may not import remote",
        ),
        (
            "dataplane::workload",
            "use crate::Cluster;",
            "may not import Cluster",
        ),
        (
            "remote",
            "use super::cluster::store;",
            "may not import cluster",
        ),
        (
            "server::control",
            "use crate::remote::Remote;",
            "may not import remote",
        ),
        (
            "server::node",
            "use super::control::acl::Acls;",
            "import each other",
        ),
        (
            "dataplane::http",
            "use super::workload::Workload;",
            "import each other",
        ),
        (
            "cluster",
            r#"#[cfg(feature = "server")] fn f() {}"#,
            "names the feature server",
        ),
    ];
    for (module, line, expected) in cases {
        let violations = sources.with_line(module, line).violations();
        assert!(
            violations
                .iter()
                .any(|violation| violation.contains(expected)),
            "{line}: {violations:?}"
        );
    }
}
