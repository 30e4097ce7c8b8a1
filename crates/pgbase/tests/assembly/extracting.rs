use std::fs;
use std::io::{self, Read};
use std::path::PathBuf;

use pgbase::Extract;
use pgbase_testkit::Scratch;

/// An archive that breaks off after somebody else has made a directory.
struct Interrupted(PathBuf);

impl Read for Interrupted {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        fs::create_dir(&self.0)?;
        Err(io::ErrorKind::ConnectionReset.into())
    }
}

#[test]
fn a_failed_extraction_leaves_what_others_put_in_the_directories_that_it_made() {
    let scratch = Scratch::new();
    let (ours, theirs) = (scratch.join("new/ours"), scratch.join("new/theirs"));
    Extract::new(Interrupted(theirs.clone()), &ours).run().unwrap_err();
    assert!(theirs.exists() && !ours.exists());
}
