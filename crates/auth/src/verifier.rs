//! A client's checks of the server during a TLS handshake.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, OtherError, SignatureScheme, crypto};

use crate::certificate::{is_for_host, public_key};
use crate::signatures::ALGORITHMS;
use crate::trust::Trust;
use crate::version1::Upgrades;

#[derive(Debug)]
pub(crate) struct Verifier {
    /// The trusted authorities. If this is `None`, the certificate's chain is not verified.
    pub trust: Option<Trust>,
    /// The host that the certificate must name, under `sslmode=verify-full`.
    pub host: Option<String>,
}

fn refusal(fault: String) -> rustls::Error {
    let fault = io::Error::other(format!("the server's certificate {fault}"));
    CertificateError::Other(OtherError(Arc::new(fault))).into()
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(trust) = &self.trust {
            trust.verify(certificate, intermediates, now).map_err(refusal)?;
        }
        match &self.host {
            Some(host) if !is_for_host(certificate, host) => {
                Err(refusal(format!("is not for the host \"{host}\"")))
            }
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    /// This check uses only the certificate's public key, so a copy upgraded to version 3 serves as
    /// well as the original.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let certificate = Upgrades::default().certificate(certificate).into();
        crypto::verify_tls12_signature(message, &certificate, signature, &ALGORITHMS)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate).ok_or(CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &ALGORITHMS)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        ALGORITHMS.supported_schemes()
    }
}
