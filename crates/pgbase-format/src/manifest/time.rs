//! Times as a manifest has them: `2026-01-02 03:04:05 GMT`.

use std::fmt;

use crate::native::digits;

const DAY: i64 = 86_400;

/// Seconds since 1970, displayed in the manifest's format.
pub(super) struct Gmt(pub(super) i64);

impl fmt::Display for Gmt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (days, second) = (self.0.div_euclid(DAY), self.0.rem_euclid(DAY));
        // 400 years have 146,097 days, so this is the year or the one after it.
        let mut year = 1970 + ((days + 2) * 400).div_euclid(146_097);
        if month_start(year, 1) > days {
            year -= 1;
        }
        let month = (2..=12).rev().find(|&month| month_start(year, month) <= days).unwrap_or(1);
        let day = days - month_start(year, month) + 1;
        write!(
            f,
            "{year}-{month:02}-{day:02} {:02}:{:02}:{:02} GMT",
            second / 3600,
            second / 60 % 60,
            second % 60
        )
    }
}

pub(super) fn parse(text: &str) -> Option<i64> {
    let (year, rest) = text.as_bytes().strip_suffix(b" GMT")?.split_last_chunk::<15>()?;
    let field = |index: usize, separator: u8, most: u32| {
        let field = rest[3 * index..][..3].strip_prefix(&[separator])?;
        digits(field, 10).filter(|&value| value <= most).map(i64::from)
    };
    let month = field(0, b'-', 12).filter(|&month| month > 0)?;
    let days = month_start(digits(year, 10)?.into(), month) + field(1, b'-', 31)? - 1;
    Some(days * DAY + field(2, b' ', 23)? * 3600 + field(3, b':', 59)? * 60 + field(4, b':', 60)?)
}

/// Days from 1970-01-01 to the first of a month.
fn month_start(year: i64, month: i64) -> i64 {
    // A year that starts in March has its leap day last.
    let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    365 * year + leap_days + (153 * month + 2) / 5 - 719_468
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
        for seconds in (-20_000..130_000).map(|day| day * DAY + 3723) {
            assert_eq!(parse(&Gmt(seconds).to_string()), Some(seconds));
        }
    }

    #[test]
    fn extremes_do_not_overflow() {
        assert_eq!(Gmt(i64::MAX).to_string(), "292277026596-12-04 15:30:07 GMT");
        assert_eq!(Gmt(i64::MIN).to_string(), "-292277022657-01-27 08:29:52 GMT");
    }
}
