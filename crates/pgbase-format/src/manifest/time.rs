//! Times as a manifest has them: `2026-01-02 03:04:05 GMT`.

use std::fmt;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use crate::native::digits;

/// The calendar repeats after this many seconds. A file's time may lie in any year, and jiff stops
/// at 9999, so it is given only the time within one such cycle.
const FOUR_CENTURIES: i64 = 146_097 * 86_400;

/// Seconds since 1970, displayed in the manifest's format.
pub(super) struct Gmt(pub(super) i64);

impl fmt::Display for Gmt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_cycle = Timestamp::from_second(self.0.rem_euclid(FOUR_CENTURIES));
        let time = Offset::UTC.to_datetime(in_cycle.map_err(|_| fmt::Error)?);
        let year = i64::from(time.year()) + 400 * self.0.div_euclid(FOUR_CENTURIES);
        let (month, day) = (time.month(), time.day());
        let (hour, minute, second) = (time.hour(), time.minute(), time.second());
        write!(f, "{year}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02} GMT")
    }
}

pub(super) fn parse(text: &str) -> Option<i64> {
    let (year, rest) = text.as_bytes().strip_suffix(b" GMT")?.split_last_chunk::<15>()?;
    let field = |index: usize, separator: u8| {
        i8::try_from(digits(rest[3 * index..][..3].strip_prefix(&[separator])?, 10)?).ok()
    };
    let (year, month, day) = (digits(year, 10)?, field(0, b'-')?, field(1, b'-')?);
    let (hour, minute, second) = (field(2, b' ')?, field(3, b':')?, field(4, b':')?);
    let time = DateTime::new((year % 400) as i16, month, day, hour, minute, second, 0).ok()?;
    Some(Offset::UTC.to_timestamp(time).ok()?.as_second() + i64::from(year / 400) * FOUR_CENTURIES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_times() {
        for (seconds, text) in [
            (0, "1970-01-01 00:00:00 GMT"),
            (-1, "1969-12-31 23:59:59 GMT"),
            (951_782_400, "2000-02-29 00:00:00 GMT"),
            (4_107_542_400, "2100-03-01 00:00:00 GMT"),
            (253_402_300_800, "10000-01-01 00:00:00 GMT"),
        ] {
            assert_eq!((Gmt(seconds).to_string().as_str(), parse(text)), (text, Some(seconds)));
        }
    }

    #[test]
    fn every_day_of_a_leap_cycle_round_trips() {
        for seconds in (-20_000..130_000).map(|day| day * 86_400 + 3723) {
            assert_eq!(parse(&Gmt(seconds).to_string()), Some(seconds));
        }
    }

    #[test]
    fn extremes_do_not_overflow() {
        assert_eq!(Gmt(i64::MAX).to_string(), "292277026596-12-04 15:30:07 GMT");
        assert_eq!(Gmt(i64::MIN).to_string(), "-292277022657-01-27 08:29:52 GMT");
    }
}
