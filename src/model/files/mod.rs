//! Loads config entries and service definitions from HCL, JSON and YAML files.
//!
//! This file defines [`Files`] and extracts config entries from the files. `directory` finds the
//! files in a directory, `text` decodes a file's bytes, and `parser` parses the text into a
//! [`Document`]. `services` extracts service definitions, and `settings` extracts the settings of a
//! server or an agent. `resources` takes the place of `parser` for Kubernetes resources, which `yaml` parses.

mod directory;
mod parser;
mod resources;
mod services;
pub(crate) mod settings;
pub(crate) mod text;
mod yaml;

use std::{
    collections::HashMap,
    fmt, fs, io,
    io::Read,
    path::{Path, PathBuf},
};

use self::{directory::Listing, resources::has_yaml_extension, text::decode};
use super::{config::ConfigEntry, document::Document};
use crate::runtime::error::{Error, Result, ResultExt, ensure, error};

/// The largest file that is loaded into memory: 16 MiB.
const MAX_FILE_BYTES: usize = 16 << 20;

/// A set of parsed files that contain config entries or service definitions.
///
/// Each file is HCL 1 or JSON, may contain comments, and is encoded in UTF-8 or UTF-16. A file can
/// also be YAML with Kubernetes resources, which are read as by [`ConfigEntry::from_resource`]. Resources
/// that are not config entries are passed over.
///
/// Extracting
/// entries or definitions fails as a whole if any of them is invalid, and the error names the file,
/// the line and the field. The methods that load files use blocking I/O.
///
/// ```
/// let mut files = meshpact::Files::default();
/// files.read("db.hcl", r#"service { name = "db"  port = 5432 }"#.as_bytes())?;
/// assert_eq!(files.services()?[0].id(), "db");
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Files(Vec<SourceFile>);

/// A parsed file, with the name by which errors refer to it.
#[derive(Clone)]
struct SourceFile {
    name: String,
    document: Document,
}

impl Files {
    /// Loads the file at `path`. If `path` is a directory, loads its `.hcl`, `.json`, `.yaml` and `.yml`
    /// files in name order, and then those in its subdirectories. Hidden files and directories are skipped.
    ///
    /// # Errors
    ///
    /// - `NotFound` if `path` does not exist, or is a directory with no such files.
    /// - `Invalid` if a file cannot be read or parsed.
    /// - `TooLarge` if a file is over 16 MiB or is nested too deeply.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut files = Self::default();
        files.add(path)?;
        Ok(files)
    }

    /// Adds a file or a directory to the set, in the same way as [`open`](Self::open).
    ///
    /// # Errors
    ///
    /// Fails with `NotFound`, `Invalid` or `TooLarge`, as [`open`](Self::open) does.
    pub fn add(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let paths = if path.is_dir() {
            directory::files_under(path)?
        } else {
            vec![path.to_owned()]
        };
        ensure!(
            !paths.is_empty(),
            NotFound,
            "{}: holds no .hcl or .json file, and no YAML file",
            path.display()
        );
        paths
            .iter()
            .try_for_each(|path| self.parse(&path.display().to_string(), &read_text(path)?))
    }

    /// Adds a file or a directory in the way that Consul reads an agent's configuration. The
    /// directory may be empty, a file may hold only comments, and subdirectories are not read.
    ///
    /// Returns the subdirectories that hold `.hcl` or `.json` files, so that you can tell the user
    /// that those files have no effect.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if `path` does not exist, and otherwise as [`open`](Self::open) does.
    pub fn add_node_config(&mut self, path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let path = path.as_ref();
        let is_yaml = |path: &PathBuf| has_yaml_extension(&path.to_string_lossy());
        let mut listing = Listing::default();
        if path.is_dir() {
            listing = Listing::read(path)?;
            listing.files.retain(|path| !is_yaml(path));
        } else {
            listing.files.push(path.into());
        }
        for path in &listing.files {
            ensure!(
                !is_yaml(path),
                Invalid,
                "{}: a node's files are HCL or JSON, not YAML",
                path.display()
            );
            let text = read_text(path)?;
            if !parser::has_only_comments(&text) {
                self.parse(&path.display().to_string(), &text)?;
            }
        }
        let holds_files = |directory: &PathBuf| {
            directory::files_under(directory)
                .is_ok_and(|files| files.iter().any(|path| !is_yaml(path)))
        };
        listing.subdirectories.retain(holds_files);
        Ok(listing.subdirectories)
    }

    /// Adds a file from any reader, such as standard input. Errors refer to the file as `name`.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the input cannot be read or parsed, and with `TooLarge` if it is
    /// over 16 MiB or is nested too deeply.
    pub fn read(&mut self, name: &str, input: impl Read) -> Result<()> {
        self.parse(name, &read_and_decode(name, input)?)
    }

    fn parse(&mut self, name: &str, text: &str) -> Result<()> {
        let is_yaml = has_yaml_extension(name);
        let parsed = if is_yaml {
            resources::parse(text)
        } else {
            match parser::parse(text) {
                // Standard input has no extension to go by.
                Err(_) if has_api_version(text) => resources::parse(text),
                Err(_) if looks_like_yaml(text) => {
                    return Err(error!(
                        Invalid,
                        "{name}: this looks like YAML, which is read only for Kubernetes resources; \
                         convert it to HCL or JSON"
                    ));
                }
                parsed => parsed,
            }
        };
        let document =
            parsed.map_err(|(line, error)| error.context(format_args!("{name}:{line}")))?;
        if is_yaml && document.items().is_empty() {
            return Ok(());
        }
        self.0.push(SourceFile {
            name: name.into(),
            document,
        });
        Ok(())
    }

    /// Returns the config entries in the files. Each file contains one entry or a list of entries.
    ///
    /// # Errors
    ///
    /// - `Invalid`, `TooLarge` or `Unsupported` if an entry is refused, as by
    ///   [`ConfigEntry::from_json`].
    /// - `Invalid` if a file defines services.
    /// - `Conflict` if two entries have the same key.
    pub fn config_entries(&self) -> Result<Vec<ConfigEntry>> {
        Ok(self
            .config_entries_with_locations()?
            .into_iter()
            .map(|(entry, _)| entry)
            .collect())
    }

    /// Returns the same entries as [`config_entries`](Self::config_entries), each with its location
    /// as `file:line`.
    pub(crate) fn config_entries_with_locations(&self) -> Result<Vec<(ConfigEntry, String)>> {
        let mut defined_in = HashMap::new();
        let mut entries = Vec::new();
        for file in &self.0 {
            let defines_services =
                !file.document.items().is_empty() && services::defines_services(&file.document);
            ensure!(
                !defines_services,
                Invalid,
                "{}: defines services, not config entries",
                file.name
            );
            for (entry, line) in file.read_each(|item| Ok((read_config_entry(item)?, item.line)))? {
                if let Some(first) = defined_in.insert(entry.key().clone(), &file.name) {
                    return Err(error!(
                        Conflict,
                        "{}: {} is already defined in {first}",
                        file.name,
                        entry.key()
                    ));
                }
                entries.push((entry, format!("{}:{line}", file.name)));
            }
        }
        Ok(entries)
    }

    /// Calls `read` on each file's document, or on each item if the document is a list, and returns
    /// the results. An error is prefixed with its file and line.
    pub(crate) fn read_each<T>(&self, read: impl Fn(&Document) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for file in &self.0 {
            items.extend(file.read_each(&read)?);
        }
        Ok(items)
    }

    /// Splits the set in two: the files that define services, and the remaining files.
    pub(crate) fn split_off_services(self) -> (Self, Self) {
        let (services, others) = self.0.into_iter().partition(|SourceFile { document, .. }| {
            services::defines_services(document) || services::is_plainly_bare_service(document)
        });
        (Self(services), Self(others))
    }
}

impl SourceFile {
    fn read_each<T>(&self, read: impl Fn(&Document) -> Result<T>) -> Result<Vec<T>> {
        self.document
            .items()
            .iter()
            .map(|item| read(item).map_err(|error| self.add_location(item, error)))
            .collect()
    }

    /// Prefixes `error` with the file's name and the line of the field in `item` that caused the
    /// error.
    fn add_location(&self, item: &Document, error: Error) -> Error {
        let line = item.line_of(error.field().unwrap_or_default());
        error.context(format_args!("{}:{line}", self.name))
    }
}

fn read_config_entry(item: &Document) -> Result<ConfigEntry> {
    ensure!(
        item.get_all("Kind").count() <= 1,
        Invalid.at("Kind"),
        "is given more than once; write one entry per file, or several as a JSON list"
    );
    ConfigEntry::from_document(item)
}

fn has_api_version(text: &str) -> bool {
    text.lines().any(|line| line.starts_with("apiVersion:"))
}

/// Guesses whether a file that failed to parse is YAML, from a first line of the form `---` or
/// `key: word`.
fn looks_like_yaml(text: &str) -> bool {
    let first_line = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'))
        .unwrap_or_default();
    let is_unquoted_pair = first_line
        .trim_start_matches("- ")
        .split_once(':')
        .is_some_and(|(key, value)| {
            key.chars().all(|ch| ch.is_alphanumeric() || ch == '_')
                && !value.contains(['"', '{', '['])
        });
    first_line == "---" || is_unquoted_pair
}

/// Converts an I/O error from reading `path` into an error that names the path.
pub(crate) fn read_error(path: &Path, cause: &io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::NotFound => {
            error!(NotFound, "{}: no such file or directory", path.display())
        }
        _ => error!(Invalid, "{}: cannot be read: {cause}", path.display()),
    }
}

/// Parses HCL or JSON text from a request. An error is prefixed with its line number.
pub(crate) fn parse_text(text: &str) -> Result<Document> {
    let text = text.trim_start_matches('\u{feff}');
    parser::parse(text).map_err(|(line, error)| error.context(format_args!("line {line}")))
}

/// Reads and decodes a small text file, such as a certificate or a token.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let file = fs::File::open(path).map_err(|cause| read_error(path, &cause))?;
    read_and_decode(&path.display().to_string(), file)
}

/// Reads all of `input` as text, and fails if there are more than `MAX_FILE_BYTES`. Errors refer to
/// the input as `name`.
fn read_and_decode(name: &str, input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    input
        .take(MAX_FILE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| read_error(name.as_ref(), &cause))?;
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        TooLarge,
        "{name}: is over {} MiB",
        MAX_FILE_BYTES >> 20
    );
    decode(&bytes).map(String::from).context(name)
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|file| &file.name))
            .finish()
    }
}
