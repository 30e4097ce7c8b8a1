//! A chain of backups, and what it must combine to.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::contents::Rules;
use super::{Contents, Steps, files};
use crate::{Cluster, RunCommand, Scratch};

/// A backup that the caller is to take. It must end up in `directory` in plain format, with its
/// WAL and manifest, since the stock tools are the judges. Nothing writes to the source meanwhile.
#[derive(Debug)]
#[non_exhaustive]
pub struct TakeStep<'a> {
    /// Its place in the chain; the full backup's is 0.
    pub index: usize,
    /// The server to back up.
    pub source: &'a Cluster,
    /// The manifest of the backup before it.
    pub prior_manifest: Option<PathBuf>,
    /// Where it goes.
    pub directory: PathBuf,
    /// Each tablespace's location, and where it goes.
    pub tablespaces: Vec<(PathBuf, PathBuf)>,
}

impl TakeStep<'_> {
    /// The `-D`, `-T` and `-i` flags of `pg_basebackup` for this step.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut arguments = vec!["-D".into(), self.directory.clone().into()];
        arguments.extend(self.prior_manifest.iter().flat_map(|path| ["-i".into(), path.into()]));
        arguments.extend(mapping_flags(&self.tablespaces));
        arguments
    }
}

/// Backups that the caller is to combine.
#[derive(Debug)]
#[non_exhaustive]
pub struct CombineStep {
    /// The backups, oldest first.
    pub inputs: Vec<PathBuf>,
    /// Where the result goes.
    pub output: PathBuf,
    /// Each tablespace's place in the last input, and where it goes.
    pub tablespaces: Vec<(PathBuf, PathBuf)>,
}

impl CombineStep {
    fn new(inputs: Vec<PathBuf>, parent: &Path) -> Self {
        let links = fs::read_dir(inputs[inputs.len() - 1].join("pg_tblspc")).expect("pg_tblspc");
        let tablespaces = links
            .map(|link| link.expect("an entry of pg_tblspc"))
            .filter_map(|link| Some((link.path().read_link().ok()?, parent.join(link.file_name()))))
            .collect();
        Self { inputs, output: parent.join("data"), tablespaces }
    }

    /// The arguments of `pg_combinebackup` for this step.
    pub fn arguments(&self) -> Vec<OsString> {
        let mut arguments = vec!["-o".into(), self.output.clone().into()];
        arguments.extend(mapping_flags(&self.tablespaces));
        arguments.extend(self.inputs.iter().map(OsString::from));
        arguments
    }
}

fn mapping_flags(mapping: &[(PathBuf, PathBuf)]) -> impl Iterator<Item = OsString> {
    mapping.iter().map(|(from, to)| format!("-T{}={}", from.display(), to.display()).into())
}

/// A source, and the backups taken of it so far.
#[derive(Debug)]
pub struct Chain {
    source: Cluster,
    home: Scratch,
    backups: Vec<PathBuf>,
    expected: OnceLock<Expected>,
    steps: Steps,
}

#[derive(Debug)]
struct Expected {
    files: PathBuf,
    contents: Contents,
    _home: Option<Scratch>,
}

impl Chain {
    /// An empty chain, whose backups go somewhere in `directory` and are removed on drop.
    pub fn new(source: Cluster, directory: &Path) -> Self {
        Self::with_steps(source, directory, Steps::default())
    }

    pub(super) fn with_steps(source: Cluster, directory: &Path, steps: Steps) -> Self {
        let home = Scratch::inside(directory);
        Self { source, home, backups: Vec::new(), expected: OnceLock::new(), steps }
    }

    /// The server that is being backed up. Judge the chain before changing it again.
    pub fn source(&self) -> &Cluster {
        &self.source
    }

    /// Goes on with another server, such as a promoted standby.
    pub fn replace_source(&mut self, source: Cluster) {
        self.source = source;
    }

    /// The backups' directories, oldest first.
    pub fn backups(&self) -> &[PathBuf] {
        &self.backups
    }

    /// Has `take` add a backup, which `pg_verifybackup` must accept.
    #[track_caller]
    pub fn back_up(&mut self, take: impl FnOnce(&TakeStep)) {
        let index = self.backups.len();
        self.steps.note(format!("backup {index}"));
        let locations = self.source.sql("SELECT pg_tablespace_location(oid) FROM pg_tablespace");
        let step = TakeStep {
            index,
            source: &self.source,
            prior_manifest: self.backups.last().map(|prior| prior.join("backup_manifest")),
            directory: self.home.join(format!("backup-{index}")),
            tablespaces: (locations.lines().filter(|line| line.starts_with('/')).enumerate())
                .map(|(n, from)| (from.into(), self.home.join(format!("backup-{index}-space-{n}"))))
                .collect(),
        };
        take(&step);
        self.source.postgres().verify_backup(&step.directory).unwrap_or_else(|why| panic!("{why}"));
        let label = fs::read_to_string(step.directory.join("backup_label")).expect("a label");
        assert_eq!(label.contains("INCREMENTAL FROM LSN"), index > 0, "{label}");
        self.backups.push(step.directory);
        self.expected.take();
    }

    /// Has `combine` put the chain together somewhere in `directory`, and panics unless the result
    ///
    /// - has the files that `pg_combinebackup` makes when given one incremental at a time,
    /// - passes `pg_verifybackup`,
    /// - boots, and has the source's [`Contents`] and relation lengths.
    ///
    /// Booting changes the result, so one that is hard linked to the backups must be the last.
    #[track_caller]
    pub fn assert_combines(&self, directory: &Path, combine: impl FnOnce(&CombineStep)) {
        let expected = self.expected.get_or_init(|| self.work_out_expected());
        let home = Scratch::inside(directory);
        let step = CombineStep::new(self.backups.clone(), home.path());
        combine(&step);
        files::assert_same_files(&expected.files, &step.output);
        let postgres = self.source.postgres();
        postgres.verify_backup(&step.output).unwrap_or_else(|why| panic!("{why}"));
        expected.contents.assert_restored_in(&postgres.boot(&step.output));
    }

    fn work_out_expected(&self) -> Expected {
        let (mut files, mut home) = (self.backups[0].clone(), None);
        for incremental in &self.backups[1..] {
            let next = Scratch::new();
            let step = CombineStep::new(vec![files, incremental.clone()], next.path());
            self.source
                .postgres()
                .command("pg_combinebackup")
                .arg("-N")
                .args(step.arguments())
                .run();
            (files, home) = (step.output, Some(next));
        }
        // Older servers leave cleared bits of the visibility map out of incremental backups.
        let version: u32 = self.source.sql("SHOW server_version_num").parse().expect("a version");
        let sound_visibility_maps = matches!(version, 170_011..180_000 | 180_006..);
        let rules = Rules { same_lengths: true, sound_visibility_maps };
        Expected { files, contents: Contents::with_rules(&self.source, rules), _home: home }
    }
}
