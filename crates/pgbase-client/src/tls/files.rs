//! Root certificates and revocation lists, from where libpq looks for them.

use std::path::{Path, PathBuf};

use pgbase_core::Context;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};

use super::Outcome;
use super::revocation::List;
use crate::config::{Settings, SslMode, encoding_fault, read_file};

#[derive(Debug)]
pub(super) struct Trust {
    pub certificates: Vec<CertificateDer<'static>>,
    /// Where they came from, for messages.
    pub origin: String,
    /// `None` if revocation is not checked.
    pub revocation_lists: Option<Vec<CertificateRevocationListDer<'static>>>,
}

/// The file that a keyword names, or else its default in `~/.postgresql`.
pub(super) fn locate(settings: &Settings, keyword: &str, default: &str) -> Option<PathBuf> {
    let usual = || settings.environment.in_home(&format!(".postgresql/{default}"));
    settings.values.path(keyword).or_else(usual)
}

pub(super) fn is_absent(file: &Path) -> bool {
    use std::io::ErrorKind::{NotADirectory, NotFound};
    file.metadata().is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
}

/// A file that was named is left out only if it is surely absent, since a check goes with it. A
/// default may lie in a home that is closed to this user.
fn is_to_be_read(file: &Path, is_named: bool) -> bool {
    if is_named { !is_absent(file) } else { file.exists() }
}

pub(super) fn read(what: &str, path: &Path) -> Outcome<Vec<u8>> {
    let contents =
        read_file(path).map_err(|why| format!("could not read {what} {path:?}: {why}"))?;
    // OpenSSL reads past this mark.
    let contents = contents.strip_prefix(b"\xef\xbb\xbf").map(Vec::from).unwrap_or(contents);
    match encoding_fault(&contents) {
        Some(fault) => Err(format!("could not read {what} {path:?}: {fault}")),
        None => Ok(contents),
    }
}

/// Never empty.
pub(super) fn read_pem<T: PemObject>(what: &str, path: &Path) -> Outcome<Vec<T>> {
    let objects = T::pem_slice_iter(&read(what, path)?).collect::<Result<Vec<_>, _>>();
    let objects = objects.ok().filter(|objects| !objects.is_empty());
    objects.ok_or_else(|| format!("could not read {what} {path:?}: it is not one in PEM format"))
}

/// `None` if any certificate will do. A root file that exists is used whatever the `sslmode`.
pub(super) fn trust(settings: &Settings, context: &Context) -> Outcome<Option<Trust>> {
    if settings.uses_system_roots() {
        if ["sslcrl", "sslcrldir"].iter().any(|it| settings.values.bytes(it).is_some()) {
            context.warn("sslcrl and sslcrldir have no effect with sslrootcert=system");
        }
        let (certificates, origin) = (system_roots(settings)?, "the system's store".into());
        return Ok(Some(Trust { certificates, origin, revocation_lists: None }));
    }
    let is_named = settings.values.path("sslrootcert").is_some();
    match locate(settings, "sslrootcert", "root.crt") {
        Some(file) if is_to_be_read(&file, is_named) => Ok(Some(Trust {
            certificates: read_pem("root certificate file", &file)?,
            origin: format!("{file:?}"),
            revocation_lists: revocation_lists(settings, context)?,
        })),
        _ if settings.ssl_mode < SslMode::VerifyCa => Ok(None),
        file => Err(format!(
            "root certificate file {:?} does not exist; name one with sslrootcert, or use the \
             system's roots with sslrootcert=system",
            file.unwrap_or("~/.postgresql/root.crt".into())
        )),
    }
}

fn system_roots(settings: &Settings) -> Outcome<Vec<CertificateDer<'static>>> {
    let variable = |name| settings.environment.get(name).map(PathBuf::from);
    let found = match (variable("SSL_CERT_FILE"), variable("SSL_CERT_DIR")) {
        (file, directory) if file.is_some() || directory.is_some() => {
            let directories = directory.iter().flat_map(std::env::split_paths);
            let mut found = rustls_native_certs::load_certs_from_paths(file.as_deref(), None);
            for directory in directories {
                let more = rustls_native_certs::load_certs_from_paths(None, Some(&directory));
                found.certs.extend(more.certs);
                found.errors.extend(more.errors);
            }
            found
        }
        _ => rustls_native_certs::load_native_certs(),
    };
    match (found.certs, found.errors.first()) {
        (roots, _) if !roots.is_empty() => Ok(roots),
        (_, Some(cause)) => Err(format!("could not read the system's root certificates: {cause}")),
        (_, None) => Err("this system has no root certificates".into()),
    }
}

fn revocation_lists(
    settings: &Settings,
    context: &Context,
) -> Outcome<Option<Vec<CertificateRevocationListDer<'static>>>> {
    let (named, directory) = (settings.values.path("sslcrl"), settings.values.path("sslcrldir"));
    if let Some(file) = named.as_ref().filter(|file| is_absent(file)) {
        context.warn(format_args!("ignoring sslcrl: {file:?} does not exist"));
    }
    let is_named = named.is_some();
    let file = if directory.is_some() { named } else { locate(settings, "sslcrl", "root.crl") };
    let mut files = Vec::from_iter(file.filter(|file| is_to_be_read(file, is_named)));
    match directory {
        None if files.is_empty() => return Ok(None),
        None => {}
        Some(directory) => {
            let unreadable = |cause| format!("could not read sslcrldir {directory:?}: {cause}");
            for entry in directory.read_dir().map_err(unreadable)? {
                files.extend(Some(entry.map_err(unreadable)?.path()).filter(|it| is_rehashed(it)));
            }
        }
    }
    let mut lists = Vec::new();
    for file in files {
        let found = read_pem::<CertificateRevocationListDer<'_>>("revocation list", &file)?;
        if found.iter().any(|der| List::parse(der).is_none()) {
            return Err(format!("the revocation list {file:?} is malformed"));
        }
        lists.extend(found);
    }
    Ok(Some(lists))
}

/// `openssl rehash` names a list `HASH.r0`, `HASH.r1` and so on.
fn is_rehashed(file: &Path) -> bool {
    let number = file.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
    number.is_some_and(|number| number.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_file_that_cannot_be_inspected_is_not_taken_for_absent() {
        let too_long = Path::new("/").join("x".repeat(5000));
        assert!(is_to_be_read(&too_long, true));
        assert!(!is_to_be_read(&too_long, false));
        assert!(!is_to_be_read(Path::new("/dev/null/root.crt"), true));
    }
}
