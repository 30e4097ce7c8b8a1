//! Times and durations, as people type them.

use std::time::Duration;

use jiff::civil::{DateTime, Time};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{Span, SpanRelativeTo, Timestamp};
use pgbase_core::{Error, Result};

/// What psql prints in its `Postgres` and `German` date styles. The `SQL` style is left out, since
/// it does not show whether the day or the month comes first.
const OTHER_STYLES: [&str; 4] = [
    "%a %b %d %H:%M:%S%.f %Y",
    "%a %d %b %H:%M:%S%.f %Y",
    "%d.%m.%Y %H:%M:%S%.f",
    "%d.%m.%Y %H:%M",
];

/// Writes `time` in this host's zone and with its offset, as psql does. [`parse_time`] reads it.
pub fn format_time(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S%.f%:::z").to_string()
}

/// Reads a duration such as `14d`, `26h`, `2 weeks` or `1h30m`. A day has 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let span = text.trim().parse::<Span>();
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    duration.ok().and_then(|duration| Duration::try_from(duration).ok()).ok_or_else(|| {
        Error::other(format!("{text:?} is not a duration such as 90m, 26h, 14d or 2w"))
    })
}

/// Reads a time such as `2026-01-14 09:30:00.25+01`, `2026-01-14 09:30 Europe/Berlin`, `09:30`,
/// `yesterday 17:00` or `10 minutes ago`.
///
/// One without a zone is taken in this host's. One that a change of the clocks makes ambiguous is refused.
pub fn parse_time(text: &str) -> Result<Timestamp> {
    parse_time_at(text, Timestamp::now(), &TimeZone::system())
        .map_err(|reason| Error::other(format!("cannot read the time {text:?}: {reason}")))
}

type Parsed<T> = std::result::Result<T, String>;

fn parse_time_at(text: &str, now: Timestamp, local: &TimeZone) -> Parsed<Timestamp> {
    let words: Vec<&str> = text.split_whitespace().collect();
    let Some((last, others)) = words.split_last() else { return Err("it is empty".into()) };
    if last.eq_ignore_ascii_case("ago") {
        let duration = parse_duration(&others.join(" ")).map_err(|error| error.to_string())?;
        return now.checked_sub(duration).map_err(|error| error.to_string());
    }
    if let Ok(time) = words.join(" ").parse::<Timestamp>() {
        return Ok(time);
    }
    let today = |zone: &TimeZone| zone.to_datetime(now);
    if let Some(civil) = parse_civil(&words, today(local)) {
        return resolve(civil, local);
    }
    if let Some(zone) = parse_zone(last) {
        if let Some(civil) = parse_civil(others, today(&zone)) {
            return resolve(civil, &zone);
        }
    } else if let Some(civil) = parse_civil(others, today(local)) {
        // An abbreviation means different things in different places, so only this host's count.
        let times = local.to_ambiguous_timestamp(civil);
        let is_meant = |time: &Timestamp| local.to_offset_info(*time).abbreviation() == *last;
        return [times.earlier(), times.later()].into_iter().flatten().find(is_meant).ok_or_else(|| {
            format!("{last:?} is no zone that is sure here; give an offset such as +01, or a name such as Europe/Berlin")
        });
    }
    Err("write it as in \"2026-01-14 09:30:00+01\", \"yesterday 17:00\" or \"10 minutes ago\""
        .into())
}

/// A date and a time that name no zone.
fn parse_civil(words: &[&str], now: DateTime) -> Option<DateTime> {
    let clock = |text: &str| {
        ["%H:%M:%S%.f", "%H:%M"].into_iter().find_map(|format| Time::strptime(format, text).ok())
    };
    let text = words.join(" ");
    match *words {
        [time] if clock(time).is_some() => Some(now.date().to_datetime(clock(time)?)),
        [day, time] if day.eq_ignore_ascii_case("today") => {
            Some(now.date().to_datetime(clock(time)?))
        }
        [day, time] if day.eq_ignore_ascii_case("yesterday") => {
            Some(now.date().yesterday().ok()?.to_datetime(clock(time)?))
        }
        [day, time] if clock(time).is_some() && day.contains('-') => {
            Some(jiff::civil::Date::strptime("%Y-%m-%d", day).ok()?.to_datetime(clock(time)?))
        }
        _ => match Pieces::parse(&text) {
            Ok(pieces) if pieces.offset().is_none() && pieces.time_zone_annotation().is_none() => {
                Some(pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight())))
            }
            _ => OTHER_STYLES.into_iter().find_map(|style| DateTime::strptime(style, &text).ok()),
        },
    }
}

fn parse_zone(word: &str) -> Option<TimeZone> {
    if ["Z", "UTC", "GMT"].iter().any(|name| name.eq_ignore_ascii_case(word)) {
        return Some(TimeZone::UTC);
    }
    if word.starts_with(['+', '-']) {
        let offset: Offset =
            Pieces::parse(&format!("2000-01-01T00:00{word}")).ok()?.to_numeric_offset()?;
        return Some(TimeZone::fixed(offset));
    }
    // The database also has zones called CET and EET, with a summer time that the words do not mean.
    word.contains('/').then(|| TimeZone::get(word).ok()).flatten()
}

fn resolve(civil: DateTime, zone: &TimeZone) -> Parsed<Timestamp> {
    let times = zone.to_ambiguous_timestamp(civil);
    if times.is_ambiguous() {
        return Err("the clocks changed then, so it came twice or never; add its offset".into());
    }
    times.unambiguous().map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Parsed<String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-01-14T23:30:00Z".parse().unwrap();
        parse_time_at(text, now, &berlin).map(|time| time.to_string())
    }

    #[test]
    fn times_are_read_as_people_and_psql_write_them() {
        for (text, expected) in [
            ("2026-01-14 09:30:00.123456+01", "2026-01-14T08:30:00.123456Z"),
            (" 2026-01-14 09:30:00-03:30 ", "2026-01-14T13:00:00Z"),
            ("2026-01-14T09:30:00Z", "2026-01-14T09:30:00Z"),
            ("2026-01-14 09:30:00 +0530", "2026-01-14T04:00:00Z"),
            ("2026-01-14 09:30:00.5 UTC", "2026-01-14T09:30:00.5Z"),
            ("2026-01-14 9:30", "2026-01-14T08:30:00Z"),
            ("2026-07-14T09:30", "2026-07-14T07:30:00Z"),
            ("2026-01-14", "2026-01-13T23:00:00Z"),
            ("2026-10-25 02:30:00 CEST", "2026-10-25T00:30:00Z"),
            ("2026-10-25 02:30:00 CET", "2026-10-25T01:30:00Z"),
            ("Wed Jan 14 09:30:00.25 2026 CET", "2026-01-14T08:30:00.25Z"),
            ("14.01.2026 09:30:00 UTC", "2026-01-14T09:30:00Z"),
            ("00:10", "2026-01-14T23:10:00Z"),
            ("22:10 UTC", "2026-01-14T22:10:00Z"),
            ("Yesterday 17:00:05", "2026-01-14T16:00:05Z"),
            ("10 minutes ago", "2026-01-14T23:20:00Z"),
            ("1d 2h ago", "2026-01-13T21:30:00Z"),
        ] {
            assert_eq!(parse(text).as_deref(), Ok(expected), "{text}");
        }
        let time = "2026-01-14T08:30:00.123456Z";
        assert_eq!(parse(&format_time(time.parse().unwrap())).as_deref(), Ok(time));
    }

    #[test]
    fn a_time_that_could_mean_two_things_is_refused() {
        for text in [
            "",
            "ago",
            "2026-10-25 02:30",
            "2026-03-29 02:30",
            "2026-01-14 09:30 IST",
            "2026-07-14 09:30 CET",
            "01/02/2026 09:30",
            "2026-02-30 09:30",
            "2026-01-14 09:30+01 UTC",
            "2026-01-14 09:30 PM",
        ] {
            assert!(parse(text).is_err(), "{text}: {:?}", parse(text));
        }
    }

    #[test]
    fn a_duration_has_a_unit() {
        assert_eq!(parse_duration("2w").unwrap(), Duration::from_secs(14 * 86_400));
        assert_eq!(parse_duration("1h30m").unwrap(), Duration::from_secs(5400));
        for text in ["14", "-1d", "1 month", "d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
