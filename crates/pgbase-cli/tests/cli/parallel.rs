//! `--jobs` over SQL connections, with the other flags of `pgbase backup`.

use std::fs::{self, File};

use pgbase_testkit::{
    Postgres, RunCommand, S3Server, Scratch, Unpacked, clean_command, require_program,
};

use crate::encryption::Key;
use crate::fixtures::{self, NOISE_FILE};
use crate::program::{Launch, backup, pgbase};

#[test]
fn a_parallel_backup_becomes_a_standby_without_excluded_files() {
    let Some(source) = fixtures::simple() else { return };
    let scratch = Scratch::new();
    let data = scratch.join("data");
    let flags = format!("--no-sync -j 3 -R -C -S sql_slot --exclude {NOISE_FILE} -l it's -P");
    let mut command = backup(source.port(), &format!("{flags} --manifest-checksums sha256"));
    let said = command.arg("--waldir").arg(scratch.join("wal")).arg("-D").arg(&data).succeeds();
    assert!(said.contains("100%") && !said.contains("warning"), "{said}");
    source.postgres().verify_backup(&data).unwrap();
    let label = fs::read_to_string(data.join("backup_label")).unwrap();
    assert!(label.contains("LABEL: it's\n") && !data.join(NOISE_FILE).exists());
    let standby = source.postgres().boot(&data);
    standby.wait_for("SELECT slot_name = 'sql_slot' FROM pg_stat_wal_receiver");
}

#[test]
fn parallel_archives_restore() {
    let (Some(simple), Some(spaced)) = (fixtures::simple(), fixtures::with_tablespace()) else {
        return;
    };
    let (tar, piped) = (Scratch::new(), Scratch::new());
    backup(spaced.port(), "--no-sync -j 3 -Ft -Z lz4 -X fetch -D").arg(tar.path()).succeeds();
    pgbase("verify").arg(tar.path()).succeeds();
    // Over a Unix socket, whose small buffers fill up with statements in flight.
    let mut command = backup(simple.port(), "-j 1 -Ft -D - -h");
    let output = File::create(piped.join("base.tar")).unwrap();
    command.arg(simple.socket_dir()).launch_into(output).succeeds();
    for (source, archives) in [(spaced, tar), (simple, piped)] {
        let unpacked = Unpacked::new(archives.path());
        source.postgres().verify_backup(unpacked.data_dir()).unwrap();
        source.assert_restored_in(&unpacked.boot(source.postgres()));
    }
}

#[test]
fn a_parallel_backup_goes_encrypted_into_a_directory_or_a_bucket() {
    let Some((source, server)) = fixtures::with_tablespace().zip(S3Server::shared()) else {
        return;
    };
    let Some(key) = Key::new() else { return };
    let (prefix, scratch) = (server.prefix(), Scratch::new());
    for place in [prefix.url(), scratch.join("direct").display().to_string()] {
        let flags = format!("--no-sync -j 3 -Ft -Z zstd {} -D {place}", key.encrypt_to());
        backup(source.port(), &flags).envs(S3Server::variables(server.port())).succeeds();
        let mut verify = pgbase(&format!("verify {} {place}", key.identity()));
        verify.envs(S3Server::variables(server.port())).succeeds();
    }
    prefix.download(&scratch.join("downloaded"));
    let unpacked = key.unpack(&scratch.join("downloaded"));
    source.postgres().verify_backup(unpacked.data_dir()).unwrap();
    source.assert_restored_in(&unpacked.boot(source.postgres()));
}

#[test]
fn memory_follows_the_connections_and_not_the_cluster() {
    let (Some(postgres), Some(time)) = (Postgres::newest(), require_program("time", "time")) else {
        return;
    };
    let (server, scratch) = (fixtures::roomy(&postgres).start(), Scratch::new());
    File::options()
        .write(true)
        .open(server.write_file("large", ""))
        .unwrap()
        .set_len(200 << 20)
        .unwrap();
    for (jobs, flags) in [(1, "-D plain"), (8, "--delta -D plain"), (8, "-Ft -D tar")] {
        let backup = backup(server.port(), &format!("--no-sync -j {jobs} {flags}"));
        let mut command = clean_command(&time);
        command.args(["-f", "%M", "-o", "peak"]).arg(backup.get_program()).args(backup.get_args());
        command.current_dir(scratch.path()).run();
        let kibibytes: u64 =
            fs::read_to_string(scratch.join("peak")).unwrap().trim().parse().unwrap();
        assert!(kibibytes < (64 + 8 * jobs) << 10, "{kibibytes} KiB with -j {jobs} {flags}");
    }
}
