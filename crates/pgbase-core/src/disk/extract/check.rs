//! Compares what was extracted with a manifest, which may come after it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{CancelToken, Error, Member, MemberKind, MemberSink, Result, send_bytes};
use pgbase_format::ControlFile;
use pgbase_format::manifest::ChecksumAlgorithm;

use super::links::Link;
use super::manifest::{Manifest, is_standby_file};
use super::wal::Segments;
use crate::check::{RecordedFiles, Recorder};
use crate::names::as_path;
use crate::{Archive, CheckError, lock, names};

/// A started server writes this file, and no backup has it.
const SERVER_OPTIONS: &str = "postmaster.opts";
const TELLING_FILES: [&str; 6] = [
    names::MANIFEST,
    names::LABEL,
    names::VERSION_FILE,
    names::CONTROL_FILE,
    names::STANDBY_SIGNAL,
    SERVER_OPTIONS,
];

/// Where the archive's files are now.
pub(super) struct Output<'a> {
    pub root: &'a Path,
    pub links: &'a BTreeMap<PathBuf, Link>,
    /// The control file's temporary name.
    pub control_file: Option<&'a str>,
    /// The contents of a `tablespace_map` that was not written.
    pub map: Option<&'a [u8]>,
}

impl Output<'_> {
    /// The control file, if the archive had one of a version that is known here.
    fn read_control_file(&self) -> Result<Option<ControlFile>> {
        let Some(path) = self.control_file.map(|name| self.root.join(name)) else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(ControlFile::SIZE as u64).read_to_end(&mut bytes))
            .map_err(|cause| Error::file("read", path, cause))?;
        Ok(ControlFile::parse(&bytes).ok())
    }
}

pub(super) struct Check {
    part: Archive,
    files: Files,
    is_recording: bool,
    /// Those of [`TELLING_FILES`] that passed.
    seen: BTreeSet<&'static str>,
    /// These are recorded once it is known how much of them the manifest covers.
    standby_files: Vec<Member>,
    /// The directories in `pg_tblspc` that the archive has files in.
    tablespaces: BTreeSet<PathBuf>,
    segments: Segments,
}

impl Check {
    /// Without a `given` manifest, this takes the checksum that nearly all manifests have.
    pub fn new(part: Archive, given: Option<&Manifest>) -> Self {
        let algorithm = given.map_or(ChecksumAlgorithm::Crc32c, |manifest| manifest.algorithm);
        Self {
            part,
            files: Files::new(part, algorithm),
            is_recording: false,
            seen: BTreeSet::new(),
            standby_files: Vec::new(),
            tablespaces: BTreeSet::new(),
            segments: Segments::new(part),
        }
    }

    pub fn begin(&mut self, member: &Member) -> Result<()> {
        self.is_recording = false;
        let path = member.path();
        if member.kind() != MemberKind::File || self.segments.take(member) {
            return Ok(());
        }
        if self.part == Archive::Base {
            self.seen.extend(TELLING_FILES.into_iter().find(|name| name.as_bytes() == path));
            self.tablespaces.extend(tablespace_of(path).map(PathBuf::from));
            if is_standby_file(path) {
                self.standby_files.push(member.clone());
            }
            if is_standby_file(path) || path == names::MANIFEST.as_bytes() {
                return Ok(());
            }
        }
        self.is_recording = true;
        self.files.recorder.begin(member)
    }

    pub fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if self.is_recording { self.files.recorder.data(bytes) } else { Ok(()) }
    }

    pub fn end(&mut self) -> Result<()> {
        if self.is_recording { self.files.recorder.end() } else { Ok(()) }
    }

    /// Whether a manifest in the archive describes it. It does not in an archive of a tar backup's
    /// directory, nor in one of a cluster that has run since it was restored.
    pub fn is_of_a_backup(&self) -> bool {
        let has = |name| self.seen.contains(name);
        let is_cluster = has(names::VERSION_FILE) || has(names::CONTROL_FILE);
        has(names::LABEL) || (is_cluster && !has(SERVER_OPTIONS))
    }

    pub fn conclude(
        mut self,
        manifest: &Manifest,
        output: &Output<'_>,
        cancel: &CancelToken,
    ) -> Result<()> {
        if manifest.algorithm != lock(&self.files.recorded).algorithm() {
            let again = Files::new(self.part, manifest.algorithm);
            let first = std::mem::replace(&mut self.files, again);
            for entry in lock(&first.recorded).entries() {
                cancel.check()?;
                self.files.read_back(entry.path(), entry.size(), output)?;
            }
        }
        self.record_standby_files(manifest, output)?;
        for (path, _) in output.links.iter().filter(|(_, link)| link.is_filled()) {
            self.files.read_tree(path, output, cancel)?;
            self.tablespaces.insert(path.clone());
        }
        self.compare(manifest, output).map_err(|error| blame_location(error, output))?;
        let segment_size = output.read_control_file()?.map(|control| control.wal_segment_size());
        self.segments.check(&manifest.summary, segment_size, output.root, cancel)
    }

    /// `pg_basebackup -R` adds the signal file and appends to the settings, but not to the manifest.
    fn record_standby_files(&mut self, manifest: &Manifest, output: &Output<'_>) -> Result<()> {
        let is_standby = self.seen.contains(names::STANDBY_SIGNAL);
        for member in &self.standby_files {
            let listed = manifest.standby_files.iter().find(|it| it.path() == member.path());
            let size = match (is_standby, listed) {
                (false, _) => member.size(),
                (true, Some(listed)) => listed.size().min(member.size()),
                (true, None) => continue,
            };
            self.files.read_back(member.path(), size, output)?;
        }
        Ok(())
    }

    fn compare(&self, manifest: &Manifest, output: &Output<'_>) -> Result<(), CheckError> {
        let prefix = self.part.path_prefix();
        // An archive that holds its own manifest is all there is, but for what its links lead to.
        let is_whole = self.seen.contains(names::MANIFEST);
        let is_expected = |path: &[u8]| match tablespace_of(path) {
            Some(tablespace) if self.part == Archive::Base => {
                self.tablespaces.contains(tablespace)
                    || (is_whole && !output.links.contains_key(tablespace))
            }
            _ => path.starts_with(prefix.as_bytes()),
        };
        lock(&self.files.recorded).compare(manifest.as_it_came().reader(), is_expected).map(drop)
    }
}

/// The entry of `pg_tblspc` that `path` lies below.
fn tablespace_of(path: &[u8]) -> Option<&Path> {
    let rest = names::below(names::TABLESPACE_DIRECTORY, path)?;
    let name_length = rest.iter().position(|&byte| byte == b'/')?;
    Some(as_path(&path[..path.len() - rest.len() + name_length]))
}

/// What lay in a tablespace's new location did not come from this archive, so that is not damaged.
fn blame_location(error: CheckError, output: &Output<'_>) -> Error {
    let (CheckError::Missing { path }
    | CheckError::Extra { path }
    | CheckError::Size { path, .. }
    | CheckError::Checksum { path, .. }) = &error
    else {
        return error.into();
    };
    let link = output.links.iter().find(|(link, _)| path.starts_with(link));
    match link.map(|(_, link)| link.require_empty()) {
        Some(Err(refusal)) => refusal.into(),
        _ => error.into(),
    }
}

/// The recorded files, and the sink that records them.
struct Files {
    recorded: Arc<Mutex<RecordedFiles>>,
    recorder: Recorder,
}

impl Files {
    fn new(part: Archive, algorithm: ChecksumAlgorithm) -> Self {
        let recorded = Arc::new(Mutex::new(RecordedFiles::new(algorithm)));
        Self { recorder: Recorder::new(&recorded, part), recorded }
    }

    /// Records the first `size` bytes of the file at `path` of a base archive's output.
    fn read_back(&mut self, path: &[u8], size: u64, output: &Output<'_>) -> Result<()> {
        let member = Member::file(path, size);
        let stored = match (output.map, output.control_file) {
            (Some(map), _) if path == names::TABLESPACE_MAP.as_bytes() => {
                return send_bytes(&mut self.recorder, &member, map);
            }
            (_, Some(temporary)) if path == names::CONTROL_FILE.as_bytes() => Path::new(temporary),
            _ => as_path(path),
        };
        let stored = output.root.join(stored);
        let file = File::open(&stored).map_err(|cause| Error::file("open", stored, cause))?;
        self.recorder.begin(&member)?;
        self.recorder.data_from(&file, 0..size)?;
        self.recorder.end()
    }

    /// Records the files behind the link at `top` of the output.
    fn read_tree(&mut self, top: &Path, output: &Output<'_>, cancel: &CancelToken) -> Result<()> {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            let absolute = output.root.join(&directory);
            let unreadable = |cause| Error::file("read directory", &absolute, cause);
            for entry in fs::read_dir(&absolute).map_err(unreadable)? {
                cancel.check()?;
                let entry = entry.map_err(unreadable)?;
                let (path, status) =
                    (directory.join(entry.file_name()), entry.metadata().map_err(unreadable)?);
                if status.is_dir() {
                    pending.push(path);
                } else if status.is_file() {
                    self.read_back(path.as_os_str().as_encoded_bytes(), status.len(), output)?;
                } else {
                    return Err(blame_location(CheckError::Extra { path }, output));
                }
            }
        }
        Ok(())
    }
}
