//! A real S3 server on loopback: SeaweedFS.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::UNIX_EPOCH;

use crate::seaweedfs::{Shared, Weed, find_seaweedfs};
use crate::server::Port;
use crate::{Certificate, RunCommand, Scratch, clean_command, require_program, skip, wait_until};

const KEY_ID: &str = "pgbase-test";
pub(crate) const SECRET: &str = "pgbase-test-secret";
const REGION: &str = "us-east-1";

/// An S3 server with one bucket, which listens only on loopback and sends no telemetry.
///
/// Its methods look at the bucket through `curl`, so they judge our client independently.
#[derive(Debug)]
pub struct S3Server {
    port: u16,
    /// Absent if another test program started the server.
    weed: Option<Weed>,
    /// Keeps this program's prefixes apart from earlier ones'. A process id could recur in a run.
    joined_at_millis: u128,
}

impl S3Server {
    /// The bucket's name.
    pub const BUCKET: &str = "backups";

    /// The key of [`variables`](Self::variables), and a second one with the same secret.
    pub const KEY_IDS: [&str; 2] = [KEY_ID, "pgbase-test-next"];

    /// The server that all tests share, or else [`skip`]s. Under `cargo test` on Linux it serves
    /// the later test programs too and ends with cargo; otherwise it ends with this process.
    #[track_caller]
    pub fn shared() -> Option<&'static Self> {
        static SHARED: LazyLock<Result<S3Server, String>> = LazyLock::new(|| {
            find_seaweedfs().map(|program| match Weed::shared(&program) {
                Shared::Started(weed) => S3Server::once_ready(weed.port(), Some(weed)),
                Shared::Found(port) => S3Server::once_ready(port, None),
            })
        });
        require_program("curl", "curl")?;
        SHARED.as_ref().inspect_err(|why| skip(why)).ok()
    }

    /// A server of its own that also speaks TLS with `certificate`, and the port on which it does.
    pub fn with_tls(certificate: &Certificate) -> Result<(Self, u16), String> {
        let port = Port::claim();
        let weed = Weed::start(&find_seaweedfs()?, Some((certificate, port.number)));
        Ok((Self::once_ready(weed.port(), Some(weed)), port.number))
    }

    fn once_ready(port: u16, weed: Option<Weed>) -> Self {
        let joined_at_millis = UNIX_EPOCH.elapsed().unwrap().as_millis();
        let mut server = Self { port, weed, joined_at_millis };
        wait_until("the S3 server stores an object", || {
            if let Some(weed) = &mut server.weed {
                weed.assert_running();
            }
            let _it_may_exist = server.curl("").args(["-X", "PUT"]).try_run();
            server.curl("/ready").args(["-X", "PUT", "--data-binary", "yes"]).try_run().is_ok()
        });
        server
    }

    /// Its loopback port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Static credentials, and the endpoint on a loopback `port`: the server's, or a proxy's.
    ///
    /// Naming a proxy makes the client ignore the environment's, and keeps a request for any other
    /// host on loopback too.
    pub fn variables(port: u16) -> Vec<(&'static str, String)> {
        let endpoint = format!("http://127.0.0.1:{port}");
        vec![
            ("AWS_ACCESS_KEY_ID", KEY_ID.into()),
            ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
            ("AWS_REGION", REGION.into()),
            ("AWS_ENDPOINT_URL", endpoint.clone()),
            ("AWS_PROXY_URL", endpoint),
            ("AWS_PROXY_EXCLUDES", "127.0.0.1".into()),
        ]
    }

    /// A prefix that no other test has.
    pub fn prefix(&self) -> S3Prefix<'_> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Relaxed);
        S3Prefix { server: self, prefix: format!("test/{}-{number}", self.joined_at_millis) }
    }

    /// The URL of a new prefix in a bucket whose Object Lock keeps every object for a day.
    pub fn locked_url(&self) -> String {
        const RULE: &str = "<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled>\
            <Rule><DefaultRetention><Mode>COMPLIANCE</Mode><Days>1</Days></DefaultRetention></Rule>\
            </ObjectLockConfiguration>";
        // This makes the bucket's name longer.
        let suffix = format!("-locked-{}", self.joined_at_millis);
        let create = ["-X", "PUT", "-H", "x-amz-bucket-object-lock-enabled: true"];
        let _it_may_exist = self.curl(&suffix).args(create).try_run();
        self.curl(&format!("{suffix}?object-lock="))
            .args(["-X", "PUT", "--data-binary", RULE])
            .run();
        format!("s3://{}{suffix}/{}", Self::BUCKET, self.prefix().prefix)
    }

    /// A signed request for what follows the bucket's name. Older versions of `curl` sign a query
    /// as it is given, so it must be sorted and encoded.
    fn curl(&self, target: &str) -> Command {
        let mut curl = clean_command("curl");
        curl.args(["-q", "--silent", "--show-error", "--fail-with-body", "--noproxy", "*"])
            .args(["--max-time", "120", "--aws-sigv4", &format!("aws:amz:{REGION}:s3")])
            .args(["--user", &format!("{KEY_ID}:{SECRET}")])
            .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
            .args(["-H", "Content-Type: application/octet-stream"])
            .arg(format!("http://127.0.0.1:{}/{}{target}", self.port(), Self::BUCKET));
        curl
    }
}

/// The place of one backup in an [`S3Server`].
#[derive(Debug)]
pub struct S3Prefix<'a> {
    server: &'a S3Server,
    prefix: String,
}

impl S3Prefix<'_> {
    /// Its `s3://` URL.
    pub fn url(&self) -> String {
        format!("s3://{}/{}", S3Server::BUCKET, self.prefix)
    }

    /// The names of its objects, in order.
    pub fn objects(&self) -> Vec<String> {
        self.keys(&format!("?list-type=2&prefix={}%2F", self.prefix.replace('/', "%2F")))
    }

    /// The names for which multipart uploads are open, in order.
    pub fn uploads(&self) -> Vec<String> {
        self.keys("?uploads=")
    }

    fn keys(&self, query: &str) -> Vec<String> {
        let (xml, start) = (self.server.curl(query).run(), format!("<Key>{}/", self.prefix));
        let name = |rest: &str| rest.split('<').next().unwrap_or_default().to_owned();
        let mut names: Vec<String> = xml.split(&start).skip(1).map(name).collect();
        names.sort();
        names
    }

    /// Expects neither objects nor open uploads.
    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!((self.objects(), self.uploads()), (vec![], vec![]), "left in {}", self.url());
    }

    /// Stores an object.
    pub fn put(&self, name: &str, contents: &[u8]) {
        let scratch = Scratch::new();
        fs::write(scratch.join("object"), contents).unwrap();
        self.curl(name).arg("--upload-file").arg(scratch.join("object")).run();
    }

    /// Stores every file below `directory`, under its path from there.
    pub fn upload(&self, directory: &Path) {
        let find = ["-type", "f", "-printf", "%P\n"];
        let listing = Command::new("find").arg(directory).args(find).run();
        for names in listing.lines().collect::<Vec<_>>().chunks(500) {
            let mut curl = self.curl(names[0]);
            // SeaweedFS fails some writes while it adds room.
            curl.args(["--parallel", "--retry", "5", "--upload-file", names[0]])
                .current_dir(directory);
            for name in &names[1..] {
                let (port, bucket) = (self.server.port(), S3Server::BUCKET);
                curl.arg(format!("http://127.0.0.1:{port}/{bucket}/{}/{name}", self.prefix));
                curl.args(["--upload-file", name]);
            }
            curl.run();
        }
    }

    /// Reads an object.
    pub fn get(&self, name: &str) -> Vec<u8> {
        let scratch = Scratch::new();
        self.curl(name).arg("--output").arg(scratch.join("object")).run();
        fs::read(scratch.join("object")).unwrap()
    }

    /// Removes an object.
    pub fn delete(&self, name: &str) {
        self.curl(name).args(["-X", "DELETE"]).run();
    }

    /// Copies all objects into a new directory.
    pub fn download(&self, directory: &Path) {
        fs::create_dir(directory).unwrap();
        for name in self.objects() {
            self.curl(&name).arg("--output").arg(directory.join(&name)).run();
        }
    }

    fn curl(&self, name: &str) -> Command {
        self.server.curl(&format!("/{}/{name}", self.prefix))
    }
}
