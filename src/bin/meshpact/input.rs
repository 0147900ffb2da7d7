//! Reads the files that are named on the command line. The name `-` means standard input.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use meshpact::{Error, ErrorKind, Files, Result};

/// Returns whether `path` is `-`, which stands for standard input or standard output.
pub fn is_stdio(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Reads the HCL, JSON and YAML files at `paths`, each of which is a file or a directory.
pub fn read_files(paths: &[PathBuf]) -> Result<Files> {
    let mut files = Files::default();
    for path in paths {
        if is_stdio(path) {
            files.read("standard input", io::stdin())?;
        } else {
            files.add(path)?;
        }
    }
    Ok(files)
}

/// Reads a whole file, and fails if it is larger than `max_bytes`.
pub fn read_bytes(path: &Path, max_bytes: usize) -> Result<Vec<u8>> {
    let name = path.display();
    let bytes = read_at_most(path, max_bytes + 1)
        .map_err(|cause| Error::new(ErrorKind::Invalid, format_args!("{name}: {cause}")))?;
    if bytes.len() > max_bytes {
        return Err(Error::new(
            ErrorKind::TooLarge,
            format_args!("{name}: is over {} KiB", max_bytes >> 10),
        ));
    }
    Ok(bytes)
}

/// Like [`read_bytes`], but decodes the file as text. Besides UTF-8, this accepts UTF-16 with a
/// byte order mark, which is what Windows shells write.
pub fn read_text(path: &Path, max_bytes: usize) -> Result<String> {
    let bytes = read_bytes(path, max_bytes)?;
    // `decode` switches to UTF-16 if the bytes start with its byte order mark.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.contains('\0') {
        return Err(Error::new(
            ErrorKind::Invalid,
            format_args!("{}: is not UTF-8 text; save it as UTF-8", path.display()),
        ));
    }
    Ok(text.into_owned())
}

/// Reads the first `max_bytes` of a file, or the whole file if it is shorter.
pub fn read_at_most(path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
    let reader: Box<dyn Read> = if is_stdio(path) {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(path)?)
    };
    let mut bytes = Vec::new();
    reader.take(max_bytes as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
