//! Settings written out again, for a standby's `primary_conninfo`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pgbase_core::Context;

use super::Settings;
use super::keywords::KEYWORDS;

/// The first version whose standbys use a `dbname`, to synchronise slots.
const DBNAME_SINCE: u32 = 17;

impl Settings {
    /// `password_file` is the one that supplied the password, if any did.
    pub fn standby_conninfo(
        &self,
        major: u32,
        password_file: Option<&Path>,
        context: &Context,
    ) -> String {
        let mut pairs = Vec::new();
        for keyword in KEYWORDS.iter().filter(|keyword| keyword.since <= major) {
            let (given, default) = (self.values.bytes(keyword.name), keyword.default.as_bytes());
            let value = match keyword.name {
                // The service's settings are written in its place, and the standby sets the others.
                "service" | "replication" | "fallback_application_name" | "sslkeylogfile" => None,
                "dbname" if major < DBNAME_SINCE => None,
                // The standby runs as another user, or with another home or PGPORT.
                "user" => Some(&self.user[..]),
                "port" => given.or(Some(default)),
                "passfile" => given.or(password_file.map(|file| file.as_os_str().as_bytes())),
                "password" => self.given_password(),
                "target_session_attrs" if major < 14 => given.filter(|it| *it == b"read-write"),
                _ => given.filter(|value| *value != default),
            };
            match value.map(str::from_utf8) {
                Some(Ok(value)) => pairs.push(format!("{}={}", keyword.name, quote(value))),
                Some(Err(_)) => context.warn(format_args!(
                    "{} is left out of primary_conninfo, since its value is not UTF-8",
                    keyword.name
                )),
                None => {}
            }
        }
        pairs.join(" ")
    }
}

fn quote(value: &str) -> String {
    if value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.".contains(&byte)) {
        return value.into();
    }
    format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
}
