//! Certificates and revocation lists of X.509 version 1, which OpenSSL makes and accepts.
//!
//! `webpki` reads only the later versions, which add a version number and extensions. This module
//! gives `webpki` a copy of the document with those fields added. When `webpki` verifies the copy's
//! signature, the original bytes are substituted. All other checks run unchanged on the copy.

use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm};

use crate::certificate::VERSION_TAG;
use crate::der::{Element, INTEGER, sequence};
use crate::signatures::{ALGORITHMS, Algorithm};

const CERTIFICATE_VERSION_3: &[u8] = b"\xa0\x03\x02\x01\x02";
const LIST_VERSION_2: &[u8] = b"\x02\x01\x01";
const LIST_EXTENSIONS_TAG: u8 = 0xA0;
/// The one extension that a version 2 list must have: a CRL number, here 0.
const LIST_EXTENSIONS: &[u8] = b"\xa0\x0e\x30\x0c\x30\x0a\x06\x03\x55\x1d\x14\x04\x03\x02\x01\x00";

/// The upgraded copies that have been made for one verification.
#[derive(Debug, Default)]
pub(crate) struct Upgrades(Vec<Upgrade>);

/// The signed part of one document, in its upgraded and its original form.
#[derive(Debug)]
struct Upgrade {
    copy: Vec<u8>,
    original: Vec<u8>,
}

impl Upgrades {
    /// Returns the certificate as version 3. No extensions are added, so the copy cannot act as a
    /// certificate authority.
    pub fn certificate(&mut self, certificate: &[u8]) -> Vec<u8> {
        let first = Element::signed_part(certificate).and_then(|signed| signed.parts().next());
        let has_version = first.is_none_or(|field| field.tag == VERSION_TAG);
        self.upgrade(certificate, if has_version { &[] } else { CERTIFICATE_VERSION_3 }, &[])
    }

    /// The revocation list as version 2.
    pub fn list(&mut self, list: &[u8]) -> Vec<u8> {
        let fields = || Element::signed_part(list).into_iter().flat_map(Element::parts);
        let has_version = fields().next().is_none_or(|field| field.tag == INTEGER);
        let has_extensions = fields().any(|field| field.tag == LIST_EXTENSIONS_TAG);
        let version = if has_version { &[] } else { LIST_VERSION_2 };
        self.upgrade(list, version, if has_extensions { &[] } else { LIST_EXTENSIONS })
    }

    fn upgrade(&mut self, document: &[u8], before: &[u8], after: &[u8]) -> Vec<u8> {
        let needs_more = !before.is_empty() || !after.is_empty();
        let parts = Element::first_of(document).zip(Element::signed_part(document));
        let Some((whole, signed)) = parts.filter(|_| needs_more) else {
            return document.to_vec();
        };
        let copy = sequence(&[before, signed.content, after]);
        let upgraded = sequence(&[&copy, &whole.content[signed.encoded.len()..]]);
        self.0.push(Upgrade { copy, original: signed.encoded.to_vec() });
        upgraded
    }
}

/// A signature algorithm that verifies the original bytes of a document when it is given the
/// upgraded copy.
#[derive(Debug)]
pub(crate) struct OverOriginal<'a> {
    algorithm: Algorithm,
    upgrades: &'a [&'a Upgrades],
}

impl<'a> OverOriginal<'a> {
    pub fn all(upgrades: &'a [&'a Upgrades]) -> Vec<OverOriginal<'a>> {
        ALGORITHMS.all.iter().map(|&algorithm| OverOriginal { algorithm, upgrades }).collect()
    }
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let mut upgrades = self.upgrades.iter().flat_map(|upgrades| &upgrades.0);
        let signed = upgrades.find(|it| it.copy == message).map_or(message, |it| &it.original);
        self.algorithm.verify_signature(public_key, signed, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
