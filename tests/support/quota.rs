//! A disk that can be filled.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::process::isolated;
use super::{MB, Node, Process, eventually};

/// How a server is kept from writing, until it is started with more room.
pub enum Quota {
    /// A tmpfs over the node's scratch directory, in namespaces that this process keeps alive.
    Tmpfs { keeper: Process, ballast: PathBuf },
    /// `ulimit -f`, which bounds each file.
    FileSize { bytes: Option<u64> },
}

impl Quota {
    pub fn file_size() -> Quota {
        Quota::FileSize { bytes: None }
    }

    /// It hides what `node` has so far. Where nothing may be mounted, it limits files instead.
    pub fn small_disk(node: &Node, bytes: u64) -> Quota {
        const MOUNT: &str = r#"unshare -Urm sh -c 'mount -t tmpfs -o size="$1" tmpfs "$0" &&
            echo mounted && exec sleep 600' "$0" "$1""#;
        let scratch = node.scratch.path();
        let mut mount = isolated("sh");
        mount.args(["-c", &format!("exec {MOUNT}")]).arg(scratch).arg(bytes.to_string());
        let mut keeper = Process::spawn(&mut mount);
        let mounted = eventually("the mount", || match keeper.stdout().contains("mounted") {
            false if keeper.is_running() => Err("nothing"),
            mounted => Ok(mounted),
        });
        if !mounted {
            return Quota::file_size();
        }
        let root = Path::new("/proc").join(keeper.pid().to_string()).join("root");
        let ballast = root.join(scratch.strip_prefix("/").unwrap()).join("ballast");
        Quota::Tmpfs { keeper, ballast }
    }

    /// `command`, under this quota.
    pub fn apply(&self, command: &Command) -> Command {
        let mut limited;
        match self {
            Quota::Tmpfs { keeper, .. } => {
                limited = isolated("nsenter");
                limited.args([
                    "-U",
                    "-m",
                    "--preserve-credentials",
                    "-t",
                    &keeper.pid().to_string(),
                ]);
            }
            Quota::FileSize { bytes } => {
                let blocks = bytes.map_or("unlimited".into(), |bytes| (bytes / 512).to_string());
                limited = isolated("sh");
                limited.args(["-c", r#"ulimit -f "$0" && exec "$@""#, &blocks]);
            }
        }
        limited.arg(command.get_program()).args(command.get_args());
        limited
    }

    /// Leaves about `bytes` of room. A limit on files is for the next start, and lets a segment fit.
    pub fn leave(&mut self, bytes: u64) {
        match self {
            Quota::Tmpfs { ballast, .. } => {
                let mut file = File::create(ballast).unwrap();
                while file.write_all(&[1; 4096]).is_ok() {}
                file.set_len(file.metadata().unwrap().len().saturating_sub(bytes)).unwrap();
            }
            Quota::FileSize { bytes: limit } => *limit = Some(bytes.max(MB)),
        }
    }

    pub fn lift(&mut self) {
        match self {
            Quota::Tmpfs { ballast, .. } => fs::remove_file(ballast).unwrap(),
            Quota::FileSize { bytes } => *bytes = None,
        }
    }
}
