//! The flag values of `pgbase backup` that have a syntax of their own.

use pgbase::{Codec, Compression};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

#[derive(Clone)]
pub struct CompressionFlag {
    pub side: Option<Side>,
    pub compression: Option<Compression>,
}

pub fn parse_compression(text: &str) -> Result<CompressionFlag, String> {
    let (side, method) = match text.split_once('-') {
        Some(("client", method)) => (Some(Side::Client), method),
        Some(("server", method)) => (Some(Side::Server), method),
        _ => (None, text),
    };
    let compression = match method.parse::<i32>() {
        Ok(0) => None,
        Ok(level) => Some(Compression::new(Codec::Gzip).with_level(level)),
        Err(_) if method == "none" || method == "none:0" => None,
        Err(_) if method.starts_with("none:") => {
            return Err("\"none\" takes no level or other detail".into());
        }
        Err(_) => Some(method.parse::<Compression>().map_err(|error| error.to_string())?),
    };
    Ok(CompressionFlag { side, compression })
}
