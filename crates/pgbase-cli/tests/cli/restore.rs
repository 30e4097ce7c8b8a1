//! `pgbase combine` straight from a real server's tar backups.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_format::manifest::{self, FileEntry};
use pgbase_testkit::{Cluster, History, Postgres, RunCommand, Scratch, TakeStep, Unpacked, noise};

use crate::program::{Launch, backup, pgbase};

const FLAGS: [&str; 5] = [
    "-Z none",
    "-Z zstd:1",
    "-Z server-lz4 -X fetch",
    "-Z gzip:1",
    "-Z lz4 --manifest-checksums SHA256",
];

fn take_tar(source: &Cluster, flags: &str, stock: bool) -> Command {
    let flags = format!("-Ft --no-sync {flags}");
    if !stock {
        return backup(source.port(), &flags);
    }
    let mut command = source.command("pg_basebackup");
    command.args(["-c", "fast"]).args(flags.split(' '));
    command
}

fn packed(plain: &Path) -> PathBuf {
    plain.with_extension("tar")
}

/// Takes a tar backup, and has the system's tools make of it the plain one that the judges need.
fn take_both(step: &TakeStep, flags: &str, stock: bool) {
    let mut command = take_tar(step.source, flags, stock);
    command.args(step.prior_manifest.iter().flat_map(|path| [Path::new("-i"), path]));
    command.arg("-D").arg(packed(&step.directory)).run();

    let unpacked = Unpacked::new(packed(&step.directory));
    fs::rename(unpacked.data_dir(), &step.directory).unwrap();
    let map = step.directory.join("tablespace_map");
    for line in fs::read_to_string(&map).unwrap().lines() {
        let (oid, location) = line.split_once(' ').unwrap();
        let (_, place) = step.tablespaces.iter().find(|it| it.0 == Path::new(location)).unwrap();
        let link = step.directory.join("pg_tblspc").join(oid);
        fs::rename(link.read_link().unwrap(), place).unwrap();
        fs::remove_file(&link).unwrap();
        symlink(place, link).unwrap();
    }
    fs::remove_file(map).unwrap();

    let (path, mut files) = (step.directory.join("backup_manifest"), Vec::<FileEntry>::new());
    let summary = manifest::read(File::open(&path).unwrap(), |file| {
        files.extend((file.path() != b"tablespace_map").then(|| file.clone()));
        Ok::<_, pgbase_format::Error>(())
    });
    let summary = summary.unwrap();
    let mut writer = manifest::Writer::new(Vec::new(), summary.system_identifier());
    files.iter().for_each(|file| writer.add(file).unwrap());
    fs::write(path, writer.finish(summary.wal_ranges()).unwrap()).unwrap();
}

fn play(major: u32, seeds: std::ops::Range<u64>) {
    let Some(postgres) = Postgres::version(major) else { return };
    for seed in History::seeds(seeds) {
        let (scratch, dice) = (Scratch::new(), noise(seed, 5));
        let chain = History::new(&postgres, seed).run(scratch.path(), |step| {
            let flags = FLAGS[(seed as usize + step.index) % FLAGS.len()];
            take_both(step, flags, dice[step.index].is_multiple_of(2));
        });
        // Which backups are given as archives: all, and every other one both ways.
        for (tar, flags) in [(0b11111, ""), (0b01010, "--manifest-checksums SHA256"), (0b10101, "")]
        {
            chain.assert_combines(scratch.path(), |step| {
                let mut command = pgbase(&format!("combine -N {flags}"));
                for (index, input) in step.inputs.iter().enumerate() {
                    command.arg(if tar >> index & 1 == 1 { packed(input) } else { input.clone() });
                }
                for (old, new) in &step.tablespaces {
                    let oid = new.file_name().unwrap().to_str().unwrap();
                    let old = match tar >> (step.inputs.len() - 1) & 1 {
                        1 => chain.source().sql(&format!("SELECT pg_tablespace_location({oid})")),
                        _ => old.display().to_string(),
                    };
                    command.arg(format!("-T{old}={}", new.display()));
                }
                command.arg("-o").arg(&step.output).succeeds();
                pgbase("verify").arg(&step.output).succeeds();
            });
        }
    }
}

#[test]
fn random_histories_on_17() {
    play(17, 5..6);
}

#[test]
fn random_histories_on_18() {
    play(18, 0..1);
}

#[test]
fn a_lone_full_backup_is_restored_beside_its_running_source() {
    for (major, flags) in [(13, "-z"), (16, "-X fetch"), (18, "-Z server-zstd")] {
        let Some(postgres) = Postgres::version(major) else { continue };
        let builder = postgres.cluster().initdb_arg("--wal-segsize=1");
        let builder =
            if major >= 16 { builder.setting("allow_in_place_tablespaces", "on") } else { builder };
        let source = builder.initdb_arg("--allow-group-access").start();
        let (space, scratch) = (source.create_tablespace("space"), Scratch::new());
        source.create_noise_table("far", "space", 600);
        if major >= 16 {
            source.sql("CREATE TABLESPACE inside LOCATION ''");
            source.create_noise_table("near", "inside", 50);
        }
        take_tar(&source, flags, true).arg("-D").arg(scratch.join("backup")).run();
        let restore = |mapped_to: Option<&Path>| {
            let mut command = pgbase("combine backup -o out");
            let mapping = mapped_to.map(|new| format!("-T{}={}", space.display(), new.display()));
            command.current_dir(scratch.path()).args(mapping);
            command
        };
        restore(None).fails_naming(&[space.to_str().unwrap(), "mapping"]);
        restore(Some(&space)).fails_naming(&[space.to_str().unwrap(), "not empty"]);
        restore(Some(&scratch.join("space")))
            .arg("--link")
            .fails_naming(&["tar backup", "linking"]);
        assert_eq!(restore(Some(&scratch.join("space"))).succeeds(), "");

        let out = scratch.join("out");
        assert!(!out.join("tablespace_map").exists());
        assert_eq!(out.join("PG_VERSION").metadata().unwrap().mode() & 0o777, 0o640);
        postgres.verify_backup(&out).unwrap();
        let (copy, digest) = (postgres.boot(&out), source.table_digest("far"));
        assert_eq!(copy.table_digest("far"), digest);
        if major >= 16 {
            assert_eq!(copy.table_digest("near"), source.table_digest("near"));
        }
        copy.sql("DROP TABLE far");
        copy.sql("CHECKPOINT");
        assert_eq!(source.table_digest("far"), digest);
    }
}
