use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use astreamer::{
    Blackhole, ByteSink, CancelToken, Error, Extractor, Member, MemberSink, OpenWriter, Result,
    StdWriter, SyncMethod, sync_tree,
};
use pgbase_testkit::{RunCommand, is_root};
use tempfile::tempdir;

use crate::support::*;

#[test]
fn the_root_must_be_a_directory() {
    let top = tempdir().unwrap();
    assert_fails(Extractor::new(top.path().join("absent"), Arc::new(StdWriter)), &["absent"]);
}

#[test]
fn members_land_right_in_any_order() {
    let root = tempdir().unwrap();
    let before = mode_of(&root);
    let names = ["a/b/c/1", "a/b/2", "a/bc/3", "4", "a/b/c/5", "./a//b/c/d/6", "ab/7", "a/8"];
    let mut entries = Vec::from(names.map(|name| file(name, name)));
    entries.push(bare(Member::directory("a/b").with_mode(0o755)));
    entries.push(bare(Member::directory("./").with_mode(0)));
    feed(extractor(&root), &entries).unwrap();
    for name in names {
        assert_eq!(fs::read_to_string(root.path().join(name)).unwrap(), name);
    }
    assert_eq!(
        ["", "a", "a/b"].map(|name| mode_of(root.path().join(name))),
        [before, 0o700, 0o755]
    );
}

#[test]
fn two_extractors_fill_one_root() {
    let root = tempdir().unwrap();
    std::thread::scope(|scope| {
        for name in ["one", "two"] {
            let entries: Vec<_> = (0..200).map(|n| file(format!("{n}/sub/{name}"), name)).collect();
            let extractor = extractor(&root);
            scope.spawn(move || feed(extractor, &entries).unwrap());
        }
    });
    for n in 0..200 {
        assert_eq!(root.path().join(format!("{n}/sub")).read_dir().unwrap().count(), 2);
    }
}

#[test]
fn an_existing_file_is_kept_or_replaced() {
    let root = tempdir().unwrap();
    let contents = || fs::read(root.path().join("a")).unwrap();
    assert_fails(feed(extractor(&root), &[file("a", "first"), file("a", "2")]), &["/a", "exists"]);
    assert_eq!(contents(), b"first");
    let entries = [file("a", "2"), bare(Member::hard_link("a", "./a"))];
    feed(extractor(&root).overwrite(true), &entries).unwrap();
    assert_eq!(contents(), b"2");
}

#[test]
fn symlinks_are_mapped() {
    let root = tempdir().unwrap();
    let extractor = extractor(&root).map_symlinks(|member| match member.link_target() {
        b"/old" => Ok(b"/new".into()),
        _ => Err(Error::other("unmapped")),
    });
    let entries = [bare(Member::symlink("a", "/old")), bare(Member::symlink("b", "/other"))];
    assert_fails(feed(extractor, &entries), &["unmapped"]);
    assert_eq!(root.path().join("a").read_link().unwrap(), Path::new("/new"));
    assert!(!root.path().join("b").is_symlink());
}

#[test]
fn sizes_are_checked_and_ranges_are_copied() {
    let root = tempdir().unwrap();
    let mut extractor = extractor(&root);
    extractor.begin(&Member::file("a", 5)).unwrap();
    extractor.data(b"x").unwrap();
    extractor.data_from(&file_holding(b"012345"), 1..4).unwrap();
    assert_eq!(fs::read(root.path().join("a")).unwrap(), b"x123");
    assert_fails(extractor.end(), &["size of 5", "given 4"]);
}

/// Runs again in a child for each umask, since that belongs to the process, and never as root.
#[test]
fn modes_are_exact_under_any_umask() {
    const ROOT: &str = "ASTREAMER_TEST_ROOT";
    let Some(root) = std::env::var_os(ROOT) else {
        let top = tempdir().unwrap();
        fs::set_permissions(&top, fs::Permissions::from_mode(0o777)).unwrap();
        // The other user may not be allowed into the build directory.
        let program = top.path().join("tests");
        Command::new("install").arg(std::env::current_exe().unwrap()).arg(&program).run();
        for umask in ["000", "027", "777"] {
            let mut child = Command::new("sh");
            let script = r#"mkdir "$1" && umask "$1" && exec "$0" modes_are_exact_under_any_umask"#;
            child.args(["-c", script]).arg(&program).arg(umask).env(ROOT, umask).current_dir(&top);
            if is_root() {
                child.uid(65534).gid(65534);
            }
            assert!(child.run().contains("1 passed"));
        }
        Command::new("chmod").args(["-R", "u+rwx"]).arg(top.path()).run();
        return;
    };
    let cases = [
        (Member::directory("shared"), 0o3775, 0o3775),
        (Member::file("shared/a", 0), 0o600, 0o600),
        (Member::file("shared/b", 0), 0o666, 0o666),
        (Member::file("shared/c", 0), 0o666, 0o666),
        (Member::file("shared/setuid", 0), 0o7755, 0o755),
        (Member::directory("fixed"), 0o500, 0o500),
        (Member::directory("fixed/inner"), 0o555, 0o555),
        (Member::file("fixed/inner/a", 1), 0o400, 0o400),
        (Member::file("implied/write-only", 1), 0o200, 0o200),
    ];
    let entries = cases.clone().map(|(member, mode, _)| {
        let contents = vec![1; member.size() as usize];
        (member.with_mode(mode), contents)
    });
    feed(extractor(&root), &entries).unwrap();
    for (member, _, expected) in cases {
        assert_eq!(mode_of(Path::new(&root).join(member.as_path())), expected, "{member:?}");
    }

    let sync = || sync_tree(&root, SyncMethod::Fsync, &CancelToken::new());
    sync().unwrap();
    let closed = ["closed", "closed/inner"].map(|name| bare(Member::directory(name).with_mode(0)));
    feed(extractor(&root), &closed).unwrap();
    assert_fails(sync(), &["closed", "denied"]);
}

/// Changes each file only when it is drained.
#[derive(Default)]
struct Late(Mutex<Vec<File>>);

impl OpenWriter for Late {
    fn open(&self, file: File, _: &Path, size: Option<u64>) -> Result<Box<dyn ByteSink>> {
        assert_eq!((file.metadata().unwrap().mode() & 0o777, size), (0o600, Some(1)));
        self.0.lock().unwrap().push(file);
        Ok(Box::new(Blackhole))
    }

    fn drain(&self) -> Result<()> {
        self.0.lock().unwrap().drain(..).for_each(|file| file.set_len(1).unwrap());
        Ok(())
    }
}

#[test]
fn times_outlast_late_writes() {
    // Long paths fill more than one batch.
    let deep = vec!["d".repeat(200); 15].join("/");
    let mut entries = vec![bare(Member::directory(&*deep)), bare(Member::symlink("link", "x"))];
    entries.extend((0..400).map(|n| file(format!("{deep}/{n}"), "1")));
    for (time, (member, _)) in entries.iter_mut().enumerate() {
        *member = member.clone().with_mtime(time as i64 - 5);
    }
    for preserve in [true, false] {
        let (root, writer) = (tempdir().unwrap(), Arc::new(Late::default()));
        let extractor = Extractor::new(&root, writer.clone()).unwrap().preserve_mtime(preserve);
        feed(extractor, &entries).unwrap();
        writer.drain().unwrap();
        for (member, _) in &entries {
            let mtime = root.path().join(member.as_path()).symlink_metadata().unwrap().mtime();
            assert_eq!(mtime == member.mtime(), preserve);
        }
    }
}
