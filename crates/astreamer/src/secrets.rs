//! Keeps a secret that was typed in the wrong place out of the messages that quote it.

use std::borrow::Cow;
use std::ops::Range;

const AGE_KEY_PREFIX: &str = "age-secret-key-";
/// A password is looked for this far, so that no text takes quadratic time.
const URL_LIMIT: usize = 4096;
/// What the name of a secret setting holds, in a connection string or a URL's query.
const SECRET_WORDS: [&str; 6] = ["password", "secret", "token", "signature", "_key", "accountkey"];

/// `text` with `***` in place of each of its [secrets](find_secrets).
///
/// ```
/// let hidden = astreamer::hide_secrets("could not open postgres://me:sesame@db/app");
/// assert_eq!(hidden, "could not open postgres://me:***@db/app");
/// ```
pub fn hide_secrets(text: &str) -> Cow<'_, str> {
    let (mut hidden, mut done) = (String::new(), 0);
    for secret in find_secrets(text) {
        hidden.extend([&text[done..secret.start], "***"]);
        done = secret.end;
    }
    if done == 0 { text.into() } else { (hidden + &text[done..]).into() }
}

/// Where `text` has an age secret key, the password of a URL, or the value of a setting such as
/// `password=`. The ranges ascend and do not overlap.
pub fn find_secrets(text: &str) -> Vec<Range<usize>> {
    let lowered = text.to_ascii_lowercase();
    let (mut secrets, mut from) = (Vec::new(), 0);
    while let Some(found) = lowered[from..].find(['-', ':', '=']) {
        let (before, after) = lowered.split_at(from + found + 1);
        let secret = match before.as_bytes()[before.len() - 1] {
            b'-' if before.ends_with(AGE_KEY_PREFIX) => age_key(after),
            b':' => url_password(after),
            b'=' if names_secret(&before[..before.len() - 1]) => setting_value(after),
            _ => None,
        };
        from = before.len();
        if let Some(secret) = secret.filter(|secret| !secret.is_empty()) {
            secrets.push(from + secret.start..from + secret.end);
            from += secret.end;
        }
    }
    secrets
}

fn age_key(text: &str) -> Option<Range<usize>> {
    Some(0..text.find(|it: char| !it.is_ascii_alphanumeric() && it != '-').unwrap_or(text.len()))
}

/// `text` follows a scheme. A URL that was taken for a path may have lost one of its slashes.
fn url_password(text: &str) -> Option<Range<usize>> {
    let authority = text.strip_prefix("//").or(text.strip_prefix('/'))?;
    let (user, rest) = authority.split_at(authority.find([':', '/', ' ', '\n'])?);
    let rest = rest.strip_prefix(':')?;
    // What stands before that colon may be a host, and then a port and a path follow.
    let after_port = rest.trim_start_matches(|it: char| it.is_ascii_digit());
    if after_port.len() < rest.len() && after_port.starts_with('/') {
        return None;
    }
    // A password that is not encoded may hold anything, also `@` and `/`.
    let token = rest.bytes().take(URL_LIMIT).take_while(|byte| !byte.is_ascii_whitespace());
    let (length, _) = token.enumerate().filter(|(_, byte)| *byte == b'@').last()?;
    let start = text.len() - authority.len() + user.len() + 1;
    Some(start..start + length)
}

fn names_secret(text: &str) -> bool {
    let mut words =
        text.trim_end_matches(' ').rsplit(|it: char| !it.is_alphanumeric() && it != '_');
    let name = words.next().unwrap_or("");
    name == "sig" || SECRET_WORDS.iter().any(|word| name.contains(word))
}

fn setting_value(text: &str) -> Option<Range<usize>> {
    let value = text.trim_start_matches(' ');
    let start = text.len() - value.len();
    // The message may have escaped the quotes, so the last one on the line is the safe end.
    if let Some(quoted) = value.strip_prefix('\'').or(value.strip_prefix("\\'")) {
        let (start, line) = (text.len() - quoted.len(), quoted.lines().next()?);
        return Some(start..start + line.rfind('\'').unwrap_or(line.len()));
    }
    let mut spaces = value.match_indices(char::is_whitespace).map(|(at, _)| at);
    let end = spaces.find(|at| !value[..*at].ends_with('\\')).unwrap_or(value.len());
    // The message's own closing quote and punctuation stay.
    Some(start..start + value[..end].trim_end_matches(['"', '\'', ':', ',']).len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_secret_is_hidden() {
        for (text, expected) in [
            ("\"AGE-SECRET-KEY-1QQ9Z\": absent", "\"AGE-SECRET-KEY-***\": absent"),
            ("age-secret-key-pq-1qq9z", "age-secret-key-***"),
            ("'postgres://me:p@ss/wörd@db/x' is", "'postgres://me:***@db/x' is"),
            ("/tmp/s3:/id:a=b@vault", "/tmp/s3:/id:***@vault"),
            ("\"host=a password=é\\ b\": no", "\"host=a password=***\": no"),
            ("sslpassword = 'a b' port=1", "sslpassword = '***' port=1"),
            ("PGPASSWORD=a az://b?sig=c d", "PGPASSWORD=*** az://b?sig=*** d"),
            ("password='a\nb", "password='***\nb"),
        ] {
            assert_eq!(hide_secrets(text), expected);
        }
    }

    #[test]
    fn other_text_stays() {
        for text in [
            "",
            "password=",
            "must start with \"AGE-SECRET-KEY-\"",
            "require_auth=password sslkey=/a/b",
            "s3://vault/10:30@db postgres://me@db:5432/a http://db:9000/a@b",
        ] {
            assert_eq!(hide_secrets(text), text);
        }
    }
}
