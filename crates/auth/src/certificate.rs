//! Reads the few fields of a certificate that `rustls` does not expose.

use std::net::IpAddr;

use sha2::{Digest, Sha256, Sha384, Sha512};

use crate::der::Element;

pub(crate) const VERSION_TAG: u8 = 0xA0;
const EXTENSIONS_TAG: u8 = 0xA3;
/// The two kinds of alternative name that can stand for a host.
const DNS_NAME_TAG: u8 = 0x82;
const ADDRESS_TAG: u8 = 0x87;
const COMMON_NAME: &[u8] = b"\x55\x04\x03";
const ALTERNATIVE_NAMES: &[u8] = b"\x55\x1d\x11";
/// The object identifier prefixes of signature algorithms. One more number follows, and identifies
/// the hash.
const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01";
const ECDSA: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03";

/// The fields that every certificate has, in their order.
enum Field {
    SerialNumber,
    Algorithm,
    Issuer,
    _Validity,
    Subject,
    PublicKey,
}

fn field(certificate: &[u8], which: Field) -> Option<Element<'_>> {
    let fields = Element::signed_part(certificate)?.parts();
    fields.skip_while(|field| field.tag == VERSION_TAG).nth(which as usize)
}

pub(crate) fn serial_number(certificate: &[u8]) -> Option<&[u8]> {
    Some(field(certificate, Field::SerialNumber)?.content)
}

pub(crate) fn issuer(certificate: &[u8]) -> Option<&[u8]> {
    Some(field(certificate, Field::Issuer)?.content)
}

pub(crate) fn is_self_issued(certificate: &[u8]) -> bool {
    field(certificate, Field::Subject).map(|subject| subject.content) == issuer(certificate)
}

pub(crate) fn public_key(certificate: &[u8]) -> Option<&[u8]> {
    Some(field(certificate, Field::PublicKey)?.encoded)
}

fn common_name(certificate: &[u8]) -> Option<&[u8]> {
    let mut attributes = field(certificate, Field::Subject)?.parts().flat_map(Element::parts);
    Some(attributes.find(|attribute| attribute.is(COMMON_NAME))?.parts().nth(1)?.content)
}

fn alternative_names(certificate: &[u8]) -> Option<Vec<Element<'_>>> {
    let mut fields = Element::signed_part(certificate)?.parts();
    let extensions = fields.find(|field| field.tag == EXTENSIONS_TAG)?.parts().next()?;
    let extension = extensions.parts().find(|extension| extension.is(ALTERNATIVE_NAMES))?;
    Some(Element::first_of(extension.parts().last()?.content)?.parts().collect())
}

/// Whether the certificate was issued for `host`. As in libpq, the common name is ignored if the
/// certificate has an alternative name of the same kind as `host` (a DNS name, or an IP address).
pub(crate) fn is_for_host(certificate: &[u8], host: &str) -> bool {
    let address = host.parse().ok().map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    let names = alternative_names(certificate).unwrap_or_default();
    let fits = |name: &Element| match name.tag {
        DNS_NAME_TAG => name_fits(name.content, host),
        ADDRESS_TAG => address.as_deref() == Some(name.content),
        _ => false,
    };
    let own_kind = if address.is_some() { ADDRESS_TAG } else { DNS_NAME_TAG };
    let common_name_counts = names.iter().all(|name| name.tag != own_kind);
    names.iter().any(fits)
        || common_name_counts && common_name(certificate).is_some_and(|name| name_fits(name, host))
}

/// A `*` at the start of a name stands for one whole label.
fn name_fits(name: &[u8], host: &str) -> bool {
    match (name.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !domain.is_empty() && domain.eq_ignore_ascii_case(rest.as_bytes())
        }
        _ => name.eq_ignore_ascii_case(host.as_bytes()),
    }
}

/// The `tls-server-end-point` data of RFC 5929, if the signature's algorithm defines it.
pub fn channel_binding(certificate: &[u8]) -> Option<Vec<u8>> {
    let algorithm = field(certificate, Field::Algorithm)?.parts().next()?.content;
    match algorithm.split_last()? {
        (4 | 5 | 11, RSA) | (2, ECDSA) => Some(Sha256::digest(certificate).to_vec()),
        (12, RSA) | (3, ECDSA) => Some(Sha384::digest(certificate).to_vec()),
        (13, RSA) | (4, ECDSA) => Some(Sha512::digest(certificate).to_vec()),
        _ => None,
    }
}
