//! Verifies a server's certificate against the trusted authorities and their revocation lists.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use wakeline_settings::ConnInfo;
use wakeline_types::{Error, IoContext, Result, SqlState};
use webpki::{
    CertRevocationList, EndEntityCert, ExpirationPolicy, KeyUsage, OwnedCertRevocationList,
    RevocationOptionsBuilder, anchor_from_trusted_cert,
};

use crate::certificate::{is_self_issued, issuer, serial_number};
use crate::der::{Element, INTEGER};
use crate::pem::{read_certificates, read_revocations, unusable};
use crate::version1::{OverOriginal, Upgrades};

/// The file that the option `key` names, or else the file `usual_name` in `~/.postgresql`.
pub(crate) fn file_for(server: &ConnInfo, key: &str, usual_name: &str) -> Option<PathBuf> {
    let usual = || Some(std::env::home_dir()?.join(".postgresql").join(usual_name));
    server.get(key).map(PathBuf::from).or_else(usual)
}

#[derive(Debug)]
pub(crate) struct Trust {
    authorities: Vec<CertificateDer<'static>>,
    /// The revocation lists, newest first, because only the first list of each authority is
    /// consulted.
    lists: Vec<CertRevocationList<'static>>,
    upgraded_lists: Upgrades,
}

impl Trust {
    /// Reads the trusted authorities and the revocation lists. Returns `None` if the certificate
    /// need not be verified. As in libpq, a root certificate file that exists is used whatever
    /// `sslmode` says.
    pub fn read(server: &ConnInfo) -> Result<Option<Trust>> {
        let Some(authorities) = read_authorities(server)? else { return Ok(None) };
        let mut dated_lists = Vec::new();
        let mut upgraded_lists = Upgrades::default();
        for path in revocation_files(server)? {
            for list in read_revocations(&path)? {
                let parsed = OwnedCertRevocationList::from_der(&upgraded_lists.list(&list));
                let parsed = parsed.map_err(|cause| {
                    unusable(&path, &format!("holds a revocation list that is unusable: {cause}"))
                })?;
                dated_lists.push((Reverse(date_of_issue(&list)), parsed.into()));
            }
        }
        dated_lists.sort_by(|(one, _), (other, _)| one.cmp(other));
        let lists = dated_lists.into_iter().map(|(_, list)| list).collect();
        Ok(Some(Trust { authorities, lists, upgraded_lists }))
    }

    /// Verifies a certificate chain. As in libpq, if there are any revocation lists, every
    /// authority in the chain must have a current list. The error completes the sentence "the
    /// server's certificate ...".
    pub fn verify(
        &self,
        certificate: &CertificateDer<'_>,
        sent_with_it: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), String> {
        // An intermediate authority in the root file can itself be revoked. So if there are
        // revocation lists, only self-issued certificates count as roots.
        let (roots, intermediates): (Vec<_>, Vec<_>) =
            self.authorities.iter().partition(|it| self.lists.is_empty() || is_self_issued(it));
        let roots: Vec<_> = roots.into_iter().filter(|root| !self.revokes(root)).collect();
        let anchors: Vec<_> =
            roots.iter().filter_map(|root| anchor_from_trusted_cert(root).ok()).collect();
        let intermediates: Vec<_> = sent_with_it.iter().chain(intermediates).cloned().collect();

        let mut upgraded = Upgrades::default();
        let leaf = CertificateDer::from(upgraded.certificate(certificate));
        let leaf = EndEntityCert::try_from(&leaf).map_err(explain)?;
        let upgrades = [&upgraded, &self.upgraded_lists];
        let algorithms = OverOriginal::all(&upgrades);
        let algorithms: Vec<_> =
            algorithms.iter().map(|it| it as &dyn SignatureVerificationAlgorithm).collect();
        let lists: Vec<_> = self.lists.iter().collect();
        let revocation = RevocationOptionsBuilder::new(&lists)
            .ok()
            .map(|options| options.with_expiration_policy(ExpirationPolicy::Enforce).build());
        let usage = KeyUsage::server_auth();
        match leaf.verify_for_usage(
            &algorithms,
            &anchors,
            &intermediates,
            now,
            usage,
            revocation,
            None,
        ) {
            Ok(_) => Ok(()),
            // `openssl req -x509` makes a certificate that is its own authority. Accept it if it is
            // a trusted root. `webpki` has checked its dates before it gives this error.
            Err(webpki::Error::CaUsedAsEndEntity) if roots.contains(&certificate) => Ok(()),
            Err(_) if self.revokes(certificate) => Err(explain(webpki::Error::CertRevoked)),
            Err(fault) => Err(explain(fault)),
        }
    }

    /// Whether a revocation list names `certificate`. The list's signature is not checked, because
    /// the answer can only cause a rejection.
    fn revokes(&self, certificate: &[u8]) -> bool {
        let list = self.lists.iter().find(|list| Some(list.issuer()) == issuer(certificate));
        list.zip(serial_number(certificate))
            .is_some_and(|(list, serial)| matches!(list.find_serial(serial), Ok(Some(_))))
    }
}

fn explain(fault: webpki::Error) -> String {
    use webpki::Error::*;
    match fault {
        UnknownIssuer | CaUsedAsEndEntity | InvalidSignatureForPublicKey => {
            "is not signed by a trusted authority".into()
        }
        CertExpired { .. } => "has expired".into(),
        CertNotValidYet { .. } => "is not valid yet".into(),
        CertRevoked => "has been revoked, or its authority has".into(),
        UnknownRevocationStatus => "has an authority for which there is no revocation list".into(),
        CrlExpired { .. } => "has an authority whose revocation list has expired".into(),
        other => format!("could not be verified: {other}"),
    }
}

fn read_authorities(server: &ConnInfo) -> Result<Option<Vec<CertificateDer<'static>>>> {
    if server.get("sslrootcert") == Some("system") {
        return system_authorities().map(Some);
    }
    let path = file_for(server, "sslrootcert", "root.crt").unwrap_or_default();
    if path.exists() {
        return read_certificates(&path).map(Some);
    }
    if !server.sslmode().starts_with("verify") {
        return Ok(None);
    }
    let message = format!("root certificate file \"{}\" does not exist", path.display());
    Err(Error::new(SqlState::UNDEFINED_FILE, message)
        .hint("Name the authority's certificate with sslrootcert, or use sslrootcert=system."))
}

fn system_authorities() -> Result<Vec<CertificateDer<'static>>> {
    let found = rustls_native_certs::load_native_certs();
    if !found.certs.is_empty() {
        return Ok(found.certs);
    }
    let error = Error::new(SqlState::UNDEFINED_FILE, "this system trusts no certificate authority")
        .hint("Install the package ca-certificates, or name a file with sslrootcert.");
    Err(match found.errors.first() {
        Some(cause) => error.detail(cause.to_string()),
        None => error,
    })
}

/// The paths of the revocation lists. A file or a directory that an option names must contain a
/// list, so that a mistyped path cannot silently turn revocation off.
fn revocation_files(server: &ConnInfo) -> Result<Vec<PathBuf>> {
    let mut files = Vec::from_iter(server.get("sslcrl").map(PathBuf::from));
    if let Some(directory) = server.get("sslcrldir") {
        files.extend(lists_in(Path::new(directory))?);
    }
    if files.is_empty() && server.get("sslrootcert") != Some("system") {
        files.extend(file_for(server, "sslcrl", "root.crl").filter(|path| path.exists()));
    }
    Ok(files)
}

/// Finds the revocation lists in `directory`. `openssl rehash` gives them names that end in `.r0`,
/// `.r1` and so on.
fn lists_in(directory: &Path) -> Result<Vec<PathBuf>> {
    const ACTION: &str = "read revocation list directory";
    let mut files = Vec::new();
    for entry in directory.read_dir().on(ACTION, directory)? {
        let path = entry.on(ACTION, directory)?.path();
        let number = path.extension().and_then(|it| it.to_str()?.strip_prefix('r'));
        if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
            files.push(path);
        }
    }
    if files.is_empty() {
        let message = format!("directory \"{}\" holds no revocation list", directory.display());
        return Err(Error::new(SqlState::CONFIG_FILE_ERROR, message)
            .hint("Put the lists there in PEM form, and run openssl rehash on it."));
    }
    Ok(files)
}

/// A key that sorts revocation lists by their date of issue. Years before 2050 have two digits and
/// later years have four, so a longer date is always later.
fn date_of_issue(list: &[u8]) -> Option<(usize, Vec<u8>)> {
    let mut fields = Element::signed_part(list)?.parts().skip_while(|field| field.tag == INTEGER);
    // The date follows the signature's algorithm and the issuer.
    fields.nth(2).map(|date| (date.content.len(), date.content.to_vec()))
}
