//! The value of `archive_url`. Its errors never quote it, because it may hold a password by mistake.

use std::path::PathBuf;
use std::str::FromStr;

use url::Url;
use wakeline_types::{Error, Result, SqlState};

use crate::Settings;

const EXAMPLES: &str = "Write file:///var/archive or s3://bucket/folder.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ArchiveUrl {
    Directory(PathBuf),
    S3(S3Location),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct S3Location {
    pub bucket: String,
    /// The folder within the bucket, with percent escapes as in the URL.
    pub folder: String,
    /// The address of a server other than Amazon's.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Whether the cloud may be asked for the credentials of this machine or container.
    pub uses_instance_credentials: bool,
}

fn invalid(why: impl std::fmt::Display, hint: &str) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, format!("invalid archive URL: {why}")).hint(hint)
}

fn parse_without_credentials(text: &str, hint: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(|cause| match cause {
        url::ParseError::RelativeUrlWithoutBase => {
            invalid("it does not begin with file:// or s3://", hint)
        }
        cause => invalid(cause, hint),
    })?;
    if !url.username().is_empty() || url.password().is_some() {
        let hint = "Put them in the environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.";
        return Err(invalid("it must not hold credentials", hint));
    }
    if url.fragment().is_some() {
        return Err(invalid("it has a #", "Write that as %23."));
    }
    Ok(url)
}

fn parse_endpoint(text: &str) -> Result<String> {
    let hint = "Write the endpoint as in endpoint=https://objects.example.com:9000.";
    let url = parse_without_credentials(text, hint)?;
    if !["http", "https"].contains(&url.scheme()) || url.query().is_some() {
        return Err(invalid("its endpoint is not the address of a web server", hint));
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it))
}

fn parse_s3(url: &Url) -> Result<S3Location> {
    let bucket = url.host_str().filter(|name| is_plain_name(name) && url.port().is_none());
    let hint = "Write s3://bucket/folder. For another server, add ?endpoint=https://host:port.";
    let bucket = bucket.ok_or_else(|| invalid("it does not begin with a bucket", hint))?.to_owned();
    let folder = url.path().trim_matches('/').to_owned();
    let mut location = S3Location { bucket, folder, ..S3Location::default() };
    for (option, value) in url.query_pairs() {
        match (&*option, &*value) {
            ("endpoint", endpoint) => location.endpoint = Some(parse_endpoint(endpoint)?),
            ("region", region) if is_plain_name(region) => location.region = Some(region.into()),
            ("credentials", "instance") => location.uses_instance_credentials = true,
            _ => {
                let hint = "The options are endpoint=URL, region=NAME and credentials=instance.";
                return Err(invalid("one of its options is unknown", hint));
            }
        }
    }
    Ok(location)
}

impl FromStr for ArchiveUrl {
    type Err = Error;

    fn from_str(text: &str) -> Result<ArchiveUrl> {
        let url = parse_without_credentials(text, EXAMPLES)?;
        match url.scheme() {
            "s3" => parse_s3(&url).map(ArchiveUrl::S3),
            "file" => {
                // The parser would take file:archive for /archive.
                let has_slash = text.split_once(':').is_some_and(|(_, rest)| rest.starts_with('/'));
                let path = url.to_file_path().ok().filter(|_| has_slash && url.query().is_none());
                let hint = "Write three slashes, as in file:///var/archive.";
                path.map(ArchiveUrl::Directory)
                    .ok_or_else(|| invalid("it does not name an absolute path", hint))
            }
            _ => {
                let message = "an archive URL must begin with file:// or s3://";
                Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message).hint(EXAMPLES))
            }
        }
    }
}

impl std::fmt::Display for ArchiveUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            ArchiveUrl::Directory(path) => write!(f, "file://{}", path.display()),
            ArchiveUrl::S3(location) => write!(f, "s3://{}/{}", location.bucket, location.folder),
        }
    }
}

impl Settings {
    /// What `archive_url` says, unless it is empty.
    pub fn archive(&self) -> Option<ArchiveUrl> {
        self.archive_url.parse().ok()
    }
}

pub(crate) fn check(_name: &str, text: &str) -> Result<String> {
    let text = text.trim();
    if !text.is_empty() {
        text.parse::<ArchiveUrl>()?;
    }
    Ok(text.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_reads_the_same_however_it_is_typed() {
        for text in ["file:///a/b c", "FILE:///a/b%20c/", "file://localhost/a/b c", "file:/a/b c"] {
            assert_eq!(text.parse(), Ok(ArchiveUrl::Directory("/a/b c".into())), "{text}");
        }
        let location = S3Location {
            bucket: "logs".into(),
            folder: "shop/eu".into(),
            endpoint: Some("http://127.0.0.1:9000".into()),
            ..S3Location::default()
        };
        for text in [
            "s3://logs/shop/eu?endpoint=http://127.0.0.1:9000",
            "s3://logs/shop/eu/?endpoint=http%3A%2F%2F127.0.0.1%3A9000%2F",
        ] {
            assert_eq!(text.parse(), Ok(ArchiveUrl::S3(location.clone())), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_refused_without_being_quoted() {
        for text in [
            "/hunter2",
            "file://hunter2/archive",
            "file:hunter2",
            "gs://hunter2",
            "s3://key:hunter2@logs",
            "s3://key:hunter2/more@logs",
            "s3://hunter2:9000/logs",
            "s3://logs?secret=hunter2",
            "s3://logs?endpoint=http://key:hunter2@host",
            "s3://logs?endpoint=hunter2:9000",
        ] {
            let error = text.parse::<ArchiveUrl>().unwrap_err();
            assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
        }
    }
}
