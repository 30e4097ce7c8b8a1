//! No archive reaches outside the extractor's root.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use astreamer::{Error, Member, Result};

use crate::support::*;

/// Extracts into `root`, beside `outside/victim`, and checks that nothing but `root` changed.
///
/// The root already holds links to both: `old-dir`, `old-link` and `old-hard`.
fn attempt(overwrite: bool, entries: impl Fn(&str) -> Vec<Entry>) -> Result<()> {
    let top = tempfile::tempdir().unwrap();
    let [root, outside, victim] = ["root", "outside", "outside/victim"].map(|p| top.path().join(p));
    fs::create_dir(&root).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(&victim, "safe").unwrap();
    symlink(&outside, root.join("old-dir")).unwrap();
    symlink(&victim, root.join("old-link")).unwrap();
    fs::hard_link(&victim, root.join("old-hard")).unwrap();
    let state = || {
        let stat = |path: &Path| path.metadata().map(|meta| (meta.mode(), meta.mtime())).unwrap();
        let count = |path: &Path| path.read_dir().unwrap().count();
        (
            fs::read(&victim).unwrap(),
            [&*outside, &victim].map(stat),
            [top.path(), &outside].map(count),
        )
    };
    let before = state();
    let entries = parse(&archive(&entries(outside.to_str().unwrap()))).unwrap();
    let result = feed(extractor(&root).overwrite(overwrite).preserve_mtime(true), &entries);
    assert_eq!(state(), before);
    result
}

#[track_caller]
fn assert_refused(entries: impl Fn(&str) -> Vec<Entry>) {
    for overwrite in [false, true] {
        let result = attempt(overwrite, &entries);
        assert!(matches!(result, Err(Error::UnsafePath { .. })), "{result:?}");
    }
}

#[test]
fn no_kind_of_member_gets_out_by_its_path() {
    let kinds: [fn(String) -> Member; 4] = [
        |path| Member::file(path, 0),
        Member::directory,
        |path| Member::symlink(path, "x"),
        |path| Member::hard_link(path, "dir/file"),
    ];
    for kind in kinds {
        for way in ["OUT", "../outside", "dir/../../outside", "old-dir", "dir/up", "dir/up/deeper"]
        {
            assert_refused(|outside| {
                vec![
                    file("dir/file", ""),
                    bare(Member::symlink("dir/up", "../../outside")),
                    bare(kind(format!("{}/new", way.replace("OUT", outside)))),
                ]
            });
        }
    }
    assert_refused(|_| vec![bare(Member::directory(".."))]);
    assert_refused(|outside| vec![bare(Member::symlink(".", outside))]);
}

#[test]
fn a_hard_link_cannot_name_a_file_outside() {
    for target in ["OUT/victim", "../outside/victim", "old-dir/victim", "old-link", "."] {
        assert_refused(|out| vec![bare(Member::hard_link("new", target.replace("OUT", out)))]);
    }
}

#[test]
fn nothing_is_written_through_what_exists() {
    for name in ["old-dir", "old-link", "old-hard"] {
        let entries = |_: &str| vec![file(name, "changed")];
        assert_fails(attempt(false, entries), &[name, "exists"]);
        attempt(true, entries).unwrap();

        let entries = |_: &str| {
            let directory = Member::directory(name).with_mode(0o777);
            vec![bare(directory), file(format!("{name}/victim"), "changed")]
        };
        assert_fails(attempt(false, entries), &[name]);
        attempt(true, entries).unwrap();
    }
}

#[test]
fn a_late_time_or_mode_does_not_follow_a_replacement() {
    attempt(true, |_| vec![file("a", ""), bare(Member::hard_link("a", "old-hard"))]).unwrap();
    attempt(true, |out| vec![file("a", ""), bare(Member::symlink("a", out))]).unwrap();
    let swap = |out: &str| {
        vec![bare(Member::directory("a").with_mode(0o500)), bare(Member::symlink("a", out))]
    };
    assert_fails(attempt(true, swap), &["create symbolic link"]);
}
