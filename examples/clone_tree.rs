//! Copies a directory tree with fileclone alone: `clone_tree FROM TO`.
//!
//! Within one XFS or btrfs the copy shares its blocks and takes no time. Like `cp`, it syncs nothing.

use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;
use std::{fs, io};

use fileclone::{Copier, Method, Tally};

fn clone_tree(copier: &Copier, from: &Path, to: &Path) -> io::Result<Tally> {
    let mut tally = Tally::default();
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (kind, from, to) = (entry.file_type()?, entry.path(), to.join(entry.file_name()));
        if kind.is_dir() {
            create_private(&to)?;
            tally += clone_tree(copier, &from, &to)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else {
            tally += copier.copy_path(from, to)?;
        }
    }
    fs::set_permissions(to, fs::metadata(from)?.permissions())?;
    Ok(tally)
}

fn create_private(directory: &Path) -> io::Result<()> {
    fs::DirBuilder::new().mode(0o700).create(directory)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to] = &arguments[..] else { return Err("usage: clone_tree FROM TO".into()) };
    let from = fs::canonicalize(from)?;
    create_private(to.as_ref())?;
    let to = fs::canonicalize(to)?;
    if to.starts_with(&from) {
        fs::remove_dir(to)?;
        return Err("a tree cannot be copied into itself".into());
    }
    let tally = clone_tree(&Copier::automatic(), &from, &to)?;
    println!("{} of {} bytes were cloned", tally.bytes(Method::Clone), tally.total());
    Ok(())
}
