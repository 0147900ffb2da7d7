//! Finds the HCL, JSON and YAML files in a directory.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{read_error, resources::has_yaml_extension};
use crate::runtime::error::{Result, ensure};

/// The deepest nesting of directories that is read. The limit ends a loop of symbolic links.
const MAX_DEPTH: usize = 16;

/// The entries of one directory that are not hidden, in name order.
#[derive(Default)]
pub(super) struct Listing {
    /// The HCL, JSON and YAML files.
    pub(super) files: Vec<PathBuf>,
    pub(super) subdirectories: Vec<PathBuf>,
}

impl Listing {
    pub(super) fn read(directory: &Path) -> Result<Self> {
        let unreadable = |cause| read_error(directory, &cause);
        let mut listing = Self::default();
        for entry in fs::read_dir(directory).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
            // Editors and macOS create hidden files with the same extension as the original, such
            // as `._web.hcl`. Git and Kubernetes keep copies of files in hidden directories.
            if name.starts_with('.') {
                continue;
            }
            let path = entry.path();
            if path.is_dir() {
                listing.subdirectories.push(path);
            } else if name.ends_with(".hcl") || name.ends_with(".json") || has_yaml_extension(&name)
            {
                listing.files.push(path);
            }
        }
        listing.files.sort();
        listing.subdirectories.sort();
        Ok(listing)
    }
}

/// Returns the HCL, JSON and YAML files in `directory`, followed by those in its subdirectories.
pub(super) fn files_under(directory: &Path) -> Result<Vec<PathBuf>> {
    files_within_depth(directory, MAX_DEPTH)
}

fn files_within_depth(directory: &Path, levels_left: usize) -> Result<Vec<PathBuf>> {
    ensure!(
        levels_left > 0,
        TooLarge,
        "{}: is nested more than {MAX_DEPTH} directories deep; is it a loop of symbolic links?",
        directory.display()
    );
    let mut listing = Listing::read(directory)?;
    for subdirectory in &listing.subdirectories {
        let nested = files_within_depth(subdirectory, levels_left - 1)?;
        listing.files.extend(nested);
    }
    Ok(listing.files)
}
