//! Where the output and its tablespaces go.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use pgbase_core::disk::Destinations;
use pgbase_core::{Context, Error, Result, TablespaceMapping, TargetError, names};

use super::CombineError;
use super::chain::Chain;
use super::tree::Tree;

pub(super) struct Layout {
    root: PathBuf,
    /// Each tablespace's link, relative to the root, and its new location.
    tablespaces: Vec<(PathBuf, PathBuf)>,
    directory_mode: u32,
}

impl Layout {
    /// Finds a place for every tablespace, and makes sure that none lies in an input.
    pub fn new(
        root: &Path,
        mappings: &[TablespaceMapping],
        chain: &Chain,
        tree: &Tree,
        context: &Context,
    ) -> Result<Self> {
        let mut tablespaces = Vec::new();
        for space in &tree.tablespaces {
            let link = chain.newest().files.root.join(&space.link);
            let location = space.location.clone();
            if location.is_relative() {
                return Err(CombineError::RelativeTablespace { link, location }.into());
            }
            let mapping = mappings.iter().find(|mapping| mapping.matches(&location));
            let mapping = mapping.ok_or(CombineError::UnmappedTablespace { link, location })?;
            tablespaces.push((space.link.clone(), mapping.new_location().into()));
        }
        for mapping in mappings {
            if !tree.tablespaces.iter().any(|space| mapping.matches(&space.location)) {
                let old = mapping.old_location();
                context
                    .warn(format_args!("no tablespace is at {old:?}, so its mapping is not used"));
            }
        }
        let directory_mode = if tree.group_access { 0o750 } else { 0o700 };
        let layout = Self { root: root.into(), tablespaces, directory_mode };
        layout.check_apart_from(chain)?;
        Ok(layout)
    }

    fn destinations(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.root].into_iter().chain(self.tablespaces.iter().map(|(_, location)| location))
    }

    fn check_apart_from(&self, chain: &Chain) -> Result<()> {
        let mut inputs = Vec::new();
        for root in chain.links().iter().map(|link| &link.files.root) {
            let links = fs::read_dir(root.join(names::TABLESPACE_DIRECTORY)).into_iter().flatten();
            let links = links.flatten().map(|entry| entry.path());
            let parts = [root.clone(), root.join(names::WAL_DIRECTORY)].into_iter().chain(links);
            inputs.extend(parts.filter_map(|part| Some((part.canonicalize().ok()?, part))));
        }
        let mut taken = Vec::new();
        for output in self.destinations() {
            let real = resolve(output)?;
            if let Some((_, input)) = inputs.iter().find(|(input, _)| real.starts_with(input)) {
                let (output, input) = (output.clone(), input.clone());
                return Err(CombineError::OutputInsideInput { output, input }.into());
            }
            if taken.contains(&real) {
                return Err(TargetError::SharedDestination { path: output.clone() }.into());
            }
            taken.push(real);
        }
        Ok(())
    }

    /// What claiming the destinations would refuse, for a dry run.
    pub fn check_empty(&self) -> Result<()> {
        for path in self.destinations() {
            match fs::read_dir(path).and_then(|mut entries| entries.next().transpose()) {
                Ok(Some(entry)) => {
                    let (path, entry) = (path.clone(), entry.file_name());
                    return Err(TargetError::NotEmpty { path, entry }.into());
                }
                Err(cause) if cause.kind() != ErrorKind::NotFound => {
                    return Err(Error::file("read directory", path, cause));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The destination that `path` of the output lies in, and the rest of the path.
    pub fn locate<'a>(&'a self, path: &'a Path) -> (&'a Path, &'a Path) {
        let mut spaces = self.tablespaces.iter();
        let found =
            spaces.find_map(|(link, place)| Some((&**place, path.strip_prefix(link).ok()?)));
        found.unwrap_or((&self.root, path))
    }

    /// Claims the tablespaces, and creates all directories and links.
    pub fn create(&mut self, tree: &Tree, destinations: &mut Destinations) -> Result<()> {
        self.root = destinations.root().into();
        for (_, location) in &mut self.tablespaces {
            *location = destinations.claim_another(location)?;
        }
        destinations.set_cluster_mode(self.directory_mode)?;
        for (destination, path) in tree.entries().map(|path| self.locate(path)) {
            if path.parent() == Some(Path::new("")) {
                destinations.own(destination, path);
            }
        }
        for directory in &tree.directories {
            let path = self.root.join(directory);
            let made = match self.tablespaces.iter().find(|(link, _)| link == directory) {
                Some((_, location)) => symlink(location, &path),
                None => DirBuilder::new().mode(self.directory_mode).create(&path).and_then(|()| {
                    fs::set_permissions(&path, Permissions::from_mode(self.directory_mode))
                }),
            };
            made.map_err(|cause| Error::file("create", path, cause))?;
        }
        Ok(())
    }

    pub fn file_mode(&self) -> u32 {
        self.directory_mode & 0o640
    }

    pub fn create_file(&self, path: &Path) -> Result<File> {
        let mode = self.file_mode();
        let file = File::options().write(true).create_new(true).mode(mode).open(path);
        file.and_then(|file| {
            // The umask may have taken the group's access away.
            if mode != 0o600 {
                file.set_permissions(Permissions::from_mode(mode))?;
            }
            Ok(file)
        })
        .map_err(|cause| Error::file("create", path, cause))
    }
}

/// Where `path` is or would be, with links followed.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute =
        std::path::absolute(path).map_err(|cause| Error::file("resolve", path, cause))?;
    let mut real = PathBuf::new();
    for component in absolute.components() {
        match component {
            Component::ParentDir => _ = real.pop(),
            component => real.push(component),
        }
        real = real.canonicalize().unwrap_or(real);
    }
    Ok(real)
}
