//! Files as Consul's users write them, read into the model.

mod parser;
mod text;

use std::{
    collections::HashMap,
    fs,
    io::Read,
    path::{Path, PathBuf},
};

pub(crate) use self::text::decode;
use crate::{
    base::error::{Error, Result, ResultExt, ensure, error},
    model::{
        ConfigEntry,
        document::{Document, Value},
    },
};

const MAX_FILE_BYTES: usize = 16 << 20;

/// One parsed file, which can say where in it an error lies.
pub(crate) struct SourceFile {
    name: String,
    document: Document,
}

impl SourceFile {
    pub(crate) fn parse(name: &str, input: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = input.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
        read.map_err(|cause| error!(Invalid, "{name}: cannot be read: {cause}"))?;
        ensure!(bytes.len() <= MAX_FILE_BYTES, TooLarge, "{name}: is over {} MiB", MAX_FILE_BYTES >> 20);
        let text = decode(&bytes).context(name)?;
        let document =
            parser::parse(&text).map_err(|(line, error)| error.context(format_args!("{name}:{line}")))?;
        Ok(Self { name: name.into(), document })
    }

    /// The file at `path`, or the `.hcl` and `.json` files directly in it, in order of name.
    pub(crate) fn open_all(path: &Path) -> Result<Vec<Self>> {
        let unreadable = |path: &Path, cause: std::io::Error| match cause.kind() {
            std::io::ErrorKind::NotFound => error!(NotFound, "{}: no such file or directory", path.display()),
            _ => error!(Invalid, "{}: cannot be read: {cause}", path.display()),
        };
        let paths = match path.is_dir() {
            true => definition_files(path).map_err(|cause| unreadable(path, cause))?,
            false => vec![path.to_owned()],
        };
        ensure!(!paths.is_empty(), NotFound, "{}: holds no .hcl or .json file", path.display());
        let open = |path: &PathBuf| {
            let file = fs::File::open(path).map_err(|cause| unreadable(path, cause))?;
            Self::parse(&path.display().to_string(), file)
        };
        paths.iter().map(open).collect()
    }

    /// Reads the document, or each item if it is a list, and puts file and line on any error.
    pub(crate) fn read_each<T>(&self, read: impl Fn(&Document) -> Result<T>) -> Result<Vec<T>> {
        let items = match &self.document.value {
            Value::List(items) => items.as_slice(),
            _ => std::slice::from_ref(&self.document),
        };
        let locate = |item: &Document, error: Error| {
            let line = item.line_of(error.field().unwrap_or_default());
            error.context(format_args!("{}:{line}", self.name))
        };
        items.iter().map(|item| read(item).map_err(|error| locate(item, error))).collect()
    }
}

fn definition_files(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        // Editors and macOS leave hidden companions that end the same way.
        !name.starts_with('.') && (name.ends_with(".hcl") || name.ends_with(".json")) && !path.is_dir()
    });
    paths.sort();
    Ok(paths)
}

/// The config entries of `files`, of which no two may have the same key.
pub(crate) fn config_entries(files: &[SourceFile]) -> Result<Vec<ConfigEntry>> {
    let mut defined_in = HashMap::new();
    let mut entries = Vec::new();
    for file in files {
        for entry in file.read_each(ConfigEntry::from_document)? {
            if let Some(first) = defined_in.insert(entry.key().clone(), &file.name) {
                return Err(error!(Conflict, "{}: {} is already defined in {first}", file.name, entry.key()));
            }
            entries.push(entry);
        }
    }
    Ok(entries)
}

impl ConfigEntry {
    /// Reads the entries of a file, or of a directory's `.hcl` and `.json` files. Blocks on the disk.
    ///
    /// A file is HCL 1 or JSON (one entry or a list), with comments, in UTF-8 or UTF-16. An error
    /// names the file, the line and the field.
    pub fn read_files(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        config_entries(&SourceFile::open_all(path.as_ref())?)
    }
}
