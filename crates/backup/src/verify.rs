//! Compares an unpacked base backup with its manifest.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use sha2::{Digest, Sha256};
use wakeline_types::{Error, Inspection, IoContext, Lsn, Result};

use crate::manifest::{Manifest, hex};
use crate::{ChecksumKind, PIECE_BYTES};

pub const MANIFEST_FILE: &str = "backup_manifest";
/// This file is not checked, because `pg_basebackup -R` appends to it after the server has computed
/// its checksum.
const REWRITTEN: &str = "postgresql.auto.conf";

#[derive(Deserialize)]
struct Contents {
    #[serde(rename = "Files")]
    files: Vec<Listed>,
    #[serde(rename = "WAL-Ranges")]
    log: Vec<LogRange>,
    #[serde(rename = "Manifest-Checksum")]
    checksum: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    path: PathBuf,
    size: u64,
    #[serde(rename = "Checksum-Algorithm")]
    algorithm: Option<String>,
    checksum: Option<String>,
}

#[derive(Deserialize)]
struct LogRange {
    #[serde(rename = "End-LSN")]
    end: String,
}

fn damaged(file: &Path, why: impl std::fmt::Display) -> Error {
    Error::corrupt(format!("file \"{}\" is damaged: {why}", file.display()))
}

/// Checks each file that the manifest in `directory` lists. Returns how far the log must reach.
pub fn check_manifest(directory: &Path, inspection: &mut dyn Inspection) -> Result<Lsn> {
    let Some((files, log_end)) = inspection.attempt(read_manifest(directory))? else {
        return Ok(Lsn::ZERO);
    };
    let total = files.iter().fold(0u64, |total, file| total.saturating_add(file.size));
    let mut done = 0;
    for file in files.iter().filter(|file| file.path != Path::new(REWRITTEN)) {
        let compared = compare(directory, file, &mut |bytes| {
            done += bytes;
            inspection.progress("manifest", done, total);
        });
        inspection.attempt(compared)?;
    }
    inspection.remark(format!("manifest: {} files, and log up to {log_end}", files.len()));
    Ok(log_end)
}

fn read_manifest(directory: &Path) -> Result<(Vec<Listed>, Lsn)> {
    let name = Path::new(MANIFEST_FILE);
    let path = directory.join(MANIFEST_FILE);
    let bytes = fs::read(&path).on("read file", &path)?;
    let contents: Contents = serde_json::from_slice(&bytes).map_err(|why| damaged(name, why))?;
    let last_line = bytes.trim_ascii_end().iter().rposition(|byte| *byte == b'\n');
    if contents.checksum != hex(&Sha256::digest(&bytes[..last_line.map_or(0, |at| at + 1)])) {
        return Err(damaged(name, "its checksum does not match"));
    }
    let is_inside = |path: &Path| path.components().all(|it| matches!(it, Component::Normal(_)));
    if let Some(Listed { path, .. }) = contents.files.iter().find(|file| !is_inside(&file.path)) {
        return Err(damaged(name, format_args!("{path:?} is outside the backup")));
    }
    let log_end = contents.log.iter().filter_map(|range| range.end.parse().ok()).max();
    Ok((contents.files, log_end.ok_or_else(|| damaged(name, "it gives no range of log"))?))
}

fn compare(directory: &Path, listed: &Listed, on_read: &mut dyn FnMut(u64)) -> Result<()> {
    let path = directory.join(&listed.path);
    let size = path.metadata().on("open file", &path)?.len();
    if size != listed.size {
        let why = format!("it has {size} bytes, and the manifest says {}", listed.size);
        return Err(damaged(&listed.path, why));
    }
    let Some(algorithm) = &listed.algorithm else { return Ok(()) };
    let kind = ChecksumKind::from_name(algorithm)
        .ok_or_else(|| Error::unsupported(format_args!("the checksum algorithm {algorithm:?}")))?;
    let mut checksum = Manifest::new(kind).new_checksum();
    let mut piece = vec![0; PIECE_BYTES];
    let mut file = File::open(&path).on("open file", &path)?.take(size);
    while let count @ 1.. = file.read(&mut piece).on("read file", &path)? {
        checksum.update(&piece[..count]);
        on_read(count as u64);
    }
    match checksum.into_hex() == listed.checksum {
        true => Ok(()),
        false => Err(damaged(&listed.path, "its checksum is not the one in the manifest")),
    }
}
