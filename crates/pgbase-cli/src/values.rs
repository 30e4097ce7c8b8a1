//! Flag values that several commands take, or that have a syntax of their own.

use std::time::Duration;

use clap::builder::RangedI64ValueParser;
use clap::{ValueEnum, value_parser};
use pgbase::{ChecksumAlgorithm, Codec, Compression};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    #[value(alias = "p")]
    Plain,
    #[value(alias = "t")]
    Tar,
}

/// The seconds between status messages, in the stock tools' range.
pub fn status_seconds() -> RangedI64ValueParser<u32> {
    value_parser!(u32).range(..=i64::from(i32::MAX / 1000))
}

/// Zero means that none are sent unasked.
pub fn status_interval(seconds: u32) -> Option<Duration> {
    (seconds > 0).then(|| Duration::from_secs(seconds.into()))
}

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

/// Reads a number of kB a second, which may have a fraction and end in `k` or `M`.
pub fn parse_rate(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let (number, unit) = match text.strip_suffix('M') {
        Some(number) => (number, 1024.0),
        None => (text.strip_suffix('k').unwrap_or(text), 1.0),
    };
    let number: f64 = number
        .trim_end()
        .parse()
        .map_err(|_| "the transfer rate must be a number, which may end in k or M")?;
    match (number * unit) as u32 {
        rate @ 32..=1_048_576 => Ok(rate),
        _ => Err("the transfer rate is out of range: it must be from 32k to 1024M".into()),
    }
}

pub fn parse_algorithm(text: &str) -> Result<ChecksumAlgorithm, String> {
    text.parse::<ChecksumAlgorithm>().map_err(|error| error.to_string())
}
