//! What a dry run of an update found, on standard output.

use std::io::{BufWriter, Write};
use std::path::Path;

use pgbase::{DryRun, Error, Result};
use serde_json::json;

use super::{escape, json};

pub fn show(found: &DryRun, as_json: bool) -> Result<()> {
    if as_json {
        show_json(found);
        return Ok(());
    }
    show_text(found).map_err(|cause| Error::io("write to standard output", cause))
}

fn show_text(found: &DryRun) -> std::io::Result<()> {
    let shown = |path: &Path| escape::for_terminal(&path.to_string_lossy()).to_string();
    let mut output = BufWriter::new(std::io::stdout().lock());
    for file in found.fetched() {
        let path = shown(&file.path);
        writeln!(output, "fetch {path} ({} of {} bytes)", file.fetched_bytes, file.size)?;
    }
    for path in found.removed() {
        writeln!(output, "remove {}", shown(path))?;
    }
    writeln!(
        output,
        "would fetch {} bytes in {} files, reuse {} bytes, and remove {} entries",
        found.fetched_bytes(),
        found.fetched().len(),
        found.reused_bytes(),
        found.removed().len(),
    )?;
    output.flush()
}

fn show_json(found: &DryRun) {
    let print = |mut object, path: &Path| {
        json::set_path(&mut object, "path", path.as_os_str());
        json::print(|| object);
    };
    for file in found.fetched() {
        let (size, fetched) = (file.size, file.fetched_bytes);
        print(json!({ "event": "fetch", "bytes": size, "fetched_bytes": fetched }), &file.path);
    }
    found.removed().iter().for_each(|path| print(json!({ "event": "remove" }), path));
    json::print(|| {
        json!({
            "event": "report",
            "dry_run": true,
            "fetched_bytes": found.fetched_bytes(),
            "reused_bytes": found.reused_bytes(),
            "fetched_files": found.fetched().len(),
            "removed_entries": found.removed().len(),
        })
    });
}
