//! A service whose certificate comes from the user's own authority.
//!
//! The test waits long for a server of its own, so this module's name sorts first.

use pgbase_core::Context;
use pgbase_object_store::BucketStore;
use pgbase_testkit::{Certificate, S3Server};

use crate::support::*;

#[test]
fn a_spooled_part_trusts_the_users_authority() {
    let Some(_) = S3Server::shared() else { return };
    let Some(authority) = Certificate::authority("bucket") else { return };
    let certificate = authority.issue("127.0.0.1", "subjectAltName=IP:127.0.0.1", "");
    let (server, port) = S3Server::with_tls(&certificate).unwrap();
    let (prefix, mut variables) = (server.prefix(), S3Server::variables(port));
    variables.retain(|it| it.0 != "AWS_ENDPOINT_URL");
    variables.push(("AWS_ENDPOINT_URL", format!("https://127.0.0.1:{port}")));
    variables.push(("AWS_CA_BUNDLE", authority.path().display().to_string()));
    let store = BucketStore::from_variables(&prefix.url(), variables).unwrap();
    back_up(store.memory_limit(0), &Context::new(), &[(MANIFEST, b"{}")]).unwrap();
    assert_eq!(prefix.get(MANIFEST), b"{}");
}
