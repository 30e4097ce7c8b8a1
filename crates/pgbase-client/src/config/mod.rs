//! Where and how to connect.

mod parse;

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::ClientError;

/// The keywords that are honoured, each with the variable that supplies its default.
const KEYWORDS: [(&str, &str); 10] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
];

/// Connection settings, under libpq's keywords. What is not set here comes from the `PG*`
/// variables when connecting.
#[derive(Clone, Default)]
pub struct Config {
    values: BTreeMap<&'static str, String>,
}

impl Config {
    /// No settings, so that the environment decides.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets one keyword. Fails if this client does not know it.
    pub fn set(mut self, keyword: &str, value: impl Into<String>) -> Result<Self, ClientError> {
        let known = KEYWORDS.iter().find(|known| known.0 == keyword);
        let unknown = || ClientError::Config(format!("the option {keyword:?} is not supported"));
        self.values.insert(known.ok_or_else(unknown)?.0, value.into());
        Ok(self)
    }

    pub(crate) fn get(&self, keyword: &str) -> Option<String> {
        let from_environment =
            || std::env::var(KEYWORDS.iter().find(|known| known.0 == keyword)?.1).ok();
        self.values
            .get(keyword)
            .cloned()
            .or_else(from_environment)
            .filter(|value| !value.is_empty())
    }

    pub(crate) fn number<T: FromStr>(&self, keyword: &str) -> Result<Option<T>, ClientError> {
        let invalid = |value| ClientError::Config(format!("invalid {keyword} {value:?}"));
        self.get(keyword).map(|value| value.trim().parse().map_err(|_| invalid(value))).transpose()
    }
}

/// Reads `keyword=value` pairs, or a `postgresql://` URI.
impl FromStr for Config {
    type Err = ClientError;

    fn from_str(text: &str) -> Result<Self, ClientError> {
        let pairs = parse::pairs(text).map_err(|problem| ClientError::Config(problem.into()))?;
        pairs
            .into_iter()
            .try_fold(Self::new(), |config, (keyword, value)| config.set(&keyword, value))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.values.iter().filter(|(keyword, _)| **keyword != "password");
        f.debug_map().entries(shown).finish()
    }
}
