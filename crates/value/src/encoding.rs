//! The character sets in which clients send and receive text. Stored text is always UTF-8.
//!
//! Every supported encoding writes ASCII as ASCII, and uses no ASCII byte for anything else. So a
//! delimiter, a quote or a zero byte means the same before and after a conversion.

mod binary;
mod code_page;
mod names;

use std::borrow::Cow;
use std::fmt;

use wakeline_types::{Error, Result, SqlState};

use self::code_page::CodePage;
use self::names::{ENCODINGS, Repertoire};

/// An encoding that can be converted exactly as PostgreSQL converts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TextEncoding {
    /// PostgreSQL's number for the encoding, which is also its index in [`ENCODINGS`].
    number: u8,
}

impl Default for TextEncoding {
    fn default() -> TextEncoding {
        TextEncoding::UTF8
    }
}

impl fmt::Display for TextEncoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl TextEncoding {
    pub const UTF8: TextEncoding = TextEncoding { number: 6 };
    /// `SQL_ASCII` means no conversion, so the client's text must already be UTF-8.
    const SQL_ASCII: TextEncoding = TextEncoding { number: 0 };

    /// Looks up an encoding. Returns `None` if PostgreSQL has no such encoding, and fails if
    /// PostgreSQL has it but Wakeline does not.
    pub fn named(name: &str) -> Result<Option<TextEncoding>> {
        let Some(number) = TextEncoding::number_of(name) else { return Ok(None) };
        let known = &ENCODINGS[usize::from(number)];
        match known.repertoire {
            Repertoire::Unsupported => {
                Err(Error::unsupported(format_args!("the encoding \"{}\"", known.name))
                    .hint("Use UTF8, or a single-byte encoding such as LATIN1 or WIN1252."))
            }
            _ => Ok(Some(TextEncoding { number })),
        }
    }

    /// PostgreSQL's number for an encoding, whether or not it is supported. Case and punctuation in
    /// `name` are ignored.
    pub fn number_of(name: &str) -> Option<u8> {
        let plain = |name: &str| {
            name.replace(|next: char| !next.is_ascii_alphanumeric(), "").to_ascii_lowercase()
        };
        let wanted = plain(name);
        let place = ENCODINGS
            .iter()
            .position(|known| plain(known.name) == wanted || known.aliases.contains(&&*wanted))?;
        u8::try_from(place).ok()
    }

    /// The name of the encoding that has this number in PostgreSQL, supported or not.
    pub fn name_of(number: i64) -> Option<&'static str> {
        ENCODINGS.get(usize::try_from(number).ok()?).map(|known| known.name)
    }

    pub fn name(self) -> &'static str {
        ENCODINGS[usize::from(self.number)].name
    }

    /// Whether text in this encoding is the same as stored text, and so needs no conversion.
    #[inline]
    pub fn is_utf8(self) -> bool {
        self == TextEncoding::UTF8 || self == TextEncoding::SQL_ASCII
    }

    /// Converts a client's bytes to UTF-8 text. A zero byte is an error.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> Result<Cow<'_, str>> {
        if self.is_utf8() { utf8_text(bytes).map(Cow::Borrowed) } else { self.widen(bytes) }
    }

    /// Converts text to this encoding. Fails with 22P05 if the encoding lacks one of the
    /// characters.
    #[inline]
    pub fn encode(self, text: &str) -> Result<Cow<'_, [u8]>> {
        if self.is_utf8() || text.is_ascii() {
            return Ok(Cow::Borrowed(text.as_bytes()));
        }
        let page = CodePage::of(self);
        let byte = |character: char| {
            page.byte(character).ok_or_else(|| {
                untranslatable(character.to_string().as_bytes(), TextEncoding::UTF8, self)
                    .hint("Use the encoding UTF8, which has every character.")
            })
        };
        text.chars().map(byte).collect::<Result<_>>().map(Cow::Owned)
    }

    /// Like [`encode`](Self::encode), but writes `?` for each character that the encoding lacks.
    /// Use it for messages that must be sent whatever they contain.
    #[inline]
    pub fn encode_lossy(self, text: &str) -> Cow<'_, [u8]> {
        if self.is_utf8() {
            return Cow::Borrowed(text.as_bytes());
        }
        let page = CodePage::of(self);
        text.chars().map(|character| page.byte(character).unwrap_or(b'?')).collect()
    }

    /// Converts the UTF-8 text that has been written to `out` from `start` on.
    #[inline]
    pub fn encode_written(self, out: &mut Vec<u8>, start: usize) -> Result<()> {
        if self.is_utf8() { Ok(()) } else { self.narrow(out, start) }
    }

    fn narrow(self, out: &mut Vec<u8>, start: usize) -> Result<()> {
        if let Cow::Owned(encoded) = self.encode(utf8_text(&out[start..])?)? {
            out.truncate(start);
            out.extend(encoded);
        }
        Ok(())
    }

    fn widen(self, bytes: &[u8]) -> Result<Cow<'_, str>> {
        let page = CodePage::of(self);
        let character = |&byte: &u8| match byte {
            0 => Err(invalid_bytes(&[0], self)),
            _ => page.character(byte).ok_or_else(|| {
                untranslatable(&[byte], self, TextEncoding::UTF8)
                    .hint(format!("Check that the text is really in {self}."))
            }),
        };
        bytes.iter().map(character).collect::<Result<String>>().map(Cow::Owned)
    }
}

/// Checks that bytes from a client are text, which is UTF-8 and holds no zero.
#[inline]
pub fn utf8_text(bytes: &[u8]) -> Result<&str> {
    match simdutf8::compat::from_utf8(bytes) {
        Ok(text) if memchr::memchr(0, bytes).is_none() => Ok(text),
        Ok(_) => Err(invalid_bytes(&[0], TextEncoding::UTF8)),
        Err(fault) => Err(invalid_utf8(&bytes[fault.valid_up_to()..])),
    }
}

/// The error for invalid UTF-8 at the start of `rest`. It shows as many bytes as the first byte
/// says that the character has.
#[cold]
fn invalid_utf8(rest: &[u8]) -> Error {
    let claimed = match rest[0].leading_ones() {
        length @ 2..=4 => length as usize,
        _ => 1,
    };
    invalid_bytes(&rest[..claimed.min(rest.len())], TextEncoding::UTF8).hint(
        "Send text as UTF-8, or name its encoding with client_encoding or COPY's ENCODING option.",
    )
}

#[cold]
fn invalid_bytes(bytes: &[u8], encoding: TextEncoding) -> Error {
    let message = format!("invalid byte sequence for encoding \"{encoding}\": {}", in_hex(bytes));
    Error::new(SqlState::CHARACTER_NOT_IN_REPERTOIRE, message)
}

#[cold]
fn untranslatable(bytes: &[u8], from: TextEncoding, to: TextEncoding) -> Error {
    let message = format!(
        "character with byte sequence {} in encoding \"{from}\" has no equivalent in encoding \"{to}\"",
        in_hex(bytes)
    );
    Error::new(SqlState::UNTRANSLATABLE_CHARACTER, message)
}

fn in_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:#04x}")).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Style, Type, Value};

    fn named(name: &str) -> TextEncoding {
        TextEncoding::named(name).unwrap().unwrap()
    }

    #[test]
    fn latin1_and_its_windows_page_differ_where_the_web_confuses_them() {
        assert_eq!(named("iso-8859-1").decode(b"\x80\xe9").unwrap(), "\u{80}é");
        assert_eq!(named("Windows-1252").decode(b"\x80\xe9").unwrap(), "€é");
        assert_eq!(named("latin1").encode("€").unwrap_err().code.as_str(), "22P05");
        assert_eq!(named("win1252").decode(b"\x81").unwrap_err().code.as_str(), "22P05");
        assert_eq!(*named("latin1").encode_lossy("é€"), *b"\xe9?");
    }

    #[test]
    fn text_in_a_binary_array_is_converted_and_a_malformed_one_is_left_to_the_parser() {
        let latin2 = named("latin2");
        let ty = Type::TextArray;
        let mut in_utf8 = Vec::new();
        Value::parse(ty, "{żółw,NULL,a}", &Style::default())
            .unwrap()
            .write_binary(ty, &mut in_utf8);
        let mut sent = in_utf8.clone();
        latin2.encode_written_binary(ty, &mut sent, 0).unwrap();
        assert!(sent.ends_with(b"\0\0\0\x04\xbf\xf3\xb3w\xff\xff\xff\xff\0\0\0\x01a"));
        assert_eq!(latin2.decode_binary(ty, &sent).unwrap(), in_utf8);
        for length in 0..sent.len() {
            let cut_short = latin2.decode_binary(ty, &sent[..length]).unwrap();
            assert!(Value::parse_binary(ty, &cut_short).is_err(), "{length}");
        }
    }
}
