//! Rolling a full backup forward on ext4, from a cold cache, synced.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use pgbase_format::IncrementalHeader;

use super::Setup;
use super::fixture::{BLOCK, Fixture, SEGMENT};
use super::volume::Volume;
use crate::case::{Case, Contender, Plan};
use crate::{Result, disk};

pub const CASE: Case = Case {
    name: "in-place",
    about: "Combine in place on ext4, scattered changes, cold cache, CRC-32C, synced",
    plan: |bench| {
        let setup = Setup::new(bench, Volume::new(bench, "ext4")?, Fixture::on)?;
        let copy = setup.volume.path().join(format!("in-place-scale-{}", bench.scale()));
        let mut command = bench.pgbase("combine");
        command.args(["--in-place", "--no-check"]).arg(&copy).arg(setup.fixture.incremental());
        let (Setup { fixture, volume, .. }, result) = (setup.clone(), copy.clone());
        let ours = Contender::new("`pgbase combine --in-place --no-check`", command)
            .writing_to(setup.volume.output())
            .before(move || {
                roll_back(&copy, &fixture.full(), &fixture.incremental())?;
                disk::settle(volume.path())?;
                disk::evict(&copy)?;
                disk::evict(&fixture.incremental())
            })
            .verify(move || Ok(bench.postgres.verify_backup(&result)?));
        let bytes = disk::size(&setup.fixture.full())?;
        Ok(Plan { bytes, ours, peer: setup.stock("--copy"), others: Vec::new() })
    },
};

/// Makes `copy` the same as `full`, of which it is absent or a copy that `incremental` has been
/// applied to. A block that was missed would spoil the derived checksum, and so fail verification.
fn roll_back(copy: &Path, full: &Path, incremental: &Path) -> Result<()> {
    fs::create_dir_all(copy)?;
    fs::set_permissions(copy, full.metadata()?.permissions())?;
    for entry in fs::read_dir(copy)? {
        let entry = entry?;
        if !full.join(entry.file_name()).exists() {
            disk::remove(&entry.path())?;
        }
    }
    for entry in fs::read_dir(full)? {
        let name = entry?.file_name();
        let (to, from) = (copy.join(&name), full.join(&name));
        let changes = format!("{}{}", IncrementalHeader::NAME_PREFIX, name.display());
        if from.is_dir() {
            roll_back(&to, &from, &incremental.join(name))?;
        } else if !restore_blocks(&to, &from, &incremental.join(changes))? {
            fs::copy(from, to)?;
        }
    }
    Ok(())
}

/// Puts back the blocks that `changes` holds, and says whether that is enough.
fn restore_blocks(to: &Path, from: &Path, changes: &Path) -> Result<bool> {
    let (Ok(bytes), Ok(to)) = (fs::read(changes), File::options().write(true).open(to)) else {
        return Ok(false);
    };
    let header = IncrementalHeader::parse(&bytes, BLOCK as u32, SEGMENT)?;
    let (from, mut block) = (File::open(from)?, [0; BLOCK as usize]);
    let size = from.metadata()?.len();
    if size > to.metadata()?.len().min(u64::from(header.truncation_length()) * BLOCK) {
        return Ok(false);
    }
    to.set_len(size)?;
    for offset in header.blocks().iter().map(|&number| u64::from(number) * BLOCK) {
        if offset < size {
            from.read_exact_at(&mut block, offset)?;
            to.write_all_at(&block, offset)?;
        }
    }
    Ok(true)
}
