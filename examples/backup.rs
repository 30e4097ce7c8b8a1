//! A checked and synced backup in ten lines: `backup CONNINFO DIRECTORY`.

use pgbase::{Backup, Checkpoint, DirectoryTarget, ServerSource};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [conninfo, directory] = &arguments[..] else { Err("usage: backup CONNINFO DIRECTORY")? };
    let source = ServerSource::new(conninfo.parse()?).checkpoint(Checkpoint::Fast);
    let report = Backup::new(source, DirectoryTarget::new(directory)).run()?;
    println!("{} bytes, consistent at {}", report.bytes(), report.end_lsn());
    Ok(())
}
