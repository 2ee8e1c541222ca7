//! The cryptography behind TLS. It comes from `ring`, except for signatures on the curve P-521,
//! which `ring` lacks.

use std::sync::{Arc, LazyLock};

use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use rustls::SignatureScheme;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id,
};
use sha2::{Digest, Sha256, Sha384, Sha512};

pub(crate) type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// The `ring` provider, chosen because it needs only a C compiler to build. `rustls` marks it
/// deprecated because it lacks post-quantum key exchange.
#[allow(deprecated)]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// Makes it the provider of libraries that take the process's default, as the HTTP client does.
pub fn install_provider() {
    // This fails only if one is installed already.
    drop(Arc::unwrap_or_clone(provider()).install_default());
}

/// Every kind of signature that a client can check.
pub(crate) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    const ON_P521: &[Algorithm] = &[&P521::Sha512, &P521::Sha384, &P521::Sha256];
    let usual = provider().signature_verification_algorithms;
    let scheme = (SignatureScheme::ECDSA_NISTP521_SHA512, &ON_P521[..1]);
    WebPkiSupportedAlgorithms {
        all: [usual.all, ON_P521].concat().leak(),
        mapping: [usual.mapping, &[scheme]].concat().leak(),
    }
});

/// ECDSA on P-521, with each of the hashes that certificate authorities use.
#[derive(Debug)]
enum P521 {
    Sha256,
    Sha384,
    Sha512,
}

impl SignatureVerificationAlgorithm for P521 {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let hash = match self {
            P521::Sha256 => Sha256::digest(message).to_vec(),
            P521::Sha384 => Sha384::digest(message).to_vec(),
            P521::Sha512 => Sha512::digest(message).to_vec(),
        };
        let key = VerifyingKey::from_sec1_bytes(public_key).map_err(|_| InvalidSignature)?;
        let signature = Signature::from_der(signature).map_err(|_| InvalidSignature)?;
        key.verify_prehash(&hash, &signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self {
            P521::Sha256 => alg_id::ECDSA_SHA256,
            P521::Sha384 => alg_id::ECDSA_SHA384,
            P521::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}
