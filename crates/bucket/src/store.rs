//! A real bucket, through `object_store`.

use std::sync::{Arc, OnceLock};

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error as Failure, ObjectStore, ObjectStoreExt, PutMode};
use tokio::runtime::{Builder, Runtime};
use wakeline_settings::ArchiveUrl;
use wakeline_types::disk::{self, Disk, OsDisk};
use wakeline_types::{Error, Result, SqlState, root_cause};

use crate::{Access, Bucket, Creation, OBJECT_BYTES_MAX, s3};

const CAUSE_CHARACTERS_MAX: usize = 500;

pub(crate) struct Store {
    url: ArchiveUrl,
    objects: Arc<dyn ObjectStore>,
    runtime: &'static Runtime,
}

/// The archive has a runtime of its own, so that its traffic never delays a heartbeat or a consumer.
fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let built =
        Builder::new_multi_thread().worker_threads(1).thread_name("archive").enable_all().build();
    let built = built.map_err(|cause| {
        Error::new(SqlState::INSUFFICIENT_RESOURCES, format!("could not start a thread: {cause}"))
    })?;
    Ok(RUNTIME.get_or_init(|| built))
}

fn unusable(url: &ArchiveUrl, action: &str, failure: &dyn std::error::Error) -> Error {
    let mut text = failure.to_string();
    let cause = root_cause(failure);
    if !text.contains(&cause) {
        text = format!("{text}: {cause}");
    }
    let text = s3::without_secrets(&text).replace(char::is_control, " ");
    let hint = match url {
        ArchiveUrl::Directory(_) => {
            "Check that the directory is there, and that this user may use it."
        }
        ArchiveUrl::S3(_) => "Check the endpoint, the region, the bucket and the credentials.",
    };
    Error::new(SqlState::CANNOT_CONNECT_NOW, format!("could not {action} the archive at {url}"))
        .detail(text.chars().take(CAUSE_CHARACTERS_MAX).collect::<String>())
        .hint(hint)
}

/// The library would let other users read the objects, and a backup holds all the data and its keys.
fn create_private_directory(path: &std::path::Path) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    disk::create_directory(path)?;
    path.parent().map_or(Ok(()), |parent| OsDisk.sync_directory(parent))
}

impl Store {
    pub fn open(url: &ArchiveUrl, access: Access) -> Result<Store> {
        let failed = |failure: &dyn std::error::Error| unusable(url, "open", failure);
        let objects: Arc<dyn ObjectStore> = match url {
            ArchiveUrl::Directory(path) => {
                if access == Access::Write {
                    create_private_directory(path).map_err(|cause| failed(&cause))?;
                }
                let directory = LocalFileSystem::new_with_prefix(path);
                Arc::new(directory.map_err(|cause| failed(&cause))?.with_fsync(true))
            }
            ArchiveUrl::S3(location) if !location.uses_instance_credentials && !s3::has_keys() => {
                let message = format!("there are no credentials for the archive at {url}");
                return Err(Error::new(SqlState::INVALID_AUTHORIZATION_SPECIFICATION, message)
                    .hint(
                        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or add \
                     ?credentials=instance to the URL for those of this machine.",
                    ));
            }
            ArchiveUrl::S3(location) => {
                let folder =
                    Path::from_url_path(&location.folder).map_err(|cause| failed(&cause))?;
                let bucket = s3::connect(location).map_err(|cause| failed(&cause))?;
                Arc::new(PrefixStore::new(bucket, folder))
            }
        };
        Ok(Store { url: url.clone(), objects, runtime: runtime()? })
    }

    fn run<T>(&self, action: &str, work: impl Future<Output = Result<T, Failure>>) -> Result<T> {
        self.runtime.block_on(work).map_err(|failure| unusable(&self.url, action, &failure))
    }

    /// Makes a directory's folder for the object `name`. If the directory itself has gone, as when its
    /// file system is unmounted, it is not made again.
    fn prepare_folder(&self, name: &str) -> Result<()> {
        let ArchiveUrl::Directory(root) = &self.url else { return Ok(()) };
        let failed = |cause: &dyn std::error::Error| unusable(&self.url, "write to", cause);
        root.metadata().map_err(|cause| failed(&cause))?;
        let (folder, _) = name.split_once('/').unwrap_or_default();
        create_private_directory(&root.join(folder)).map_err(|cause| failed(&cause))
    }
}

impl Bucket for Store {
    fn create(&self, name: &str, content: Vec<u8>) -> Result<Creation> {
        self.prepare_folder(name)?;
        self.run("write to", async {
            let only_if_new = PutMode::Create.into();
            match self.objects.put_opts(&name.into(), content.into(), only_if_new).await {
                Err(Failure::AlreadyExists { .. }) => Ok(Creation::Exists),
                outcome => outcome.map(|_| Creation::Created),
            }
        })
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let found = self.run("read", async {
            match self.objects.get(&name.into()).await {
                Err(Failure::NotFound { .. }) => Ok(None),
                outcome => outcome.map(Some),
            }
        })?;
        let Some(object) = found else { return Ok(None) };
        if object.meta.size > OBJECT_BYTES_MAX {
            let message = format!("archived object \"{name}\" is damaged: it is too large");
            return Err(Error::corrupt(message));
        }
        self.run("read", object.bytes()).map(|content| Some(content.into()))
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let objects = self.objects.list(Some(&folder.into()));
        self.run("list", objects.map_ok(|object| object.location.into()).try_collect())
    }

    fn remove(&self, names: &[String]) -> Result<()> {
        let paths: Vec<_> = names.iter().map(|name| Ok(Path::from(name.as_str()))).collect();
        self.run("remove from", async {
            let mut outcomes = self.objects.delete_stream(stream::iter(paths).boxed());
            while let Some(outcome) = outcomes.next().await {
                if !matches!(outcome, Err(Failure::NotFound { .. })) {
                    outcome?;
                }
            }
            Ok(())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn an_object_in_a_directory_is_private_and_is_never_replaced() {
        let root = tempfile::tempdir().unwrap();
        let bucket =
            Store::open(&ArchiveUrl::Directory(root.path().into()), Access::Write).unwrap();
        assert_eq!(bucket.list("log"), Ok(Vec::new()));
        assert_eq!(bucket.create("log/a", b"one".into()), Ok(Creation::Created));
        assert_eq!(bucket.create("log/a", b"two".into()), Ok(Creation::Exists));
        assert_eq!(bucket.read("log/a"), Ok(Some(b"one".into())));
        assert_eq!(root.path().join("log").metadata().unwrap().permissions().mode() & 0o077, 0);

        let names = bucket.list("log").unwrap();
        assert_eq!(names, ["log/a"]);
        bucket.remove(&names).unwrap();
        bucket.remove(&names).unwrap();
        assert_eq!(bucket.read("log/a"), Ok(None));
    }
}
