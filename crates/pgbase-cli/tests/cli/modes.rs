//! Nothing is ever more readable than its source, not even for a moment.
//!
//! Under a umask of 0 a file has just the modes that system calls ask for, and `strace` shows those.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{
    Cluster, Postgres, RunCommand, Scratch, clean_command, give_to_server, require_program,
};

use crate::fixtures::roomy;

struct Fixture {
    cluster: Cluster,
    tablespace: PathBuf,
    strace: PathBuf,
    scratch: Scratch,
    /// All that the cluster allows.
    allowed: u32,
}

impl Fixture {
    fn new(allowed: u32) -> Option<Self> {
        let (postgres, strace) = (Postgres::at_least(17)?, require_program("strace", "strace")?);
        let builder = roomy(&postgres).setting("summarize_wal", "on");
        let cluster = if allowed == 0o750 { builder.initdb_arg("-g") } else { builder }.start();
        let tablespace = cluster.create_tablespace("space");
        Some(Self { cluster, tablespace, strace, scratch: Scratch::new(), allowed })
    }

    /// Runs the program in the scratch directory. Whatever has `secret` in its path must be private.
    #[track_caller]
    fn run(&self, arguments: &str) {
        let calls = "trace=/^(creat|open|openat|mkdir|mkdirat|chmod|fchmod|fchmodat2?)$";
        clean_command("sh")
            .args(["-c", r#"umask 0; exec "$@" > stdout"#, "sh"])
            .arg(&self.strace)
            .args(["-fqqy", "--seccomp-bpf", "-o", "trace", "-e", calls])
            .arg(env!("CARGO_BIN_EXE_pgbase"))
            .args(arguments.split_whitespace())
            .current_dir(self.scratch.path())
            .run();
        let trace = fs::read_to_string(self.scratch.join("trace")).unwrap();
        let calls: Vec<_> = trace.lines().filter_map(|call| Some((call, mode_in(call)?))).collect();
        assert!(!calls.is_empty(), "{arguments} made nothing");
        for (call, mode) in calls {
            let allowed = if call.contains("secret") { 0o700 } else { self.allowed };
            assert_eq!(mode & 0o777 & !allowed, 0, "{arguments}: {call}");
        }
    }

    fn server(&self) -> String {
        format!("-h 127.0.0.1 -p {} -U postgres", self.cluster.port())
    }

    #[track_caller]
    fn backup(&self, flags: &str) {
        self.run(&format!("backup -N -c fast {} {flags}", self.server()));
    }

    fn local(&self) -> String {
        format!("--source-dir {}", self.cluster.data_dir().display())
    }

    fn mapping(&self, old: impl AsRef<Path>, new: &str) -> String {
        format!("-T {}={}", self.scratch.join(old).display(), self.scratch.join(new).display())
    }

    /// Adds a private directory, a private file, and a private table.
    fn add_secrets(&self, number: u32) -> [String; 3] {
        let (directory, file) = (format!("secret{number}"), format!("secret{number}.key"));
        fs::create_dir(self.cluster.data_dir().join(&directory)).unwrap();
        give_to_server(self.cluster.data_dir().join(&directory));
        self.cluster.write_file(&file, "key");
        self.cluster.sql(&format!("CREATE TABLE t{number} AS SELECT generate_series(1, 9000)"));
        let table = self.cluster.sql(&format!("SELECT pg_relation_filepath('t{number}')"));
        for (name, mode) in [(&directory, 0o700), (&file, 0o600), (&table, 0o600)] {
            set_mode(&self.cluster.data_dir().join(name), mode);
        }
        [directory, file, table]
    }

    fn mode_of(&self, path: impl AsRef<Path>) -> u32 {
        self.scratch.join(path).metadata().unwrap().permissions().mode() & 0o777
    }
}

/// The mode that a traced call ends with, if it has one.
fn mode_in(call: &str) -> Option<u32> {
    let digits = call.rsplit_once(", 0")?.1.split([')', ' ']).next()?;
    u32::from_str_radix(digits, 8).ok()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn every_command_keeps_within(allowed: u32) -> Option<Fixture> {
    let fixture = Fixture::new(allowed)?;
    let (local, space) = (fixture.local(), &fixture.tablespace);
    fixture.cluster.sql("SELECT pg_create_physical_replication_slot('archive', true)");
    let end = fixture.cluster.sql("SELECT pg_switch_wal()");
    let mut secrets = fixture.add_secrets(1).to_vec();
    fixture.backup(&format!("-R -D full {}", fixture.mapping(space, "new/parents/space")));
    let wal = fixture.scratch.join("new/wal");
    let mapping = fixture.mapping(space, "local_space");
    fixture.backup(&format!("{local} -D new/local --waldir {} {mapping}", wal.display()));
    fixture.backup("-Ft -D new/tar");
    let mapping = fixture.mapping(space, "newer/space");
    fixture.run(&format!("extract -N new/tar/base.tar -C newer/extracted {mapping}"));

    secrets.extend(fixture.add_secrets(2));
    fixture.cluster.sql("INSERT INTO t1 VALUES (0)");
    let late = fixture.cluster.create_tablespace("late");
    let both = |old: [&Path; 2], new: &str| {
        fixture.mapping(old[0], &format!("{new}_1/a"))
            + " "
            + &fixture.mapping(old[1], &format!("{new}_2/a"))
    };
    fixture.backup(&format!("-i full/backup_manifest -D next {}", both([space, &late], "next")));
    fixture.backup(&format!("{local} -Ft -i full/backup_manifest -D next_tar"));
    // As a directory is that was made by hand.
    set_mode(&fixture.scratch.join("next"), 0o755);
    set_mode(&fixture.scratch.join("full"), 0o755);
    let mapped = ["next_1/a", "next_2/a"].map(Path::new);
    fixture.run(&format!("combine -N full next -o a/out {}", both(mapped, "a")));
    fixture.run(&format!("combine -N full next_tar -o b/out {}", both([space, &late], "b")));
    fixture.run(&format!("combine -N --in-place full next {}", both(mapped, "c")));
    for output in ["a/out", "b/out", "full"].map(Path::new) {
        assert_eq!(fixture.mode_of(output.join("base")), allowed, "{output:?}");
        assert_eq!(fixture.mode_of(output.join("backup_label")), allowed & 0o640, "{output:?}");
        for secret in secrets.iter().map(|secret| output.join(secret)) {
            assert_eq!(fixture.mode_of(&secret) & 0o077, 0, "{secret:?}");
        }
    }

    fs::create_dir(fixture.scratch.join("archive")).unwrap();
    fixture.run(&format!("receivewal -n -D archive -S archive -E {end} {}", fixture.server()));
    for tablespace in ["space", "late"] {
        fixture.cluster.sql(&format!("DROP TABLESPACE {tablespace}"));
    }
    fixture.backup("-Ft -D - --spool-dir .");
    Some(fixture)
}

#[test]
fn a_private_cluster() {
    every_command_keeps_within(0o700);
}

#[test]
fn a_cluster_that_its_group_can_read_until_its_directory_is_closed() {
    let Some(mut fixture) = every_command_keeps_within(0o750) else { return };
    fixture.cluster.stop();
    set_mode(fixture.cluster.data_dir(), 0o700);
    fixture.cluster.start();
    fixture.allowed = 0o700;
    fixture.backup(&format!("{} -Ft -D closed", fixture.local()));
    fixture.run("combine -N closed -o restored");
    let open =
        Command::new("find").arg(fixture.scratch.join("restored")).args(["-perm", "/077"]).run();
    assert_eq!(open, "");
}
