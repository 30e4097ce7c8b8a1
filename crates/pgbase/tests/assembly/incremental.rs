//! An incremental backup on top of a manifest that is not a file.

use std::io::{self, Cursor, Read};

use pgbase::{Backup, BlackholeTarget, Combine, DirectoryTarget};
use pgbase_testkit::{Chain, History, Postgres, Scratch};

use crate::source;

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("the bucket went away"))
    }
}

#[test]
fn the_prior_manifest_may_come_from_any_reader() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let scratch = Scratch::new();
    let mut chain = Chain::new(History::cluster(&postgres).start(), scratch.path());
    chain.source().create_noise_table("noise", "pg_default", 1000);
    chain.back_up(|step| {
        Backup::new(source(step.source), DirectoryTarget::new(&step.directory)).run().unwrap();
    });
    let manifest = Cursor::new(std::fs::read(chain.backups()[0].join("backup_manifest")).unwrap());

    let cut_off = manifest.clone().take(50_000).chain(Broken);
    let cut_off = source(chain.source()).incremental_from_reader(cut_off);
    let error = Backup::new(cut_off, BlackholeTarget).run().unwrap_err();
    assert!(error.to_string().contains("the bucket went away"), "{error}");

    chain.source().sql("DELETE FROM noise WHERE id = 500");
    chain.back_up(|step| {
        let source = source(step.source).incremental_from_reader(manifest);
        Backup::new(source, DirectoryTarget::new(&step.directory)).run().unwrap();
    });
    chain.assert_combines(scratch.path(), |step| {
        Combine::new(&step.inputs, &step.output).run().unwrap();
    });
}
