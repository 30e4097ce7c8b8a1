//! Tests against a kernel that misbehaves in ways that no file system at hand will.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::unix::fs::FileExt;

use pgbase_testkit::noise;
use rustix::io::{Errno, Result};

use crate::kernel::{Kernel, Span};
use crate::transfer::Transfer;
use crate::{Copier, ErrorKind, Method, Tally};

const SIZE: u64 = 1_000_000;

/// Has no calls for holes, and does its clones by copying.
struct Faulty {
    unit: u64,
    /// How many bytes a clone leaves out, or its error.
    clone: Result<u64>,
    /// How many bytes `copy_range` moves, 1000 at a time, before it answers with `then`.
    budget: Cell<u64>,
    then: Result<u64>,
    /// Cuts the source to this length once the transfer has begun.
    shrink: Option<u64>,
    clones: RefCell<Vec<Span>>,
    copies: Cell<u32>,
}

impl Default for Faulty {
    fn default() -> Self {
        Self {
            unit: 4096,
            clone: Err(Errno::OPNOTSUPP),
            budget: Cell::new(0),
            then: Err(Errno::XDEV),
            shrink: None,
            clones: RefCell::default(),
            copies: Cell::new(0),
        }
    }
}

fn read(file: &File, offset: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

fn copy(from: &File, to: &File, span: Span) {
    to.write_all_at(&read(from, span.from, span.length), span.to).unwrap();
}

impl Kernel for Faulty {
    fn clone_unit(&self, _: &File) -> u64 {
        self.unit
    }

    fn clone_file(&self, from: &File, to: &File) -> Result<()> {
        self.clone_range(from, to, Span { from: 0, to: 0, length: SIZE })
    }

    fn clone_range(&self, from: &File, to: &File, span: Span) -> Result<()> {
        self.clones.borrow_mut().push(span);
        self.clone.map(|missing| copy(from, to, span.take(span.length - missing)))
    }

    fn copy_range(&self, from: &File, to: &File, span: Span) -> Result<u64> {
        self.copies.set(self.copies.get() + 1);
        let span = span.take(self.budget.get().min(1000));
        self.budget.set(self.budget.get() - span.length);
        copy(from, to, span);
        if span.is_empty() { self.then } else { Ok(span.length) }
    }
}

impl Faulty {
    /// Copies a range to the same offset, or else the whole file, and checks what a success left.
    fn run(&self, copier: &Copier, range: Option<(u64, u64)>) -> crate::Result<Tally> {
        let (from, to) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        from.write_all_at(&noise(1, SIZE as usize), 0).unwrap();
        let transfer = Transfer::new(self, copier, &from, &to)?;
        if let Some(length) = self.shrink {
            from.set_len(length).unwrap();
        }
        let tally = match range {
            Some((start, end)) => transfer.copy_range(start..end, start)?,
            None => transfer.copy_file()?,
        };
        let (start, end) = range.unwrap_or((0, SIZE));
        assert_eq!((to.metadata().unwrap().len(), tally.total()), (end, end - start));
        assert!(read(&from, start, end - start) == read(&to, start, end - start));
        Ok(tally)
    }
}

#[test]
fn copy_file_range_that_gives_up_midway_is_continued_from_there() {
    let errors = [Errno::XDEV, Errno::OPNOTSUPP, Errno::INVAL, Errno::NOSYS, Errno::PERM];
    for then in errors.map(Err).into_iter().chain([Ok(0)]) {
        let kernel = || Faulty { budget: Cell::new(2500), then, ..Faulty::default() };
        assert_eq!(
            kernel().run(&Copier::automatic(), None).unwrap(),
            Tally::of(Method::CopyFileRange, 2500) + Tally::of(Method::ReadWrite, SIZE - 2500),
        );
        let strict = kernel().run(&Copier::only(Method::CopyFileRange), None).unwrap_err();
        assert!(matches!(strict.kind(), ErrorKind::Unsupported { .. }), "{strict}");
    }
}

#[test]
fn every_documented_refusal_of_a_clone_leads_to_a_copy() {
    use Errno as E;
    for errno in [E::BADF, E::INVAL, E::OPNOTSUPP, E::PERM, E::TXTBSY, E::XDEV] {
        let kernel = Faulty { clone: Err(errno), ..Faulty::default() };
        let tally = kernel.run(&Copier::automatic(), None).unwrap();
        assert_eq!(tally, Tally::of(Method::ReadWrite, SIZE), "{errno}");
    }
}

#[test]
fn a_failing_disk_is_no_reason_to_fall_back() {
    for errno in [Errno::IO, Errno::NOSPC] {
        let cloning = Faulty { clone: Err(errno), ..Faulty::default() };
        for kernel in [cloning, Faulty { then: Err(errno), ..Faulty::default() }] {
            let error = kernel.run(&Copier::automatic(), None).unwrap_err();
            assert!(matches!(error.kind(), ErrorKind::Io { .. }), "{error}");
        }
    }
}

#[test]
fn a_source_that_shrinks_is_an_error() {
    for method in [Method::CopyFileRange, Method::ReadWrite] {
        let kernel = Faulty { shrink: Some(5000), then: Ok(0), ..Faulty::default() };
        let error = kernel.run(&Copier::only(method), None).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::ShortSource { end: 5000, .. }), "{error}");
    }
}

#[test]
fn a_short_clone_is_not_believed() {
    let kernel = Faulty { clone: Ok(100), ..Faulty::default() };
    for range in [None, Some((4096, 65536))] {
        assert_eq!(kernel.run(&Copier::automatic(), range).unwrap().bytes(Method::Clone), 0);
        let strict = kernel.run(&Copier::only(Method::Clone), range).unwrap_err();
        assert!(strict.to_string().contains("stopped before the end"), "{strict}");
    }
}

#[test]
fn with_a_large_unit_the_middle_is_cloned_and_never_nothing() {
    const UNIT: u64 = 128 << 10;
    let kernel = Faulty { unit: UNIT, clone: Ok(0), ..Faulty::default() };
    let tally = kernel.run(&Copier::automatic(), Some((8192, 3 * UNIT + 8192))).unwrap();
    assert_eq!(tally, Tally::of(Method::Clone, 2 * UNIT) + Tally::of(Method::ReadWrite, UNIT));
    kernel.run(&Copier::automatic(), Some((UNIT, UNIT + 8192))).unwrap();
    assert_eq!(*kernel.clones.borrow(), [Span { from: UNIT, to: UNIT, length: 2 * UNIT }]);
}

#[test]
fn only_what_holds_for_the_file_systems_is_remembered() {
    for (errno, attempts) in [(Errno::XDEV, 1), (Errno::OPNOTSUPP, 1), (Errno::INVAL, 3)] {
        let kernel = Faulty { clone: Err(errno), then: Err(errno), ..Faulty::default() };
        let copier = Copier::automatic();
        for _ in 0..3 {
            kernel.run(&copier.clone(), None).unwrap();
        }
        assert_eq!(
            (kernel.clones.borrow().len() as u32, kernel.copies.get()),
            (attempts, attempts)
        );
    }
}

#[test]
fn zeros_are_written_where_no_hole_can_be_made() {
    let file = tempfile::tempfile().unwrap();
    let mut expected = vec![7; 200_000];
    file.write_all_at(&expected, 0).unwrap();
    crate::sparse::erase(&Faulty::default(), &file, 10..150_000).unwrap();
    expected[10..150_000].fill(0);
    assert!(read(&file, 0, 200_000) == expected);
}
