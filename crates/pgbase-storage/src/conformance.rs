//! Tests whether a [`Storage`] keeps the trait's promises.

use std::fmt::Debug;
use std::io::Read;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use astreamer::{CancelToken, Error, ErrorKind, Result};

use crate::{Entry, Storage, Upload};

const ALL: Range<u64> = 0..u64::MAX;
/// More than one part of a multipart upload.
const LARGE: usize = (9 << 20) + 1;
/// More than one page of a cloud's listing.
const MANY: usize = 1001;

/// Runs every check on `storage`, which must be empty, and empties it again.
///
/// It writes about 30 MiB and 1,100 objects. The error names the first promise that is broken. It
/// cannot show that objects survive a power loss, or how an outage is reported.
pub fn check(storage: &dyn Storage) -> Result<()> {
    type Check<'a> = fn(&Suite<'a>) -> Result<()>;
    let checks: [(&str, Check<'_>); 8] = [
        ("an absent object is not found", Suite::absence),
        ("an object reads as it was written", Suite::contents),
        ("a read gives what the object has of its range", Suite::ranges),
        ("an object is out of sight until it is published", Suite::visibility),
        ("an object is never replaced", Suite::no_replacing),
        ("a listing has exactly the objects under its prefix", Suite::listings),
        ("a deleted object is gone", Suite::deletion),
        ("a cancelled call says so", Suite::cancellation),
    ];
    let (suite, location) = (Suite { storage, cancel: CancelToken::new() }, storage.location());
    if let Some(entry) = storage.list("", &suite.cancel)?.next() {
        let message = format!("{location} must be empty, but holds {:?}", entry?.name);
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    for (promise, check) in checks {
        check(&suite).and(suite.clear()).map_err(|error| {
            Error::new(
                error.kind(),
                format!("{location} breaks the promise that {promise}: {error}"),
            )
        })?;
    }
    Ok(())
}

struct Suite<'a> {
    storage: &'a dyn Storage,
    cancel: CancelToken,
}

fn same<T: PartialEq + Debug>(what: &str, actual: T, expected: T) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    Err(Error::other(format!(
        "{what}: got {:.300}, not {:.300}",
        format!("{actual:?}"),
        format!("{expected:?}")
    )))
}

fn fails<T>(what: &str, outcome: Result<T>, kind: ErrorKind) -> Result<()> {
    match outcome {
        Err(error) => same(&format!("the kind of \"{error}\""), error.kind(), kind),
        Ok(_) => Err(Error::other(format!("{what} succeeded"))),
    }
}

/// Bytes in which a wrong offset shows.
fn pattern(length: usize) -> Vec<u8> {
    (0..length as u64)
        .map(|index| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect()
}

impl Suite<'_> {
    fn begin(&self, name: &str, hint: Option<u64>, bytes: &[u8]) -> Result<Box<dyn Upload>> {
        let mut upload = self.storage.create(name, hint, &self.cancel)?;
        bytes.chunks(100_003).try_for_each(|piece| upload.write(piece))?;
        Ok(upload)
    }

    fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.begin(name, Some(bytes.len() as u64), bytes)?.publish()
    }

    fn expect_range(&self, name: &str, range: Range<u64>, object: &[u8]) -> Result<()> {
        let (what, size) = (format!("{name:?} at {range:?}"), object.len() as u64);
        let expected = &object[range.start.min(size) as usize..range.end.min(size) as usize];
        let (mut reader, mut bytes) = (self.storage.read(name, range, &self.cancel)?, Vec::new());
        same(&format!("the size of {what}"), reader.object_size(), size)?;
        reader.read_to_end(&mut bytes).map_err(|cause| Error::io("read an object", cause))?;
        same(&what, &bytes[..], expected)
    }

    fn expect_absent(&self, name: &str) -> Result<()> {
        [ALL, 0..0].into_iter().try_for_each(|range| {
            let outcome = self.storage.read(name, range, &self.cancel);
            fails(&format!("reading {name:?}"), outcome, ErrorKind::NotFound)
        })
    }

    fn entries(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.storage.list(prefix, &self.cancel)?.collect()
    }

    fn expect_names(&self, prefix: &str, expected: &[&str]) -> Result<()> {
        let entries = self.entries(prefix)?;
        let mut names: Vec<&str> = entries.iter().map(|entry| &*entry.name).collect();
        names.sort_unstable();
        same(&format!("the names under {prefix:?}"), &names[..], expected)
    }

    fn clear(&self) -> Result<()> {
        self.entries("")?.iter().try_for_each(|it| self.storage.delete(&it.name, &self.cancel))
    }

    fn absence(&self) -> Result<()> {
        self.put("x/y", b"y")?;
        ["other", "other/y", "x", "x/y/z"].iter().try_for_each(|name| self.expect_absent(name))
    }

    fn contents(&self) -> Result<()> {
        let cases = [(0, None), (0, Some(0)), (1, Some(1 << 30)), (LARGE, Some(1)), (LARGE, None)];
        for (index, (length, hint)) in cases.into_iter().enumerate() {
            let (name, bytes) = (format!("día {index}/#1 [100%41]+~.tar"), pattern(length));
            let mut upload = self.begin(&name, hint, &bytes)?;
            if hint.is_none() {
                upload.finish()?;
            }
            upload.publish()?;
            self.expect_range(&name, ALL, &bytes)?;
        }
        Ok(())
    }

    fn ranges(&self) -> Result<()> {
        for size in [1 << 18, 600_001] {
            let (name, bytes) = (size.to_string(), pattern(size as usize));
            self.put(&name, &bytes)?;
            for start in [0, 1, 65_535, 65_536, size - 1, size, size + 1, 1 << 62] {
                for end in [start, start + 1, start + 70_000, u64::MAX] {
                    self.expect_range(&name, start..end, &bytes)?;
                }
            }
        }
        Ok(())
    }

    fn visibility(&self) -> Result<()> {
        let mut dropped = self.begin("a/dropped", None, &pattern(LARGE))?;
        let mut aborted = self.begin("aborted", None, b"aborted")?;
        dropped.finish()?;
        self.expect_absent("a/dropped")?;
        self.expect_names("", &[])?;
        aborted.abort(&self.cancel)?;
        drop((dropped, aborted));
        self.expect_names("", &[])?;
        self.put("a/dropped", b"the name is free")
    }

    fn no_replacing(&self) -> Result<()> {
        for (name, hint) in [("small", Some(4)), ("streamed", None)] {
            let mut late = self.begin(name, hint, b"late")?;
            self.put(name, b"kept")?;
            fails("publishing over an object", late.publish(), ErrorKind::AlreadyExists)?;
            late.abort(&self.cancel)?;
            fails("writing an object again", self.put(name, b"kept"), ErrorKind::AlreadyExists)?;
            self.expect_range(name, ALL, b"kept")?;
            self.race(&format!("{name}.raced"), hint)?;
        }
        Ok(())
    }

    /// Of writers that publish one name at the same moment, exactly one must succeed.
    fn race(&self, name: &str, hint: Option<u64>) -> Result<()> {
        let uploads: Vec<_> =
            (0..4).map(|writer| self.begin(name, hint, &[writer; 4])).collect::<Result<_>>()?;
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = uploads
                .into_iter()
                .map(|mut upload| scope.spawn(move || upload.publish()))
                .collect();
            threads.into_iter().map(|thread| thread.join()).collect()
        });
        let mut winners = Vec::new();
        for (writer, outcome) in (0..).zip(outcomes) {
            match outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
                Ok(()) => winners.push(writer),
                lost => fails("publishing", lost, ErrorKind::AlreadyExists)?,
            }
        }
        same("the number of writers that won a race", winners.len(), 1)?;
        self.expect_range(name, ALL, &[winners[0]; 4])
    }

    fn listings(&self) -> Result<()> {
        let names = ["a.b", "a/b/c", "a/d", "ab/c", "top"];
        names.iter().try_for_each(|name| self.put(name, &pattern(1000)))?;
        self.expect_names("", &names)?;
        self.expect_names("a/", &["a/b/c", "a/d"])?;
        self.expect_names("a/b/", &["a/b/c"])?;
        ["other/", "top/"].iter().try_for_each(|prefix| self.expect_names(prefix, &[]))?;
        for entry in self.entries("")? {
            let age = SystemTime::now().duration_since(entry.modified);
            let is_recent =
                age.unwrap_or_else(|ahead| ahead.duration()) < Duration::from_secs(3600);
            let is_plausible = is_recent && entry.stored_size >= 1000;
            same(&format!("whether {entry:?} fits 1000 new bytes"), is_plausible, true)?;
        }
        let many: Vec<_> = (0..MANY).map(|index| format!("many/{index:04}")).collect();
        many.iter().try_for_each(|name| self.put(name, b""))?;
        self.expect_names("many/", &many.iter().map(String::as_str).collect::<Vec<_>>())
    }

    fn deletion(&self) -> Result<()> {
        ["a/b/c", "a/d"].iter().try_for_each(|name| self.put(name, b"old"))?;
        for name in ["a/b/c", "a/b/c", "never/there"] {
            self.storage.delete(name, &self.cancel)?;
        }
        self.expect_absent("a/b/c")?;
        self.expect_names("", &["a/d"])?;
        self.put("a/b/c", b"new")?;
        self.expect_range("a/b/c", ALL, b"new")
    }

    /// A call that does not wait may succeed, but none may give another error or a false answer.
    fn cancellation(&self) -> Result<()> {
        self.put("old", b"old")?;
        let cancelled = Suite { storage: self.storage, cancel: CancelToken::new() };
        cancelled.cancel.cancel();
        let outcomes = [
            cancelled.expect_names("", &["old"]),
            cancelled.expect_range("old", ALL, b"old"),
            cancelled.put("new", b"new"),
            self.storage.delete("old", &cancelled.cancel),
        ];
        let mut failures = outcomes.into_iter().filter(Result::is_err);
        failures.try_for_each(|failure| fails("the call", failure, ErrorKind::Cancelled))
    }
}
