//! Where the parts of a plain backup go.

use std::path::{Path, PathBuf};

use astreamer::Result;

use super::TablespaceMapping;
use crate::{BackupInfo, Context, StagedDirectory, Tablespace};

#[derive(Debug)]
pub(super) struct Layout {
    pub path: PathBuf,
    pub mappings: Vec<TablespaceMapping>,
    pub wal_directory: Option<PathBuf>,
}

impl Layout {
    pub fn new(path: PathBuf) -> Self {
        Self { path, mappings: Vec::new(), wal_directory: None }
    }

    pub fn check_paths(&self) -> Result<()> {
        let fixed = || [self.path.as_path()].into_iter().chain(self.wal_directory.as_deref());
        StagedDirectory::check_paths(fixed())?;
        // Not against one another yet, since a mapping may turn out to be unused.
        self.mappings.iter().try_for_each(|mapping| {
            StagedDirectory::check_paths(fixed().chain([mapping.new_location()]))
        })
    }

    pub fn warn_of_unused(&self, info: &BackupInfo, context: &Context) {
        for mapping in &self.mappings {
            if !info.tablespaces().iter().any(|space| mapping.matches(space.location())) {
                let old = mapping.old_location();
                context
                    .warn(format_args!("no tablespace is at {old:?}, so its mapping is not used"));
            }
        }
    }

    pub fn mapped(&self, tablespace: &Tablespace) -> Option<&Path> {
        let mapping = self.mappings.iter().find(|it| it.matches(tablespace.location()));
        mapping.map(TablespaceMapping::new_location)
    }

    pub fn directories(&self) -> Vec<PathBuf> {
        let tablespaces = self.mappings.iter().map(|mapping| mapping.new_location().into());
        tablespaces.chain([self.path.clone()]).chain(self.wal_directory.clone()).collect()
    }
}
