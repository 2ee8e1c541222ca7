//! `backup_manifest`: each file's size and checksum, in the JSON that `pg_verifybackup` reads.

use sha2::digest::DynDigest;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use wakeline_types::checksum::crc32c_append;
use wakeline_types::{Lsn, TimelineId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChecksumKind {
    None,
    #[default]
    Crc32c,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl ChecksumKind {
    /// Parses an algorithm's name, ignoring case.
    pub fn from_name(name: &str) -> Option<ChecksumKind> {
        [Self::None, Self::Crc32c, Self::Sha224, Self::Sha256, Self::Sha384, Self::Sha512]
            .into_iter()
            .find(|kind| kind.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "NONE",
            Self::Crc32c => "CRC32C",
            Self::Sha224 => "SHA224",
            Self::Sha256 => "SHA256",
            Self::Sha384 => "SHA384",
            Self::Sha512 => "SHA512",
        }
    }
}

/// The running checksum of one file.
pub(crate) enum Checksum {
    None,
    Crc32c(u32),
    Sha(Box<dyn DynDigest>),
}

impl Checksum {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Checksum::None => {}
            Checksum::Crc32c(crc) => *crc = crc32c_append(*crc, bytes),
            Checksum::Sha(digest) => digest.update(bytes),
        }
    }

    pub fn into_hex(self) -> Option<String> {
        match self {
            Checksum::None => None,
            Checksum::Crc32c(crc) => Some(hex(&crc.to_le_bytes())),
            Checksum::Sha(digest) => Some(hex(&digest.finalize())),
        }
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) struct Manifest {
    kind: ChecksumKind,
    /// One JSON object for each file.
    files: Vec<String>,
}

impl Manifest {
    pub fn new(kind: ChecksumKind) -> Manifest {
        Manifest { kind, files: Vec::new() }
    }

    pub fn new_checksum(&self) -> Checksum {
        match self.kind {
            ChecksumKind::None => Checksum::None,
            ChecksumKind::Crc32c => Checksum::Crc32c(0),
            ChecksumKind::Sha224 => Checksum::Sha(Box::new(Sha224::new())),
            ChecksumKind::Sha256 => Checksum::Sha(Box::new(Sha256::new())),
            ChecksumKind::Sha384 => Checksum::Sha(Box::new(Sha384::new())),
            ChecksumKind::Sha512 => Checksum::Sha(Box::new(Sha512::new())),
        }
    }

    pub fn add(&mut self, path: &str, size: u64, checksum: Checksum) {
        let mut file = serde_json::json!({ "Path": path, "Size": size });
        if let Some(sum) = checksum.into_hex() {
            file["Checksum-Algorithm"] = self.kind.name().into();
            file["Checksum"] = sum.into();
        }
        self.files.push(file.to_string());
    }

    /// Returns the manifest in version 1, which every release of `pg_verifybackup` reads. The last
    /// line is a checksum of the lines before it.
    pub fn finish(self, timeline: TimelineId, start: Lsn, end: Lsn) -> String {
        let files = self.files.join(",\n");
        let log = serde_json::json!({
            "Timeline": timeline.0,
            "Start-LSN": start.to_string(),
            "End-LSN": end.to_string(),
        });
        let body = format!(
            "{{\"PostgreSQL-Backup-Manifest-Version\":1,\n\
             \"Files\":[\n{files}\n],\n\"WAL-Ranges\":[{log}],\n"
        );
        format!("{body}\"Manifest-Checksum\":\"{}\"}}\n", hex(&Sha256::digest(&body)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn manifest_of(kind: &str) -> String {
        let mut manifest = Manifest::new(ChecksumKind::from_name(kind).unwrap());
        let mut checksum = manifest.new_checksum();
        checksum.update(b"1234");
        checksum.update(b"56789");
        manifest.add("a \"b\".conf", 9, checksum);
        manifest.finish(TimelineId(1), Lsn(0x100_0000), Lsn(0x100_00A0))
    }

    #[test]
    fn files_have_the_checksum_that_was_asked_for() {
        let file = |kind| {
            serde_json::from_str::<serde_json::Value>(&manifest_of(kind)).unwrap()["Files"][0]
                .take()
        };
        assert_eq!(file("crc32c")["Checksum"], "839206e3");
        assert_eq!(file("crc32c")["Path"], "a \"b\".conf");
        assert!(file("sha256")["Checksum"].as_str().unwrap().starts_with("15e2b0d3c33891eb"));
        assert_eq!(file("SHA384")["Checksum"].as_str().unwrap().len(), 96);
        assert_eq!(file("none").get("Checksum"), None);
    }

    #[test]
    fn the_last_line_sums_up_the_rest() {
        let text = manifest_of("none");
        let (body, last) = text.split_at(text.trim_end().rfind('\n').unwrap() + 1);
        assert_eq!(last, format!("\"Manifest-Checksum\":\"{}\"}}\n", hex(&Sha256::digest(body))));
    }
}
