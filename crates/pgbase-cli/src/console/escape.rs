//! Keeps text from files, servers and arguments from acting on a terminal.

use clap::error::ContextValue;
use serde_json::Value;

/// Control characters, and those that end a line or change the direction of writing.
fn acts(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace(text: &str, escape: impl Fn(char) -> String) -> String {
    text.chars().map(|it| if acts(it) { escape(it) } else { it.into() }).collect()
}

pub fn for_terminal(text: &str) -> String {
    replace(text, |character| character.escape_default().collect())
}

/// One line of JSON. The format itself demands the escaping of only some of these characters.
pub fn json(value: &Value) -> String {
    replace(&value.to_string(), |character| format!("\\u{:04x}", u32::from(character)))
}

/// Escapes the arguments that a usage error repeats, which a shell may have taken from file names,
/// and hides the secrets among them.
pub fn arguments_in(error: &mut clap::Error) {
    let mut escaped = Vec::new();
    for (kind, value) in error.context() {
        if let ContextValue::String(text) = value
            && text.contains(acts)
        {
            escaped.push((kind, for_terminal(text)));
        }
    }
    for (kind, text) in escaped {
        error.insert(kind, ContextValue::String(text));
        // It repeats the argument.
        error.remove(clap::error::ContextKind::Suggested);
    }
    super::secrets::hide_in(error);
}
