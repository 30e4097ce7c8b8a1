//! Finding out whether a service keeps to the condition of a write.

use astreamer::ErrorKind;
use pgbase_core::CancelToken;
use pgbase_object_store::BucketStorage;
use pgbase_storage::Storage;
use pgbase_testkit::{HttpFault, HttpProxy, S3Server};

#[test]
fn a_service_that_ignores_conditions_is_refused() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, cancel) = (server.prefix(), CancelToken::new());
    let via = |port: u16| {
        BucketStorage::from_variables(&prefix.url(), S3Server::variables(port)).unwrap()
    };
    let direct = via(server.port());
    direct.check_write_once(&cancel).unwrap();

    // With the object removed before each write, no condition ever fails.
    let proxy = HttpProxy::start(server.port(), move |request| {
        if request.method == "PUT" {
            let (_, name) = request.target.rsplit_once('/').unwrap();
            direct.delete(name, &CancelToken::new()).unwrap();
        }
        HttpFault::None
    });
    let error = via(proxy.port()).check_write_once(&cancel).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    assert!(error.to_string().contains("If-None-Match"), "{error}");
    prefix.assert_empty();
}
