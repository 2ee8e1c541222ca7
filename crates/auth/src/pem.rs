//! Files of certificates, revocation lists and private keys.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use wakeline_types::{Error, IoContext, Result, SqlState};

use crate::certificate::public_key;
use crate::signatures::provider;

/// A revocation list of this size has about a million entries.
const FILE_BYTES_MAX: u64 = 64 << 20;

pub(crate) fn unusable(path: &Path, why: &str) -> Error {
    Error::new(SqlState::CONFIG_FILE_ERROR, format!("file \"{}\" {why}", path.display()))
}

fn read_file(path: &Path, action: &str) -> Result<Vec<u8>> {
    // Check the file's type first, because opening a pipe would wait for a writer.
    let metadata = path.metadata().on(action, path)?;
    if !metadata.is_file() || metadata.len() > FILE_BYTES_MAX {
        let why = format!("is not a regular file of at most {} MB", FILE_BYTES_MAX >> 20);
        return Err(unusable(path, &why));
    }
    let bytes = std::fs::read(path).on(action, path)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn read_all<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<T>> {
    let text = read_file(path, &format!("read {kind} file"))?;
    let found = T::pem_slice_iter(&text).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| unusable(path, &format!("holds no {kind} in PEM form")))
}

pub(crate) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    read_all(path, "certificate")
}

pub(crate) fn read_revocations(path: &Path) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    read_all(path, "revocation list")
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let text = read_file(path, "read private key file")?;
    let metadata = path.metadata().on("read private key file", path)?;
    // A key that root owns may be readable by its group, because that is how systems give a service
    // access to a key.
    let forbidden_bits = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    if metadata.mode() & forbidden_bits != 0 {
        return Err(unusable(path, "holds a private key, but has group or world access")
            .hint("Run chmod 600 on it."));
    }
    // An encrypted key says `ENCRYPTED` in its first line (PKCS #8), or in a header (the
    // traditional format).
    let text_form = String::from_utf8_lossy(&text);
    if text_form.contains("BEGIN ENCRYPTED") || text_form.contains(",ENCRYPTED") {
        let key = format!("the encrypted private key in \"{}\"", path.display());
        return Err(Error::unsupported(key).hint(
            "Remove its passphrase with openssl pkey. The option sslpassword cannot open it.",
        ));
    }
    PrivateKeyDer::from_pem_slice(&text)
        .map_err(|_| unusable(path, "holds no private key in PEM form"))
}

/// Reads the certificate chain and the private key with which a server or a client authenticates.
pub(crate) fn read_identity(chain_path: &Path, key_path: &Path) -> Result<CertifiedKey> {
    let chain = read_certificates(chain_path)?;
    let faulty = |why: &dyn std::fmt::Display| {
        let message = format!("could not use private key file \"{}\": {why}", key_path.display());
        Error::new(SqlState::CONFIG_FILE_ERROR, message)
    };
    let key = provider().key_provider.load_private_key(read_key(key_path)?).map_err(|cause| {
        faulty(&cause).hint("Use RSA of 2,048 to 4,096 bits, ECDSA on P-256 or P-384, or Ed25519.")
    })?;
    // Check here that the key matches the certificate, because `rustls` cannot read a version 1
    // certificate.
    if key.public_key().is_some_and(|ours| Some(&*ours) != public_key(&chain[0])) {
        return Err(faulty(&format_args!("it is not that of \"{}\"", chain_path.display())));
    }
    Ok(CertifiedKey::new(chain, key))
}
