//! Temporary files for data that has to wait, and may not fit in memory.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// Where spools go unless the user names a place: `$TMPDIR`, or else `/var/tmp`, since `/tmp` is
/// memory on many systems. It is `/tmp` only if `/var/tmp` cannot be written, as in some containers.
pub fn default_directory() -> PathBuf {
    choose(std::env::var_os("TMPDIR"), Path::new("/var/tmp"))
}

fn choose(variable: Option<OsString>, on_disk: &Path) -> PathBuf {
    match variable {
        Some(named) if !named.is_empty() => named.into(),
        _ if access(on_disk, Access::WRITE_OK).is_ok() => on_disk.into(),
        _ => "/tmp".into(),
    }
}

/// Creates a nameless file in `directory` that only its owner may read.
pub fn create_in(directory: &Path) -> io::Result<File> {
    // It has a name for a moment, since a file that never has one gets its mode from the umask.
    Ok(tempfile::NamedTempFile::new_in(directory)?.into_file())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_variable_comes_first_and_memory_last() {
        let disk = tempfile::tempdir().unwrap();
        assert_eq!(choose(Some("named".into()), disk.path()), Path::new("named"));
        assert_eq!(choose(Some("".into()), disk.path()), disk.path());
        assert_eq!(choose(None, disk.path()), disk.path());
        assert_eq!(choose(None, &disk.path().join("absent")), Path::new("/tmp"));
    }

    #[test]
    fn a_spool_is_private_and_has_no_name() {
        let directory = tempfile::tempdir().unwrap();
        let file = create_in(directory.path()).unwrap();
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 0);
    }
}
