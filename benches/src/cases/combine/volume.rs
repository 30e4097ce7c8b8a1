//! A file system of a given kind, whose contents last from one run to the next.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::RunCommand;

use crate::bench::Bench;
use crate::{Result, disk};

/// The work directory if it is of the wanted kind, or else a loop device on an image in it.
pub struct Volume {
    path: PathBuf,
    is_mounted: bool,
}

impl Volume {
    pub fn new(bench: &Bench, kind: &str) -> Result<Self> {
        if mount_field("FSTYPE", bench.work_dir())? == kind {
            return Ok(Self { path: bench.work_dir().into(), is_mounted: false });
        }
        let path = bench.work_dir().join(format!("{kind}-scale-{}", bench.scale()));
        let image = path.with_extension("image");
        if !image.exists() {
            let unfinished = path.with_extension("partial");
            // Room for the chain, a copy and an output, at about 15 MiB for each unit of scale.
            File::create(&unfinished)?.set_len((1024 + 56 * u64::from(bench.scale())) << 20)?;
            Command::new(format!("mkfs.{kind}")).arg("-q").arg(&unfinished).try_run()?;
            fs::rename(unfinished, &image)?;
        }
        fs::create_dir_all(&path)?;
        // A run that was killed leaves it mounted.
        if Path::new(&mount_field("TARGET", &path)?) != path {
            Command::new("mount").args(["-o", "loop"]).arg(image).arg(&path).try_run()?;
        }
        let volume = Self { path, is_mounted: true };
        // Otherwise the image's own page cache would serve the reads that are meant to be cold.
        let device = mount_field("SOURCE", &volume.path)?;
        Command::new("losetup").args(["--direct-io=on", &device]).try_run()?;
        Ok(volume)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn output(&self) -> PathBuf {
        self.path.join("pgbase-benches.output")
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        let _ = disk::remove(&self.output());
        if self.is_mounted
            && let Err(error) = Command::new("umount").arg(&self.path).try_run()
        {
            eprintln!("warning: {error}");
        }
    }
}

fn mount_field(field: &str, path: &Path) -> Result<String> {
    Ok(Command::new("findmnt").args(["-fno", field, "-T"]).arg(path).try_run()?)
}
