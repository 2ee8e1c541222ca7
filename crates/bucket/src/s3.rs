//! Connecting to S3 or a server like it, and keeping its credentials out of errors.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{BackoffConfig, ClientOptions, RetryConfig};
use wakeline_settings::S3Location;

const KEY_VARIABLES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const TOKEN_VARIABLES: [&str; 2] = ["AWS_SESSION_TOKEN", "AWS_TOKEN"];

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// This lets the largest object through at about 150 kB a second.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether the environment has the keys. Without them, the library would ask a metadata address.
pub(crate) fn has_keys() -> bool {
    KEY_VARIABLES.iter().all(|name| std::env::var(name).is_ok_and(|value| !value.is_empty()))
}

pub(crate) fn connect(location: &S3Location) -> object_store::Result<AmazonS3> {
    wakeline_auth::install_provider();
    let options = ClientOptions::new()
        .with_allow_http(true)
        .with_connect_timeout(CONNECT_TIMEOUT)
        .with_timeout(REQUEST_TIMEOUT);
    // These few retries ride out a stray 500 or 503. A longer fault must reach the caller, who reports it.
    let retry = RetryConfig {
        backoff: BackoffConfig { max_backoff: Duration::from_secs(1), ..BackoffConfig::default() },
        max_retries: 4,
        retry_timeout: Duration::from_secs(10),
    };
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(&location.bucket)
        .with_client_options(options)
        .with_retry(retry);
    if let Some(endpoint) = &location.endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    if let Some(region) = &location.region {
        builder = builder.with_region(region);
    }
    builder.build()
}

/// Makes a failure fit to be shown. A server's refusal can quote the request, with its key and token, so
/// of its XML only the code stays.
pub(crate) fn without_secrets(failure: &str) -> String {
    let (ours, theirs) = failure.split_once('<').unwrap_or((failure, ""));
    let code = theirs.split_once("Code>").and_then(|(_, rest)| rest.split('<').next());
    let mut text = format!("{ours}{}", code.unwrap_or_default());
    let variables = KEY_VARIABLES.iter().chain(&TOKEN_VARIABLES);
    for secret in variables.filter_map(|name| std::env::var(name).ok()) {
        if !secret.trim().is_empty() {
            text = text.replace(secret.trim(), "[hidden]");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_a_refusal_only_its_code_is_shown() {
        let failure = "403 Forbidden: <?xml version=\"1.0\"?><Error><Code>SignatureDoesNotMatch</Code>\
                       <AWSAccessKeyId>the-key</AWSAccessKeyId></Error>";
        assert_eq!(without_secrets(failure), "403 Forbidden: SignatureDoesNotMatch");
    }
}
