//! Keeps secrets out of messages, wherever on the command line they were typed.

use std::sync::LazyLock;

use pgbase::astreamer::{find_secrets, hide_secrets};

/// Anything shorter is likely to occur in a message by chance, so it counts only in quotes.
const DISTINCT_LENGTH: usize = 4;
/// Where flags split their values, and so may quote a part of a secret without what marks it as one.
const SEPARATORS: [char; 5] = [',', '=', ':', '/', '@'];

/// The secrets among the arguments, in each form that a message may give them, the longest first.
static MISPLACED: LazyLock<Vec<String>> = LazyLock::new(|| {
    let arguments: Vec<String> =
        std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()).collect();
    let mut forms = Vec::new();
    for secret in arguments.windows(2).flat_map(|pair| secrets_in(&pair[0], &pair[1])) {
        for part in secret.split(SEPARATORS).chain([secret]).filter(|part| !part.is_empty()) {
            let quoted = format!("{part:?}");
            forms.extend([part.into(), quoted[1..quoted.len() - 1].into()]);
            forms.push(super::escape::for_terminal(part));
        }
    }
    forms.sort_by_key(|form: &String| std::cmp::Reverse(form.len()));
    forms
});

/// Whether `flag` is `short`, or `long` or a start of it.
fn is_flag(flag: &str, short: &str, long: &str) -> bool {
    flag == short || (flag.len() > "--x".len() && long.starts_with(flag))
}

fn secrets_in<'a>(previous: &str, argument: &'a str) -> Vec<&'a str> {
    let (flag, value) = argument.split_once('=').unwrap_or((argument, ""));
    // This flag takes no value, so what seems to be one is the password itself.
    if is_flag(flag, "-W", "--password") {
        return vec![value];
    }
    if is_flag(previous, "-W", "--password") && !argument.starts_with('-') {
        return vec![argument];
    }
    // A connection string is never quoted, and to blank a password that is also the name of a role
    // would give it away.
    if is_flag(previous, "-d", "--dbname")
        || is_flag(flag, "-d", "--dbname")
        || flag.starts_with("-d")
    {
        return Vec::new();
    }
    // In a message a space ends a URL, but an argument is one URL to its end.
    let is_url = argument.split(' ').next().is_some_and(|word| word.contains("://"));
    let searched = if is_url { argument.replace(' ', "_") } else { argument.into() };
    find_secrets(&searched).into_iter().map(|secret| &argument[secret]).collect()
}

/// `message` with `***` in place of each secret.
pub fn hide(message: &str) -> String {
    let mut message = message.to_owned();
    for secret in MISPLACED.iter() {
        if secret.len() >= DISTINCT_LENGTH {
            message = message.replace(secret, "***");
        } else {
            message = message.replace(&format!("'{secret}'"), "'***'");
        }
    }
    hide_secrets(&message).into()
}

/// Hides the secrets that a usage error repeats.
pub fn hide_in(error: &mut clap::Error) {
    let shown = error.render().to_string();
    let hidden = hide(&shown);
    if error.use_stderr() && hidden != shown {
        *error = clap::Error::raw(error.kind(), hidden.trim_start_matches("error: "));
    }
}
