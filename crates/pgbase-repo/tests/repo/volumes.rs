//! Files of awkward sizes and numbers come back from their volumes, with the index or without.

use std::process::Command;

use pgbase_repo::Settings;
use pgbase_storage::Storage;
use pgbase_testkit::{RunCommand, Scratch, noise, require_program};

use crate::made_up::MadeUp;
use crate::support::*;

const FRAME: u64 = 4 << 20;

#[test]
fn files_around_a_frames_size_come_back_in_every_codec() {
    let sizes = [0, 1, 512, FRAME - 5120, 0, FRAME - 512, FRAME, FRAME + 1, 2 * FRAME - 1, 513];
    let mut files: Vec<_> =
        sizes.iter().zip(0..).map(|(size, n)| (format!("base/{n}"), *size)).collect();
    files.push((format!("base/{}", "long".repeat(50)), 9));
    let pattern = noise(1, 1021).repeat(50);
    let expected =
        |size: u64| pattern.repeat(size as usize / pattern.len() + 1)[..size as usize].to_vec();
    for (codec, threads) in [("zstd", 1), ("lz4", 3), ("gzip", 6), ("cat", 1)] {
        let Some(program) = require_program(codec, codec) else { return };
        let (storage, repository) = in_memory(Settings::new().with_compression(codec.parse().ok()));
        let source = MadeUp { files: files.clone(), pattern: pattern.clone(), threads };
        let id = source.back_up(&repository).unwrap();
        let record = repository.record(&id, &never()).unwrap();

        let scratch = Scratch::new();
        for volume in record.objects.iter().filter(|object| object.archive.is_some()) {
            let path = scratch.join(&volume.name);
            std::fs::write(&path, get(&*storage, &format!("backups/{id}/{}", volume.name)))
                .unwrap();
            let mut tar = Command::new("tar");
            if codec != "cat" {
                tar.arg("-I").arg(&program);
            }
            tar.arg("-xf").arg(path).current_dir(scratch.path()).run();
        }
        let indexed = repository.stored(&record).open(&never()).unwrap();
        indexed.read_file("base/1", std::io::sink()).unwrap();
        storage.delete(&format!("backups/{id}/index"), &never()).unwrap();
        let rebuilt = repository.stored(&record).open(&never()).unwrap();
        for (path, size) in &files {
            assert!(
                std::fs::read(scratch.join(path)).unwrap() == expected(*size),
                "{codec}: {path}"
            );
            for reader in [&indexed, &rebuilt] {
                let mut bytes = Vec::new();
                reader.read_file(path, &mut bytes).unwrap();
                assert!(bytes == expected(*size), "{codec}: {path}");
            }
        }
    }
}

#[test]
fn a_volume_ends_after_a_gibibyte_or_very_many_files() {
    let large = (0..2).map(|number| (format!("base/{number}"), 520 << 20));
    let large = large.chain([("base/last".into(), 5)]).collect();
    // Their index is too large for a reader to keep in memory.
    let many = (0..30_000).map(|number| (format!("base/{number:0>240}"), 5)).collect::<Vec<_>>();
    for (files, volumes) in [(large, 2), (many, 3)] {
        let (_, repository) = in_memory(Settings::new());
        let last = files.last().unwrap().0.clone();
        let id =
            MadeUp { files, pattern: vec![7; 1 << 20], threads: 1 }.back_up(&repository).unwrap();
        let record = repository.record(&id, &never()).unwrap();
        assert_eq!(record.objects.iter().filter(|it| it.archive.is_some()).count(), volumes);
        let mut bytes = Vec::new();
        repository.stored(&record).open(&never()).unwrap().read_file(last, &mut bytes).unwrap();
        assert_eq!(bytes, [7; 5]);
    }
}

#[test]
fn a_name_that_leads_outside_is_refused() {
    let (storage, repository) = in_memory(Settings::new());
    for path in ["/etc/passwd", "base/../../x"] {
        let source = MadeUp { files: vec![(path.into(), 1)], pattern: vec![0], threads: 1 };
        let error = source.back_up(&repository).unwrap_err();
        assert!(error.to_string().contains("leads outside"), "{error}");
        assert!(names(&*storage, "backups/").is_empty());
    }
}
