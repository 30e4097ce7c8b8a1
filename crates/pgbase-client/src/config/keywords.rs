//! libpq's keywords.

/// What libpq knows about one keyword.
pub(super) struct Keyword {
    pub name: &'static str,
    /// The environment variable that supplies it, or empty.
    pub variable: &'static str,
    /// The value that goes without saying, or empty.
    pub default: &'static str,
    /// The first major version whose libpq knows it, or 13.
    pub since: u32,
}

const fn keyword(
    name: &'static str,
    variable: &'static str,
    default: &'static str,
    since: u32,
) -> Keyword {
    Keyword { name, variable, default, since }
}

/// In the order in which libpq lists them.
pub(super) const KEYWORDS: &[Keyword] = &[
    keyword("service", "PGSERVICE", "", 13),
    keyword("user", "PGUSER", "", 13),
    keyword("password", "PGPASSWORD", "", 13),
    keyword("passfile", "PGPASSFILE", "", 13),
    keyword("channel_binding", "PGCHANNELBINDING", "prefer", 13),
    keyword("connect_timeout", "PGCONNECT_TIMEOUT", "", 13),
    keyword("dbname", "PGDATABASE", "", 13),
    keyword("host", "PGHOST", "", 13),
    keyword("hostaddr", "PGHOSTADDR", "", 13),
    keyword("port", "PGPORT", "5432", 13),
    keyword("client_encoding", "PGCLIENTENCODING", "", 13),
    keyword("options", "PGOPTIONS", "", 13),
    keyword("application_name", "PGAPPNAME", "", 13),
    keyword("fallback_application_name", "", "pgbase", 13),
    keyword("keepalives", "", "1", 13),
    keyword("keepalives_idle", "", "", 13),
    keyword("keepalives_interval", "", "", 13),
    keyword("keepalives_count", "", "", 13),
    keyword("tcp_user_timeout", "", "", 13),
    keyword("sslmode", "PGSSLMODE", "prefer", 13),
    keyword("sslnegotiation", "PGSSLNEGOTIATION", "postgres", 17),
    keyword("sslcompression", "PGSSLCOMPRESSION", "0", 13),
    keyword("sslcert", "PGSSLCERT", "", 13),
    keyword("sslkey", "PGSSLKEY", "", 13),
    keyword("sslcertmode", "PGSSLCERTMODE", "allow", 16),
    keyword("sslpassword", "", "", 13),
    keyword("sslrootcert", "PGSSLROOTCERT", "", 13),
    keyword("sslcrl", "PGSSLCRL", "", 13),
    keyword("sslcrldir", "PGSSLCRLDIR", "", 14),
    keyword("sslsni", "PGSSLSNI", "1", 14),
    keyword("requirepeer", "PGREQUIREPEER", "", 13),
    keyword("require_auth", "PGREQUIREAUTH", "", 16),
    keyword("min_protocol_version", "PGMINPROTOCOLVERSION", "3.0", 18),
    keyword("max_protocol_version", "PGMAXPROTOCOLVERSION", "", 18),
    keyword("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", "TLSv1.2", 13),
    keyword("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", "", 13),
    keyword("gssencmode", "PGGSSENCMODE", "prefer", 13),
    keyword("krbsrvname", "PGKRBSRVNAME", "postgres", 13),
    keyword("gsslib", "PGGSSLIB", "", 13),
    keyword("gssdelegation", "PGGSSDELEGATION", "0", 16),
    keyword("replication", "", "", 13),
    keyword("target_session_attrs", "PGTARGETSESSIONATTRS", "any", 13),
    keyword("load_balance_hosts", "PGLOADBALANCEHOSTS", "disable", 16),
    keyword("scram_client_key", "", "", 18),
    keyword("scram_server_key", "", "", 18),
    keyword("oauth_issuer", "", "", 18),
    keyword("oauth_client_id", "", "", 18),
    keyword("oauth_client_secret", "", "", 18),
    keyword("oauth_scope", "", "", 18),
    keyword("sslkeylogfile", "", "", 18),
];

pub(super) fn find(name: &[u8]) -> Option<&'static Keyword> {
    KEYWORDS.iter().find(|keyword| keyword.name.as_bytes() == name)
}

/// Whether a keyword's value must never be shown.
pub(super) fn is_secret(name: &[u8]) -> bool {
    [&b"password"[..], b"_secret", b"_key"].iter().any(|ending| name.ends_with(ending))
}
