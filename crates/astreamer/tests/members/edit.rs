use astreamer::{Append, Filter, Inject, Member, MemberSink};

use crate::support::*;

fn through<S: MemberSink>(stage: impl Fn(Box<dyn MemberSink>) -> S, input: &[Entry]) -> Vec<Entry> {
    let recorder = Recorder::default();
    feed(stage(recorder.sink()), input).unwrap();
    let record = recorder.take();
    assert!(record.finished);
    record.entries
}

#[test]
fn filter_drops_whole_members() {
    let filter = |next| Filter::new(|member| member.path() != b"b", next);
    let output = through(filter, &[file("a", "1"), file("b", "2"), file("c", "3")]);
    assert_eq!(output, [file("a", "1"), file("c", "3")]);
}

#[test]
fn inject_replaces_a_member_at_either_end() {
    let input = [file("a", "1"), file("new", "stale"), file("c", "3")];
    let last = |next| Inject::new(Member::file("./new", 0), b"fresh".into(), next);
    let first = |next| Inject::first(Member::file("new", 99), b"fresh".into(), next);
    assert_eq!(through(last, &input), [file("a", "1"), file("c", "3"), file("new", "fresh")]);
    assert_eq!(through(first, &input), [file("new", "fresh"), file("a", "1"), file("c", "3")]);
    assert_eq!(through(first, &[]), [file("new", "fresh")]);
    let directory = Inject::new(Member::directory("d"), b"1".into(), Recorder::default().sink());
    assert_fails(feed(directory, &[]), &["\"d\"", "given 1"]);
}

#[test]
fn append_extends_or_creates() {
    let append = |next| Append::new(Member::file("conf", 0).with_mode(0o640), b"+".into(), next);
    let output = through(append, &[file("conf", "old"), file("z", "1")]);
    assert_eq!(output, [file("conf", "old+"), file("z", "1")]);
    let created = (Member::file("conf", 1).with_mode(0o640), b"+".into());
    assert_eq!(through(append, &[file("z", "1")]), [file("z", "1"), created]);
    let link = [bare(Member::symlink("conf", "elsewhere"))];
    assert_fails(feed(append(Recorder::default().sink()), &link), &["conf", "regular file"]);
}

#[test]
fn ranges_of_files_are_forwarded_unread() {
    let recorder = Recorder::default();
    let append = Append::new(Member::file("a", 0), b"+".into(), recorder.sink());
    let inject = Inject::new(Member::file("z", 0), Vec::new(), Box::new(append));
    let mut chain = Box::new(Filter::new(|member| member.path() == b"a", Box::new(inject)));
    for name in ["a", "b"] {
        chain.begin(&Member::file(name, 3)).unwrap();
        chain.data_from(&file_holding(b"012345"), 1..4).unwrap();
        chain.end().unwrap();
    }
    chain.finish().unwrap();
    let record = recorder.take();
    assert_eq!((record.entries, record.ranges), (vec![file("a", "123+"), file("z", "")], 1));
}
