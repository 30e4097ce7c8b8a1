//! Changes an archive's compression, with astreamer alone: `recompress base.tar.gz base.tar.zst zstd:9`.

use std::fs::File;
use std::path;

use astreamer::{
    Blackhole, CancelToken, FileWriter, TarParser, Tee, compress, decompress_any, pump, sync_path,
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [input, output, compression] = &arguments[..] else {
        return Err("usage: recompress INPUT OUTPUT METHOD[:DETAIL]".into());
    };
    let (input, compression) = (File::open(input)?, compression.parse()?);
    let output = path::absolute(output)?;
    let cancel = CancelToken::new();

    // A chain is built from its end. The parser sees a copy, so a damaged archive is an error, and
    // the output then never gets the end of its compressed stream.
    let file = Box::new(FileWriter::new(File::create_new(&output)?, &output));
    let pack = compress(&compression, &cancel, file)?;
    let check = Box::new(TarParser::new(Box::new(Blackhole)));
    let mut chain = decompress_any(Box::new(Tee::new(check, pack)));

    let read = pump(input, &mut chain, &cancel)?;
    chain.finish()?;
    // The file, then its name.
    output.ancestors().take(2).try_for_each(sync_path)?;
    println!("{read} bytes became {}", output.metadata()?.len());
    Ok(())
}
