//! What outlasts a test run: installed servers and the output of `initdb`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::skip::announce;
use crate::{RunCommand, find_program};

#[derive(Debug)]
pub(crate) struct Cache(PathBuf);

impl Cache {
    pub(crate) fn open() -> Result<Self, String> {
        let user = rustix::process::geteuid().as_raw();
        let path = match std::env::var_os("PGBASE_TEST_CACHE").filter(|path| !path.is_empty()) {
            Some(path) => PathBuf::from(path),
            None => PathBuf::from(format!("/var/tmp/pgbase-testkit-{user}")),
        };
        Self::open_at(&path, user).map_err(|error| {
            format!("the cache {} is unusable: {error} (set PGBASE_TEST_CACHE)", path.display())
        })
    }

    /// We run programs from the cache, and anyone can take its name in `/var/tmp` first.
    fn open_at(path: &Path, user: u32) -> io::Result<Self> {
        if fs::symlink_metadata(path).is_err() {
            DirBuilder::new().recursive(true).mode(0o755).create(path)?;
            // The umask may have shut out the server's user.
            crate::scratch::set_mode(path, 0o755);
        }
        let target = fs::metadata(path)?;
        if fs::symlink_metadata(path)?.uid() != user || target.uid() != user {
            return Err(io::Error::other("it belongs to another user"));
        }
        if target.mode() & 0o022 != 0 {
            return Err(io::Error::other("other users can write to it"));
        }
        path.canonicalize().map(Self)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// The entry of this name, if it was finished.
    pub(crate) fn get(&self, name: &str) -> Option<PathBuf> {
        let entry = self.0.join(name);
        entry.join(".complete").exists().then_some(entry)
    }

    /// The entry of this name; `create` makes its directory if need be, in one process at a time.
    ///
    /// Entries are built in place and then marked, since a conda prefix cannot be renamed.
    pub(crate) fn get_or_create(
        &self,
        name: &str,
        create: impl FnOnce(&Path) -> Result<(), String>,
    ) -> Result<PathBuf, String> {
        if let Some(entry) = self.get(name) {
            return Ok(entry);
        }
        let entry = self.0.join(name);
        let describe = |error: io::Error| format!("{}: {error}", entry.display());
        let lock = File::create(self.0.join(format!("{name}.lock"))).map_err(describe)?;
        lock.lock().map_err(describe)?;
        if self.get(name).is_none() {
            match fs::remove_dir_all(&entry) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(describe(error)),
                _ => {}
            }
            create(&entry)?;
            File::create(entry.join(".complete")).map_err(describe)?;
        }
        Ok(entry)
    }

    pub(crate) fn installed(&self, major: u32) -> Option<PathBuf> {
        self.get(&format!("postgresql-{major}")).map(|prefix| prefix.join("bin"))
    }

    /// Installs a major version from conda-forge, and returns its `bin` directory.
    pub(crate) fn install(&self, major: u32) -> Result<PathBuf, String> {
        self.install_package("postgresql", major)
    }

    /// Does as [`install`](Self::install) for any package.
    pub(crate) fn install_package(&self, package: &str, major: u32) -> Result<PathBuf, String> {
        let prefix = self.get_or_create(&format!("{package}-{major}"), |prefix| {
            let installer = ["micromamba", "mamba", "conda"]
                .into_iter()
                .find_map(find_program)
                .ok_or("none of micromamba, mamba and conda is on PATH")?;
            announce(format_args!("installing {package} {major} into {}", prefix.display()));
            Command::new(installer)
                .args(["create", "--quiet", "--yes", "--override-channels"])
                .args(["--channel", "conda-forge", "--prefix"])
                .arg(prefix)
                .arg(format!("{package}={major}"))
                .try_run()?;
            Command::new("chmod").args(["-R", "a+rX"]).arg(prefix).try_run().map(drop)
        })?;
        Ok(prefix.join("bin"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scratch;

    fn user() -> u32 {
        rustix::process::geteuid().as_raw()
    }

    #[test]
    fn a_cache_that_others_control_is_refused() {
        let scratch = Scratch::new();
        let foreign = Cache::open_at(scratch.path(), user() + 1).unwrap_err();
        assert!(foreign.to_string().contains("another user"));
        crate::scratch::set_mode(scratch.path(), 0o777);
        let open = Cache::open_at(scratch.path(), user()).unwrap_err();
        assert!(open.to_string().contains("can write"));
    }

    #[test]
    fn an_unfinished_entry_is_made_again_and_a_finished_one_is_kept() {
        let scratch = Scratch::new();
        let cache = Cache::open_at(&scratch.join("cache"), user()).unwrap();
        let interrupted = cache.get_or_create("entry", |path| {
            fs::create_dir_all(path.join("half")).unwrap();
            Err("interrupted".into())
        });
        assert!(interrupted.is_err());
        assert_eq!(cache.get("entry"), None);

        let create = |path: &Path| fs::create_dir(path).map_err(|error| error.to_string());
        let entry = cache.get_or_create("entry", create).unwrap();
        assert!(!entry.join("half").exists());
        assert_eq!(cache.get_or_create("entry", |_| Err("made twice".into())), Ok(entry));
    }
}
