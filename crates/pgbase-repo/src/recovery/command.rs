//! Commands for a server's shell.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pgbase_core::{Error, Result};

/// A command that a server runs, whose every word stays text.
///
/// It ends up in a configuration file and in the server's log, so it must hold no secret. The server
/// runs it in the data directory, so paths in it must be absolute.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ShellCommand {
    variables: Vec<OsString>,
    words: Vec<OsString>,
}

impl ShellCommand {
    /// Runs the file `program`, which may be given relative to the current directory.
    pub fn new(program: impl AsRef<Path>) -> Result<Self> {
        let program = program.as_ref();
        let path = std::path::absolute(program).map_err(|it| Error::file("find", program, it))?;
        Ok(Self { variables: Vec::new(), words: vec![path.into()] })
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.words.push(argument.as_ref().into());
        self
    }

    /// Sets a variable of the command's environment.
    pub fn env(mut self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        let mut assignment = OsString::from(format!("{name}="));
        assignment.push(OsStr::from_bytes(&quote(value.as_ref())));
        self.variables.push(assignment);
        self
    }

    /// The command as the value of a setting such as `archive_command`, in which `%` is special.
    pub fn to_setting(&self) -> Vec<u8> {
        let variables = self.variables.iter().map(|it| it.as_bytes().to_vec());
        let words: Vec<_> = variables.chain(self.words.iter().map(|it| quote(it))).collect();
        words.join(&b' ').split(|byte| *byte == b'%').collect::<Vec<_>>().join(&b"%%"[..])
    }
}

fn quote(word: &OsStr) -> Vec<u8> {
    let word = word.as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-:".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) {
        return word.into();
    }
    let escaped = word.split(|byte| *byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
    [b"'", &escaped[..], b"'"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_gives_back_every_word() {
        for word in ["", "a b", "it's", "\"$HOME\" `id` \\n", "%f %% 100%", "a\nb", "*;#~", "é=1"]
        {
            let command = ShellCommand::new("/bin/sh").unwrap().env("WORD", word);
            let command = command.arg("-c").arg(r#"printf '%s|%s' "$WORD" "$0""#).arg(word);
            let setting = String::from_utf8(command.to_setting()).unwrap();
            assert!(!setting.replace("%%", "").contains('%'), "{setting}");
            let mut shell = std::process::Command::new("/bin/sh");
            let output = shell.arg("-c").arg(setting.replace("%%", "%")).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{word}|{word}"));
        }
    }
}
