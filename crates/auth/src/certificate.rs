//! Certificate files, and the few fields of a certificate that `rustls` does not hand out.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sha2::{Digest, Sha256, Sha384, Sha512};
use wakeline_types::{Error, IoContext, Result, SqlState};

const FILE_BYTES_MAX: u64 = 4 << 20;

const VERSION_TAG: u8 = 0xA0;
const EXTENSIONS_TAG: u8 = 0xA3;
const COMMON_NAME: &[u8] = b"\x55\x04\x03";
const ALTERNATIVE_NAMES: &[u8] = b"\x55\x1d\x11";
/// The arcs of signature algorithms, after which one number names the hash.
const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01";
const ECDSA: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03";

fn unusable(path: &Path, why: &str) -> Error {
    Error::new(SqlState::CONFIG_FILE_ERROR, format!("file \"{}\" {why}", path.display()))
}

fn read_file(path: &Path, action: &str) -> Result<Vec<u8>> {
    // Opening a pipe would wait for a writer.
    let metadata = path.metadata().on(action, path)?;
    if !metadata.is_file() || metadata.len() > FILE_BYTES_MAX {
        return Err(unusable(path, "is not a regular file of at most 4 MB"));
    }
    let bytes = std::fs::read(path).on(action, path)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_file(path, "read certificate file")?;
    let found = CertificateDer::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(path, "holds no certificate in PEM form"))
}

pub(crate) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    use std::os::unix::fs::MetadataExt;
    let text = read_file(path, "read private key file")?;
    let metadata = path.metadata().on("read private key file", path)?;
    // Root may share a key with a group, which is how systems hand one to a service.
    if metadata.mode() & if metadata.uid() == 0 { 0o037 } else { 0o077 } != 0 {
        return Err(unusable(path, "holds a private key, but has group or world access")
            .hint("Run chmod 600 on it."));
    }
    PrivateKeyDer::from_pem_slice(&text).map_err(|_| {
        unusable(path, "holds no private key in PEM form").hint("The key must have no passphrase.")
    })
}

/// One value of the DER encoding.
#[derive(Clone, Copy)]
struct Element<'a> {
    tag: u8,
    content: &'a [u8],
    encoded: &'a [u8],
}

impl<'a> Element<'a> {
    fn first_of(bytes: &'a [u8]) -> Option<Element<'a>> {
        let (&[tag, first], rest) = bytes.split_first_chunk()?;
        let (length, rest) = match first {
            ..=0x7F => (usize::from(first), rest),
            0x81..=0x83 => {
                let (digits, rest) = rest.split_at_checked(usize::from(first - 0x80))?;
                (digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit)), rest)
            }
            _ => return None,
        };
        let content = rest.get(..length)?;
        Some(Element { tag, content, encoded: &bytes[..bytes.len() - rest.len() + length] })
    }

    fn parts(self) -> impl Iterator<Item = Element<'a>> {
        let mut rest = self.content;
        std::iter::from_fn(move || {
            Element::first_of(rest).inspect(|part| rest = &rest[part.encoded.len()..])
        })
    }

    /// Whether this is a sequence that begins with the object identifier `id`.
    fn is(self, id: &[u8]) -> bool {
        self.parts().next().is_some_and(|first| first.content == id)
    }
}

/// The serial number, algorithm, issuer, validity, subject, public key and any extensions.
fn fields(certificate: &[u8]) -> Option<impl Iterator<Item = Element<'_>>> {
    let signed = Element::first_of(certificate)?.parts().next()?;
    Some(signed.parts().filter(|field| field.tag != VERSION_TAG))
}

pub(crate) fn public_key(certificate: &[u8]) -> Option<&[u8]> {
    Some(fields(certificate)?.nth(5)?.encoded)
}

/// The subject's common name, which stands for the host only if there are no alternative names.
pub(crate) fn sole_name(certificate: &[u8]) -> Option<&str> {
    let extensions = fields(certificate)?.filter(|field| field.tag == EXTENSIONS_TAG);
    if extensions.flat_map(Element::parts).flat_map(Element::parts).any(|e| e.is(ALTERNATIVE_NAMES))
    {
        return None;
    }
    let mut attributes = fields(certificate)?.nth(4)?.parts().flat_map(Element::parts);
    str::from_utf8(attributes.find(|attribute| attribute.is(COMMON_NAME))?.parts().nth(1)?.content)
        .ok()
}

/// The `tls-server-end-point` data of RFC 5929, if the signature's algorithm defines it.
pub fn channel_binding(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = fields(certificate)?.nth(1)?.parts().next()?.content;
    match algorithm.split_last()? {
        (4 | 5 | 11, RSA) | (2, ECDSA) => Some(Sha256::digest(certificate).to_vec()),
        (12, RSA) | (3, ECDSA) => Some(Sha384::digest(certificate).to_vec()),
        (13, RSA) | (4, ECDSA) => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}
