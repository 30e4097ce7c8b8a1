use crate::error::quote;
use crate::native::digits;
use crate::{Error, Lsn, Result, WalSegment, WalSegmentSize};

const WHAT: &str = "backup label";
const FROM_LSN: &str = "INCREMENTAL FROM LSN: ";
const FROM_TIMELINE: &str = "INCREMENTAL FROM TLI: ";

/// A `backup_label` file, which tells a restored server where recovery starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackupLabel {
    text: Vec<u8>,
    start: Lsn,
    start_file: [u8; 24],
    checkpoint: Lsn,
    timeline: u32,
    incremental_from: Option<(u32, Lsn)>,
}

impl BackupLabel {
    /// The largest label accepted, in bytes. A server's are under 2 KiB.
    pub const MAX_SIZE: usize = 64 << 10;

    /// Reads the file's contents.
    ///
    /// Fails if they are cut short or over [`MAX_SIZE`](Self::MAX_SIZE), or if a line that recovery relies on is
    /// missing, malformed, repeated or at odds with another.
    pub fn parse(text: &[u8]) -> Result<Self> {
        if text.len() > Self::MAX_SIZE {
            return Err(Error::invalid(
                WHAT,
                format!("it is over the limit of {} bytes", Self::MAX_SIZE),
            ));
        }
        if !text.ends_with(b"\n") {
            return Err(Error::invalid(WHAT, "it does not end with a complete line"));
        }
        let lsn = |value: &[u8]| Lsn::parse(value).ok();
        let number = |value: &[u8]| digits(value, 10).filter(|&timeline| timeline != 0);

        let (start, start_file, file_timeline) = required(text, "START WAL LOCATION: ", |value| {
            let (start, rest) = value.split_at(value.iter().position(|&byte| byte == b' ')?);
            let file = rest.strip_prefix(b" (file ")?.strip_suffix(b")")?;
            let file: [u8; 24] = file.try_into().ok()?;
            Some((lsn(start)?, file, digits(&file[..8], 16)?))
        })?;
        let checkpoint = required(text, "CHECKPOINT LOCATION: ", lsn)?;
        let timeline = required(text, "START TIMELINE: ", number)?;
        if timeline != file_timeline {
            let reason = format!(
                "it starts on timeline {timeline}, but in a file of timeline {file_timeline}"
            );
            return Err(Error::invalid(WHAT, reason));
        }
        let incremental_from =
            match (optional(text, FROM_TIMELINE, number)?, optional(text, FROM_LSN, lsn)?) {
                (Some(timeline), Some(lsn)) => Some((timeline, lsn)),
                (None, None) => None,
                _ => {
                    return Err(Error::invalid(
                        WHAT,
                        "it has only one of the two INCREMENTAL FROM lines",
                    ));
                }
            };
        Ok(Self { text: text.to_vec(), start, start_file, checkpoint, timeline, incremental_from })
    }

    /// Where replay starts.
    pub fn start_lsn(&self) -> Lsn {
        self.start
    }

    /// The position of the backup's checkpoint record.
    pub fn checkpoint(&self) -> Lsn {
        self.checkpoint
    }

    /// The timeline on which the backup started.
    pub fn start_timeline(&self) -> u32 {
        self.timeline
    }

    /// When the backup started, as the server wrote it in its `log_timezone`: `2026-01-02 03:04:05 CET`.
    pub fn start_time(&self) -> Option<&str> {
        // The label's own text, which the user chooses, comes after this line.
        let mut lines = self.text.split(|&byte| byte == b'\n');
        str::from_utf8(lines.find_map(|line| line.strip_prefix(b"START TIME: "))?).ok()
    }

    /// The size of the cluster's WAL segments, if only one size puts the start in the file that the label names.
    /// That is so unless the file's name ends in eight zeros.
    pub fn wal_segment_size(&self) -> Option<WalSegmentSize> {
        let sizes = (20..=30).filter_map(|power| WalSegmentSize::new(1 << power).ok());
        let mut fitting = sizes.filter(|&size| {
            WalSegment::parse(&self.start_file, size)
                == Some(WalSegment::containing(self.timeline, self.start, size))
        });
        fitting.next().filter(|_| fitting.next().is_none())
    }

    /// Whether the backup was taken from a primary, which PostgreSQL 13 calls a master.
    pub fn is_of_primary(&self) -> bool {
        let mut lines = self.text.split(|&byte| byte == b'\n');
        lines.any(|line| matches!(line, b"BACKUP FROM: primary" | b"BACKUP FROM: master"))
    }

    /// For an incremental backup, the timeline and start of the backup that it builds on.
    pub fn incremental_from(&self) -> Option<(u32, Lsn)> {
        self.incremental_from
    }

    /// The text as it was parsed.
    pub fn as_bytes(&self) -> &[u8] {
        &self.text
    }

    /// The text without its `INCREMENTAL` lines: the label of the full backup that combining gives.
    pub fn without_incremental(&self) -> Vec<u8> {
        self.text
            .split_inclusive(|&byte| byte == b'\n')
            .filter(|line| {
                !line.starts_with(FROM_LSN.as_bytes())
                    && !line.starts_with(FROM_TIMELINE.as_bytes())
            })
            .flatten()
            .copied()
            .collect()
    }
}

fn optional<T>(text: &[u8], key: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Result<Option<T>> {
    let mut values =
        text.split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(key.as_bytes()));
    let Some(value) = values.next() else { return Ok(None) };
    if values.next().is_some() {
        return Err(Error::invalid(WHAT, format!("it has more than one {} line", name(key))));
    }
    parse(value)
        .map(Some)
        .ok_or_else(|| Error::invalid(WHAT, format!("{} cannot be {}", name(key), quote(value))))
}

fn required<T>(text: &[u8], key: &str, parse: impl Fn(&[u8]) -> Option<T>) -> Result<T> {
    optional(text, key, parse)?
        .ok_or_else(|| Error::invalid(WHAT, format!("it has no {} line", name(key))))
}

fn name(key: &str) -> &str {
    key.trim_end_matches(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment_size(start: &str, file: &str) -> Option<u64> {
        let text = format!(
            "START WAL LOCATION: {start} (file {file})\nCHECKPOINT LOCATION: {start}\nSTART TIMELINE: 1\n"
        );
        BackupLabel::parse(text.as_bytes()).unwrap().wal_segment_size().map(WalSegmentSize::bytes)
    }

    #[test]
    fn the_segment_size_is_given_only_where_the_first_file_settles_it() {
        assert_eq!(segment_size("5/40000028", "000000010000000500000400"), Some(1 << 20));
        assert_eq!(segment_size("5/40000028", "000000010000000500000040"), Some(16 << 20));
        assert_eq!(segment_size("5/40000028", "000000010000000500000001"), Some(1 << 30));
        assert_eq!(segment_size("5/40000028", "000000010000000500000041"), None);
        assert_eq!(segment_size("5/28", "000000010000000500000000"), None);
    }
}
