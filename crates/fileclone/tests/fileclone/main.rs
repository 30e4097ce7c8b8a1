//! Copies on real XFS, btrfs, ext4 and tmpfs, and across them.

mod files;
mod probes;
mod ranges;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fileclone::{Copier, Method};
use pgbase_testkit::{FileSystem, Mount};
use tempfile::TempDir;

/// Elsewhere there is only linking, and reading and writing.
const LINUX: bool = cfg!(all(target_os = "linux", not(pgbase_portable)));

/// An empty directory on one kind of file system.
struct Place {
    kind: FileSystem,
    directory: TempDir,
}

impl Place {
    /// One on each file system that can be mounted, or else one that cannot clone.
    fn all() -> Vec<Self> {
        if !LINUX {
            return vec![Self { kind: FileSystem::Tmpfs, directory: tempfile::tempdir().unwrap() }];
        }
        static MOUNTS: LazyLock<Vec<(FileSystem, Mount)>> = LazyLock::new(|| {
            let mount = |kind| Some((kind, Mount::new(kind, 400)?));
            FileSystem::ALL.into_iter().filter_map(mount).collect()
        });
        let place = |(kind, mount): &(_, Mount)| Self {
            kind: *kind,
            directory: tempfile::tempdir_in(mount.path()).unwrap(),
        };
        MOUNTS.iter().map(place).collect()
    }

    fn clones(&self) -> bool {
        matches!(self.kind, FileSystem::Xfs | FileSystem::Btrfs)
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }

    fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    fn file(&self, name: &str, contents: &[u8]) -> File {
        fs::write(self.join(name), contents).unwrap();
        File::options().read(true).write(true).open(self.join(name)).unwrap()
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.join(name)).unwrap()
    }
}

/// Every way to copy any range within one file system.
fn copiers() -> Vec<Copier> {
    let mut copiers = vec![
        Copier::automatic(),
        Copier::among([Method::ReadWrite, Method::Clone]),
        Copier::only(Method::ReadWrite),
    ];
    copiers.extend(LINUX.then(|| Copier::only(Method::CopyFileRange)));
    copiers
}
