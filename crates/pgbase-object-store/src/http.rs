//! Sits between the object_store crate and its HTTP client, to say which replies are worth a retry.
//!
//! That crate's own retries are off. They repeat a signature that may have expired, count a long
//! upload's time against their deadline, and skip some requests that are safe for us to repeat. Its
//! errors do not give a reply's status, so a passing failure becomes an [`HttpError`] here.

use async_trait::async_trait;
use futures_util::StreamExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{ClientOptions, HeaderValue};

/// For any reply but an object's contents. A full page of a listing takes a few megabytes.
const REPLY_LIMIT: usize = 32 << 20;

tokio::task_local! {
    /// Whether the upload that this task completes must not replace an object. The object_store
    /// crate cannot ask that of S3, so the header is added here.
    pub(crate) static ONLY_IF_ABSENT: bool;
}

#[derive(Debug)]
pub(crate) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // The client takes the process's provider, and panics without one. One that is there stays.
        #[allow(deprecated, reason = "a program that needs post-quantum TLS installs its own")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Ok(HttpClient::new(Service(ReqwestConnector::default().connect(options)?)))
    }
}

#[derive(Debug)]
struct Service(HttpClient);

#[async_trait]
impl HttpService for Service {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wants_contents = request.headers().contains_key("range");
        let is_post = request.method() == "POST";
        let signature = request.headers().get("authorization");
        let is_s3 = signature.is_some_and(|signature| signature.as_bytes().starts_with(b"AWS4"));
        let completes = is_post && request.uri().query().is_some_and(|it| it.contains("uploadId"));
        if is_s3 && completes && ONLY_IF_ABSENT.try_get().unwrap_or(false) {
            request.headers_mut().insert("if-none-match", HeaderValue::from_static("*"));
        }
        let response = self.0.execute(request).await?;
        let status = response.status();
        if wants_contents && status.is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let (mut frames, mut body) = (body.bytes_stream(), Vec::new());
        while let Some(frame) = frames.next().await.transpose()? {
            if body.len() + frame.len() > REPLY_LIMIT {
                return Err(failure(format!("the reply is longer than {REPLY_LIMIT} bytes")));
            }
            body.extend_from_slice(&frame);
        }

        let text = String::from_utf8_lossy(&body);
        let code = element(&text, "Code");
        let is_passing = match status.as_u16() {
            408 | 429 | 500 | 502..=504 => true,
            400 => code == Some("RequestTimeout"),
            // S3 says 200 before it has joined the parts, and may fail afterwards.
            200 => is_post && matches!(code, Some("InternalError" | "SlowDown")),
            _ => false,
        };
        if is_passing {
            let code = code.map(|code| format!(" ({code:.100})")).unwrap_or_default();
            return Err(failure(format!("the server answered {status}{code}")));
        }
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

fn failure(message: String) -> HttpError {
    HttpError::new_boxed(HttpErrorKind::Interrupted, message.into())
}

/// The text of the first XML element of this name.
pub(crate) fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    Some(xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
}
