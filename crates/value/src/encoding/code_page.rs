//! The tables of the single-byte encodings.
//!
//! The tables come from `encoding_rs`, which follows the WHATWG standard. That standard differs
//! from PostgreSQL in a few bytes, so each table is read from the library once, and those bytes are
//! corrected.

use std::ops::RangeInclusive;
use std::sync::OnceLock;

use super::TextEncoding;
use super::names::{ENCODINGS, Repertoire};

/// The range that ISO 8859 reserves for control codes. Each byte maps to the character with the
/// same number.
const CONTROLS: RangeInclusive<u8> = 0x80..=0x9f;

pub(super) struct CodePage {
    /// The character of each byte.
    characters: [Option<char>; 256],
    /// The byte of each character beyond ASCII, ordered by character.
    bytes: Vec<(char, u8)>,
}

impl CodePage {
    /// `encoding` must not be UTF-8.
    pub fn of(encoding: TextEncoding) -> &'static CodePage {
        static PAGES: [OnceLock<CodePage>; ENCODINGS.len()] =
            [const { OnceLock::new() }; ENCODINGS.len()];
        let place = usize::from(encoding.number);
        PAGES[place].get_or_init(|| CodePage::new(&ENCODINGS[place].repertoire))
    }

    fn new(repertoire: &Repertoire) -> CodePage {
        let characters = std::array::from_fn(|byte| character_of(repertoire, byte as u8));
        let mut bytes: Vec<(char, u8)> =
            (0x80..=0xff).filter_map(|byte| Some((characters[usize::from(byte)]?, byte))).collect();
        bytes.sort_unstable();
        CodePage { characters, bytes }
    }

    pub fn character(&self, byte: u8) -> Option<char> {
        self.characters[usize::from(byte)]
    }

    pub fn byte(&self, character: char) -> Option<u8> {
        if character.is_ascii() {
            return Some(character as u8);
        }
        let place = self.bytes.binary_search_by_key(&character, |(known, _)| *known).ok()?;
        Some(self.bytes[place].1)
    }
}

fn character_of(repertoire: &Repertoire, byte: u8) -> Option<char> {
    let whatwg_character = |table: &'static encoding_rs::Encoding| {
        table.decode_without_bom_handling_and_without_replacement(&[byte])?.chars().next()
    };
    match *repertoire {
        // WHATWG treats Latin-1 and Latin-5 as Windows code pages, which have letters in this
        // range.
        Repertoire::Iso8859(_) if CONTROLS.contains(&byte) => Some(char::from(byte)),
        Repertoire::Iso8859(table) => whatwg_character(table),
        Repertoire::Vendor(table, corrections) => {
            match corrections.iter().find(|(corrected, _)| *corrected == byte) {
                Some((_, character)) => *character,
                // WHATWG maps the unassigned bytes of these code pages to control codes, but
                // PostgreSQL refuses them.
                None => {
                    whatwg_character(table).filter(|found| byte.is_ascii() || !found.is_control())
                }
            }
        }
        Repertoire::Unicode | Repertoire::Unsupported => None,
    }
}
