//! Certificates, made by the `openssl` program.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use crate::{RunCommand, Scratch, require_program};

/// Elliptic keys take no time to make.
const QUICK_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1";

/// A certificate and its private key, in PEM files that go away with the last clone.
#[derive(Clone, Debug)]
pub struct Certificate(Arc<Scratch>);

impl Certificate {
    /// A new root authority, or else [`skip`](crate::skip)s for lack of `openssl`.
    #[track_caller]
    pub fn authority(name: &str) -> Option<Self> {
        Self::self_signed(name, QUICK_KEY)
    }

    /// A self-signed certificate, with more options for `openssl req`. With none, it is the first
    /// recipe in PostgreSQL's manual: an RSA key, marked as an authority, with only a common name.
    #[track_caller]
    pub fn self_signed(name: &str, options: &str) -> Option<Self> {
        require_program("openssl", "openssl")?;
        let made = Self(Arc::default());
        made.request(name, &format!("-x509 -days 365 -out crt {options}"));
        Some(made)
    }

    /// Issues a certificate for a host, which it names in its `subjectAltName`.
    #[track_caller]
    pub fn issue_for_host(&self, host: &str) -> Self {
        self.issue(host, &format!("subjectAltName=DNS:{host}"), "")
    }

    /// Issues a certificate with these extensions, one to a line, and more options for
    /// `openssl x509`. With no extensions it is made as in PostgreSQL's manual, which gives X.509
    /// version 1 before OpenSSL 3.2.
    #[track_caller]
    pub fn issue(&self, name: &str, extensions: &str, options: &str) -> Self {
        let made = Self(Arc::default());
        made.request(name, &format!("{QUICK_KEY} -out csr"));
        let mut sign = made.openssl("x509 -req -in csr -text -days 365 -out crt -CAcreateserial");
        sign.args(["-CAserial", "serial", "-CA"]).arg(self.path()).arg("-CAkey").arg(self.key());
        if !extensions.is_empty() {
            std::fs::write(made.0.join("extensions"), extensions).expect("a scratch file");
            sign.args(["-extfile", "extensions"]);
        }
        sign.args(options.split_whitespace()).run();
        made
    }

    /// This authority's revocation list in PEM, with more options for `openssl ca -gencrl`.
    #[track_caller]
    pub fn revocation_list(&self, revoked: &[&Self], options: &str) -> String {
        const SETTINGS: &str = "[ca]\ndefault_ca=it\n[it]\ndatabase=index\ndefault_md=sha256\n\
            default_crl_days=30\nunique_subject=no\n[v2]\nauthorityKeyIdentifier=keyid\n";
        let work = Self(Arc::default());
        std::fs::write(work.0.join("settings"), SETTINGS).expect("a scratch file");
        std::fs::write(work.0.join("index"), "").expect("a scratch file");
        let authority = |arguments: &str| {
            let mut command = work.openssl(&format!("ca -config settings {arguments}"));
            command.arg("-cert").arg(self.path()).arg("-keyfile").arg(self.key());
            command
        };
        for certificate in revoked {
            authority("").arg("-revoke").arg(certificate.path()).run();
        }
        authority(&format!("-gencrl {options}")).run() + "\n"
    }

    /// The certificate's file.
    pub fn path(&self) -> PathBuf {
        self.0.join("crt")
    }

    /// The key's file, which only this user can read.
    pub fn key(&self) -> PathBuf {
        self.0.join("key")
    }

    /// The contents of the certificate's file.
    pub fn pem(&self) -> String {
        read(&self.path())
    }

    /// The contents of the key's file.
    pub fn key_pem(&self) -> String {
        read(&self.key())
    }

    #[track_caller]
    fn request(&self, name: &str, options: &str) {
        let mut request = self.openssl(&format!("req -new -nodes -text -keyout key {options}"));
        request.args(["-subj", &format!("/CN={name}")]).run();
        crate::scratch::set_mode(&self.key(), 0o600);
    }

    fn openssl(&self, arguments: &str) -> Command {
        let mut command = Command::new("openssl");
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command
    }
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
