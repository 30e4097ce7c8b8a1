//! Backups by reflink.

use std::process::Command;

use pgbase_core::Backup;
use pgbase_local::LocalError;
use pgbase_testkit::{FileSystem, Mount, Postgres, Run, Scratch, require_program};

use crate::live::{assert_sound, under_churn};
use crate::{damage, directory, file_of, small, source};

#[test]
fn clones_share_blocks_and_are_checked() {
    let (Some(postgres), Some(xfs)) = (Postgres::newest(), Mount::new(FileSystem::Xfs, 1024))
    else {
        return;
    };
    let Some(filefrag) = require_program("filefrag", "e2fsprogs") else { return };
    let home = Scratch::inside(xfs.path());
    let server = small(&postgres).data_dir(home.join("source")).start();
    server.pgbench_init(1);
    server.create_noise_table("noise", "pg_default", 1000);
    let clone_to = |path: &_| Backup::new(source(&server).clone_files(true), directory(path, &[]));

    let data = home.join("data");
    let report = under_churn(&server, || clone_to(&data).run().unwrap());
    assert!(report.backup_mode_time().is_some());
    let noise = file_of(&server, "noise");
    let cloned = data.join(noise.strip_prefix(server.data_dir()).unwrap());
    assert!(Command::new(filefrag).arg("-v").arg(cloned).run().contains("shared"));
    let manifest = std::fs::read_to_string(data.join("backup_manifest")).unwrap();
    assert_eq!(manifest.matches("\"Path\"").count(), manifest.matches("CRC32C").count());
    postgres.verify_backup(&data).unwrap();
    assert_sound(&postgres.boot(&data));

    let (failed, elsewhere) = (home.join("failed"), Scratch::new());
    let error = clone_to(&elsewhere.join("data")).run().unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(LocalError::Clone { .. })), "{error}");
    let error = clone_to(&failed).stage(|_, next| Ok(next)).run().unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(LocalError::Refused(_))), "{error}");
    server.sql("CHECKPOINT");
    damage(&server, "noise", 9);
    let error = clone_to(&failed).manifest(None).run().unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(LocalError::PageChecksum { block: 9, .. })),
        "{error}"
    );
    assert!(!failed.exists());
}
