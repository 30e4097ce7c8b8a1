//! Writes an archive's members, and holds back those that make the output a cluster or a backup.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{
    CancelToken, Error, Extractor, Member, MemberKind, MemberSink, Result, TarParser, read_range,
    send_bytes,
};

use super::check::{Check, Output};
use super::links::{Link, Links};
use super::manifest::Manifest;
use crate::disk::{HeldControlFile, StagedDirectory};
use crate::driver::spool::{self, Spool, SpoolWriter};
use crate::{Context, lock, names};

const MAP_LIMIT: u64 = 16 << 20;

/// Where the current member goes.
enum Route {
    Disk,
    ControlFile,
    Manifest,
    Map,
    Nowhere,
}

pub(super) struct Unpacker {
    extractor: Extractor,
    staged: Arc<StagedDirectory>,
    links: Links,
    check: Option<Check>,
    route: Route,
    control_file: Option<HeldControlFile>,
    manifest: Option<(Member, SpoolWriter)>,
    map: Option<(Member, Vec<u8>)>,
}

/// An output that is written, but for its final names.
pub(super) struct Unpacked {
    check: Option<(Check, Manifest)>,
    links: BTreeMap<PathBuf, Link>,
    control_file: Option<String>,
    map: Option<Vec<u8>>,
}

impl Unpacker {
    pub fn new(
        extractor: Extractor,
        staged: Arc<StagedDirectory>,
        links: Links,
        check: Option<Check>,
    ) -> Self {
        let (route, control_file, manifest, map) = (Route::Nowhere, None, None, None);
        Self { extractor, staged, links, check, route, control_file, manifest, map }
    }

    /// Takes all members of `archive`.
    pub fn unpack(self, archive: impl Read, cancel: &CancelToken) -> Result<Self> {
        let shared = Arc::new(Mutex::new(self));
        let parser = TarParser::new(Box::new(Borrowed(Arc::clone(&shared)))).cancel_token(cancel);
        let mut chain = parser.compressed_with_any();
        astreamer::pump(archive, &mut *chain, cancel)?;
        chain.finish()?;
        let unpacker = Arc::into_inner(shared).and_then(|it| it.into_inner().ok());
        unpacker.ok_or_else(|| Error::other("the archive's decoder outlived it"))
    }

    fn begin(&mut self, member: &Member) -> Result<()> {
        let is = |name: &str| member.path() == name.as_bytes();
        let refusal = |kind| Err(Error::file("create", member.as_path(), kind));
        let is_file = member.kind() == MemberKind::File;
        self.route = if is(names::CONTROL_FILE) {
            HeldControlFile::begin(&mut self.control_file, member)?;
            Route::ControlFile
        } else if is(names::MANIFEST) && is_file {
            if self.manifest.replace((member.clone(), SpoolWriter::new())).is_some() {
                return refusal(ErrorKind::AlreadyExists);
            }
            Route::Manifest
        } else if is(names::TABLESPACE_MAP) && (member.size() > 0 || !is_file) {
            if !is_file || member.size() > MAP_LIMIT {
                let cause = io::Error::other("it is not a regular file of at most 16 MiB");
                return Err(Error::file("read", member.as_path(), cause));
            }
            if self.map.replace((member.clone(), Vec::new())).is_some() {
                return refusal(ErrorKind::AlreadyExists);
            }
            Route::Map
        } else if self.links.take_member(member)? {
            Route::Nowhere
        } else {
            self.staged.own(self.staged.root(), member.as_path());
            self.extractor.begin(member)?;
            Route::Disk
        };
        self.check.as_mut().map_or(Ok(()), |check| check.begin(member))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        match (&self.route, &mut self.control_file, &mut self.manifest, &mut self.map) {
            (Route::Disk, ..) => self.extractor.data(bytes)?,
            (Route::ControlFile, Some(control_file), ..) => control_file.data(bytes)?,
            (Route::Manifest, _, Some((_, spool)), _) => {
                spool.write_all(bytes).map_err(spool::failed)?;
            }
            (Route::Map, .., Some((_, text))) => text.extend_from_slice(bytes),
            _ => {}
        }
        self.check.as_mut().map_or(Ok(()), |check| check.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        match (&self.route, &self.map) {
            (Route::Disk, _) => self.extractor.end()?,
            // A server sends its map early, so a missing mapping costs little.
            (Route::Map, Some((_, text))) => self.links.take_map(text)?,
            _ => {}
        }
        self.check.as_mut().map_or(Ok(()), Check::end)
    }

    /// Writes what was held back. A manifest in the archive goes before the `given` one.
    pub fn finish(self, given: Option<Manifest>, context: &Context) -> Result<Unpacked> {
        let Self { mut extractor, staged, links, check, control_file, manifest, map, .. } = self;
        let links = links.finish(context);
        for (path, link) in &links {
            staged.create_elsewhere(&link.location)?;
            staged.own(staged.root(), path);
            let target = link.location.as_os_str().as_encoded_bytes();
            let member = Member::symlink(path.as_os_str().as_encoded_bytes(), target);
            send_bytes(&mut extractor, &member.with_current_mtime(), &[])?;
        }

        let mut store = |member: &Member, spool: &Spool| {
            let member = member.clone().with_path(withhold(&staged, names::MANIFEST)?);
            send_spool(&mut extractor, member, spool)
        };
        let (manifest, own_member) = match manifest {
            None => (given, None),
            Some((member, spool)) if check.as_ref().is_some_and(Check::is_of_a_backup) => {
                (Some(Manifest::parse(spool.finish()?)?), Some(member))
            }
            Some((member, spool)) => {
                store(&member, &spool.finish()?)?;
                (None, None)
            }
        };
        match (&manifest, &map, &own_member) {
            (Some(manifest), Some((member, _)), _) => store(member, &manifest.without_map()?)?,
            (Some(manifest), None, Some(member)) => store(member, manifest.as_it_came())?,
            _ => {}
        }

        let mut temporary = None;
        if let Some(control_file) = control_file {
            let name = temporary.insert(withhold(&staged, names::CONTROL_FILE)?);
            control_file.send_as(name, &mut extractor)?;
        }
        Box::new(extractor).finish()?;
        let map = map.map(|(_, text)| text);
        Ok(Unpacked { check: check.zip(manifest), links, control_file: temporary, map })
    }
}

/// Gives the name under which to write `name` until commit, which must not replace a file.
fn withhold(staged: &StagedDirectory, name: &str) -> Result<String> {
    let path = staged.root().join(name);
    match path.symlink_metadata() {
        Ok(_) => Err(Error::file("create", path, ErrorKind::AlreadyExists)),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(staged.withhold(name))
        }
        Err(cause) => Err(Error::file("inspect", path, cause)),
    }
}

fn send_spool(sink: &mut dyn MemberSink, member: Member, spool: &Spool) -> Result<()> {
    sink.begin(&member.with_size(spool.length()))?;
    let mut reader = spool.reader();
    loop {
        let bytes = reader.fill_buf().map_err(spool::failed)?;
        if bytes.is_empty() {
            return sink.end();
        }
        sink.data(bytes)?;
        let length = bytes.len();
        reader.consume(length);
    }
}

impl Unpacked {
    /// Checks the files, which must have reached the disk, if there is a manifest to go by.
    pub fn check(self, root: &Path, cancel: &CancelToken) -> Result<()> {
        let Self { check, links, control_file, map } = self;
        let Some((check, manifest)) = check else {
            return Ok(links.values().try_for_each(Link::require_empty)?);
        };
        let output = Output {
            root,
            links: &links,
            control_file: control_file.as_deref(),
            map: map.as_deref(),
        };
        check.conclude(&manifest, &output, cancel)
    }
}

/// Lends the unpacker to a chain, which takes its sink for good.
struct Borrowed(Arc<Mutex<Unpacker>>);

impl MemberSink for Borrowed {
    fn begin(&mut self, member: &Member) -> Result<()> {
        lock(&self.0).begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        lock(&self.0).data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        lock(&self.0).end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
