//! Which servers' certificates are trusted.

use std::process::Command;

use pgbase_client::Mode;
use pgbase_testkit::{Certificate, Cluster, Postgres, RunCommand, wait_until};

use crate::judge::{PASSWORD, User, assert_has, with_roles};

const AUTHORITY: &str = "basicConstraints=critical,CA:true";
const NAMED: &str = "subjectAltName=DNS:localhost";
/// With no extensions, OpenSSL before 3.2 makes version 1, which webpki does not read.
const BOTH_VERSIONS: [&str; 2] = ["", NAMED];
const FULL: &str = "sslmode=verify-full";
const ENCRYPTED: &str = "tls=TLS";

/// A server whose certificate can be changed, and a user who trusts `root`.
struct Stage {
    server: Cluster,
    user: User,
    root: Certificate,
}

impl Stage {
    fn new() -> Option<Self> {
        let (postgres, root) = (Postgres::at_least(18)?, Certificate::authority("root")?);
        let server = with_roles(postgres.cluster().tls(&root).setting("ssl_ca_file", ""));
        let user = User::of(&server).with("PGHOST", "localhost").with("PGHOSTADDR", "127.0.0.1");
        let stage = Self { server, user, root };
        stage.trust(&[&stage.root]);
        Some(stage)
    }

    fn trust(&self, certificates: &[&Certificate]) {
        let text: String = certificates.iter().map(|it| it.pem()).collect();
        self.user.write(".postgresql/root.crt", text);
    }

    fn serve(&self, chain: &[&Certificate]) {
        self.server.write_file("server.crt", chain.iter().map(|it| it.pem()).collect::<String>());
        self.server.write_file("server.key", chain[0].key_pem());
        // The postmaster logs this and reloads before it accepts another connection.
        let reloads = || self.server.log().matches("received SIGHUP").count();
        let before = reloads();
        self.server.sql("SELECT pg_reload_conf()");
        wait_until("the server reloads", || reloads() > before);
        assert!(!self.server.log().contains("was not reloaded"), "{}", self.server.log());
    }
}

#[test]
fn the_manuals_certificates_work_in_every_mode() {
    let Some(stage) = Stage::new() else { return };
    let Stage { user, root, .. } = &stage;
    let self_signed = Certificate::self_signed("localhost", "").unwrap();
    let middle = root.issue("middle", AUTHORITY, "");
    let (direct, indirect) = (root.issue("localhost", "", ""), middle.issue("localhost", "", ""));
    for (chain, trusted) in [
        (&[&self_signed][..], &[&self_signed][..]),
        (&[&direct], &[&self_signed, root]),
        (&[&indirect, &middle], &[root]),
        (&[&indirect], &[&middle, root]),
    ] {
        stage.serve(chain);
        stage.trust(trusted);
        user.connects("sslmode=require sslrootcert=/nonexistent", ENCRYPTED);
        user.connects("sslmode=verify-ca host=other.invalid", ENCRYPTED);
        user.connects(FULL, ENCRYPTED);
        user.connects(&format!("{FULL} ssl_max_protocol_version=TLSv1.2"), "tls=TLSv1.2");
        user.is_refused(&format!("{FULL} host=other.invalid"), "does not match");
        stage.trust(&[
            &Certificate::authority("root").unwrap(),
            &Certificate::authority("localhost").unwrap(),
        ]);
        user.is_refused(FULL, "was not issued by a root");
    }
}

#[test]
fn unsound_chains_are_refused() {
    let Some(stage) = Stage::new() else { return };
    let Stage { user, root, .. } = &stage;
    let middle = root.issue("middle", AUTHORITY, "");
    let last = root.issue("last", &format!("{AUTHORITY},pathlen:0"), "");
    let too_deep = last.issue("deep", AUTHORITY, "");
    let issuers = [
        (root.issue("server", "", ""), "the certificate"),
        (root.issue("server", "basicConstraints=CA:false", ""), "may not vouch"),
        (
            root.issue("signer", &format!("{AUTHORITY}\nkeyUsage=digitalSignature"), ""),
            "may not vouch",
        ),
        (
            root.issue("clients", &format!("{AUTHORITY}\nextendedKeyUsage=clientAuth"), ""),
            "may not vouch",
        ),
        (root.issue("old", AUTHORITY, "-days -1"), "\"old\" expired"),
        (
            root.issue("odd", &format!("{AUTHORITY}\n1.2.3.4=critical,DER:0500"), ""),
            "the certificate",
        ),
        (
            root.issue("far", &format!("{AUTHORITY}\nnameConstraints=permitted;DNS:a.invalid"), ""),
            "certificate",
        ),
    ];
    for extensions in BOTH_VERSIONS {
        stage.serve(&[&root.issue("localhost", extensions, "-days -1")]);
        user.is_refused("sslmode=verify-ca", "expired");
        stage.serve(&[&too_deep.issue("localhost", extensions, ""), &too_deep, &last]);
        user.is_refused(FULL, "may not vouch");
        for (issuer, expected) in &issuers {
            // Not `localhost`, since OpenSSL applies name constraints only to common names with a dot.
            let extensions = extensions.replace("localhost", "db.invalid");
            stage.serve(&[&issuer.issue("db.invalid", &extensions, ""), issuer]);
            user.is_refused(&format!("{FULL} host=db.invalid"), expected);
        }
        stage.serve(&[&middle.issue("localhost", extensions, ""), &middle, root]);
        user.connects(FULL, ENCRYPTED);
        stage.trust(&[&middle]);
        user.is_refused(FULL, "was not issued by a root");
        stage.trust(&[root]);
    }
    stage.serve(&[&root.issue("localhost", "extendedKeyUsage=clientAuth", "")]);
    user.is_refused(FULL, "not meant for servers");
    stage.serve(&[&Certificate::self_signed("localhost", "-addext keyUsage=keyCertSign").unwrap()]);
    user.is_refused(FULL, "not meant for servers");

    // The same root, dated again so that it has run out.
    let expired = user.write("expired", "");
    let mut redate = Command::new("openssl");
    redate.args(["x509", "-days", "-1", "-in"]).arg(root.path()).arg("-signkey").arg(root.key());
    redate.arg("-out").arg(&expired).run();
    stage.serve(&[&root.issue_for_host("localhost")]);
    user.with("PGSSLROOTCERT", expired).is_refused(FULL, "\"root\" expired");
}

#[test]
fn names_match_as_they_do_for_psql() {
    let Some(stage) = Stage::new() else { return };
    for (name, alternatives, good, bad) in [
        ("cn.invalid", "DNS:a.invalid,DNS:B.invalid", "a.invalid b.invalid", "cn.invalid"),
        ("x", "DNS:*.w.invalid", "a.w.invalid", "w.invalid a.b.w.invalid .w.invalid"),
        ("x", "DNS:a*.invalid,DNS:*", "a*.invalid", "ab.invalid localhost"),
        ("cn.invalid", "IP:127.0.0.1,IP:::1", "127.0.0.1 0:0::1 cn.invalid", "127.0.0.2"),
        ("127.0.0.2", "IP:127.0.0.1", "127.0.0.1", "127.0.0.2"),
        ("127.0.0.2", "DNS:127.0.0.1", "127.0.0.1 127.0.0.2", "127.0.0.3"),
    ] {
        stage.serve(&[&stage.root.issue(name, &format!("subjectAltName={alternatives}"), "")]);
        for host in good.split(' ') {
            stage.user.connects(&format!("{FULL} host={host}"), ENCRYPTED);
        }
        for host in bad.split(' ') {
            stage.user.is_refused(&format!("{FULL} host={host}"), "does not match");
        }
    }
}

#[test]
fn revocation_lists_are_obeyed() {
    let Some(stage) = Stage::new() else { return };
    let Stage { user, root, .. } = &stage;
    let middle = root.issue("middle", AUTHORITY, "");
    let impostor = Certificate::authority("middle").unwrap();
    for (extensions, version) in BOTH_VERSIONS.into_iter().zip(["", "-crlexts v2"]) {
        let server = middle.issue("localhost", extensions, "");
        stage.serve(&[&server, &middle]);
        let clean_root = root.revocation_list(&[], version);
        let clean_middle = middle.revocation_list(&[&impostor], version);
        let past = "-crl_lastupdate 20200101000000Z -crl_nextupdate 20200201000000Z";
        for (of_root, of_middle, expected) in [
            (
                &clean_root,
                &middle.revocation_list(&[&server], version),
                "\"localhost\" has been revoked",
            ),
            (
                &root.revocation_list(&[&middle], version),
                &clean_middle,
                "\"middle\" has been revoked",
            ),
            (&String::new(), &clean_middle, "no revocation list from \"root\""),
            (
                &clean_root,
                &impostor.revocation_list(&[], version),
                "no revocation list from \"middle\"",
            ),
            (&clean_root, &middle.revocation_list(&[], past), "out of date"),
        ] {
            user.write(".postgresql/root.crl", format!("{of_root}{of_middle}"));
            user.is_refused(FULL, expected);
        }
        let clean = user.write("clean", clean_root.clone() + &clean_middle);
        user.with("PGSSLCRL", clean).connects(FULL, ENCRYPTED);

        let directory = user.write("lists/root.crl", clean_root).with_file_name("");
        let with_list = |list: String| {
            user.write("lists/middle.crl", list);
            Command::new("openssl").arg("rehash").arg(&directory).run();
            user.with("PGSSLCRLDIR", &directory)
        };
        with_list(clean_middle).connects(FULL, ENCRYPTED);
        with_list(middle.revocation_list(&[&server], version)).is_refused(FULL, "revoked");
    }
    user.connects(&format!("{FULL} sslcrl=/nonexistent"), ENCRYPTED);
    assert_has(&user.warnings(), "ignoring sslcrl");
}

#[test]
fn the_hash_for_channel_binding_follows_the_certificate() {
    let Some(stage) = Stage::new() else { return };
    let user = stage.user.with("PGPASSWORD", PASSWORD).with("PGSSLROOTCERT", "/nonexistent");
    let bound = "user=by_scram sslmode=require channel_binding=require";
    let rsa = Certificate::self_signed("root", "").unwrap();
    for (issuer, options) in [
        (&stage.root, "-sha224"),
        (&stage.root, "-sha384"),
        (&stage.root, "-sha512"),
        (&rsa, "-sha256"),
        (&rsa, "-sha384"),
        (&rsa, "-sha512 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest"),
    ] {
        stage.serve(&[&issuer.issue("localhost", NAMED, options)]);
        user.connects(bound, "user=by_scram");
    }
    stage.serve(&[&Certificate::self_signed("localhost", "-newkey ed25519").unwrap()]);
    user.is_refused(bound, "names no hash");
    assert!(user.open("user=by_scram", Mode::Sql).unwrap().is_encrypted());
}
