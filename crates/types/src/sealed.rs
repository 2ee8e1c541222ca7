//! The format of small state files. Each holds readable JSON, after a header line that gives its
//! kind, version and checksum: `wakeline KIND VERSION CRC32C`.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checksum::crc32c;
use crate::{Error, Result, SqlState};

/// One kind of document, and the version of it that this build writes. It reads that version and
/// every earlier one.
pub struct Format {
    pub kind: &'static str,
    pub version: u32,
}

impl Format {
    pub fn seal(&self, state: &impl Serialize) -> Vec<u8> {
        let body = serde_json::to_string(state).expect("state has string keys") + "\n";
        let checksum = crc32c(body.as_bytes());
        format!("wakeline {} {} {checksum:08x}\n{body}", self.kind, self.version).into_bytes()
    }

    /// Verifies and parses a document. `source` is the path to name in errors.
    pub fn open<T: DeserializeOwned>(&self, bytes: &[u8], source: &std::path::Path) -> Result<T> {
        let source = source.display();
        let damaged = |why: &str| {
            Error::corrupt(format!("file \"{source}\" is damaged: {why}"))
                .hint("Restore the data directory from a backup, or from a standby.")
        };
        let text = std::str::from_utf8(bytes).map_err(|_| damaged("it is not text"))?;
        let (header, body) = text.split_once('\n').unwrap_or_default();
        let (version, checksum) = match header.split(' ').collect::<Vec<_>>()[..] {
            ["wakeline", kind, version, checksum] if kind == self.kind => (version, checksum),
            _ => return Err(damaged("its first line is not a header")),
        };
        if !version.parse().is_ok_and(|version| (1..=self.version).contains(&version)) {
            let message = format!(
                "file \"{source}\" has format version {version}, but this server reads version {}",
                self.version
            );
            return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .hint("Use the release of Wakeline that wrote it, or a later one."));
        }
        if checksum != format!("{:08x}", crc32c(body.as_bytes())) {
            return Err(damaged("its checksum does not match"));
        }
        serde_json::from_str(body).map_err(|cause| damaged(&cause.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_and_other_versions_are_told_apart() {
        let format = Format { kind: "test", version: 1 };
        let path = "f".as_ref();
        let mut bytes = format.seal(&[1, 2]);
        assert_eq!(format.open::<Vec<u8>>(&bytes, path).unwrap(), [1, 2]);
        let newer = Format { kind: "test", version: 2 }.seal(&[1]);
        assert!(format.open::<Vec<u8>>(&newer, path).unwrap_err().message.contains("version 2"));
        let digit = bytes.len() - 3;
        bytes[digit] = b'3';
        assert_eq!(
            format.open::<Vec<u8>>(&bytes, path).unwrap_err().code,
            SqlState::DATA_CORRUPTED
        );
    }
}
