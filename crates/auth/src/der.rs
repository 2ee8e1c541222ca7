//! A minimal DER reader and writer, with just enough to inspect certificates and revocation lists.

pub(crate) const INTEGER: u8 = 0x02;
pub(crate) const SEQUENCE: u8 = 0x30;

/// One encoded value.
#[derive(Clone, Copy)]
pub(crate) struct Element<'a> {
    pub tag: u8,
    pub content: &'a [u8],
    pub encoded: &'a [u8],
}

impl<'a> Element<'a> {
    pub fn first_of(bytes: &'a [u8]) -> Option<Element<'a>> {
        let (&[tag, first], rest) = bytes.split_first_chunk()?;
        let (length, rest) = match first {
            ..=0x7F => (usize::from(first), rest),
            0x81..=0x84 => {
                let (digits, rest) = rest.split_at_checked(usize::from(first - 0x80))?;
                (digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit)), rest)
            }
            _ => return None,
        };
        let content = rest.get(..length)?;
        Some(Element { tag, content, encoded: &bytes[..bytes.len() - rest.len() + length] })
    }

    /// The part of a certificate or a revocation list that its signature covers.
    pub fn signed_part(document: &'a [u8]) -> Option<Element<'a>> {
        Element::first_of(document)?.parts().next()
    }

    pub fn parts(self) -> impl Iterator<Item = Element<'a>> {
        let mut rest = self.content;
        std::iter::from_fn(move || {
            let part = Element::first_of(rest)?;
            rest = &rest[part.encoded.len()..];
            Some(part)
        })
    }

    /// Whether this is a sequence that begins with the object identifier `id`.
    pub fn is(self, id: &[u8]) -> bool {
        self.parts().next().is_some_and(|first| first.content == id)
    }
}

/// Encodes a sequence whose content is `parts`, one after the other.
pub(crate) fn sequence(parts: &[&[u8]]) -> Vec<u8> {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let mut encoded = vec![SEQUENCE];
    if length <= 0x7F {
        encoded.push(length as u8);
    } else {
        let digits = &length.to_be_bytes()[length.leading_zeros() as usize / 8..];
        encoded.push(0x80 + digits.len() as u8);
        encoded.extend(digits);
    }
    for part in parts {
        encoded.extend(*part);
    }
    encoded
}
