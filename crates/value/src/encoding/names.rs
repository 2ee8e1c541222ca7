//! PostgreSQL's encodings: their names and numbers, and where the characters of each come from.

use encoding_rs as web;

use self::Repertoire::{Iso8859, Unicode, Unsupported, Vendor};

pub(super) struct Known {
    pub name: &'static str,
    /// Its other names, in lower case and without punctuation.
    pub aliases: &'static [&'static str],
    pub repertoire: Repertoire,
}

pub(super) enum Repertoire {
    Unicode,
    /// A part of ISO 8859. Its printable characters come from this table.
    Iso8859(&'static web::Encoding),
    /// Any other single-byte encoding: its table, and the bytes that PostgreSQL maps differently.
    Vendor(&'static web::Encoding, &'static [(u8, Option<char>)]),
    /// A multibyte encoding. `encoding_rs` either lacks it, or has a table that differs from
    /// PostgreSQL's.
    Unsupported,
}

const fn known(
    name: &'static str,
    aliases: &'static [&'static str],
    repertoire: Repertoire,
) -> Known {
    Known { name, aliases, repertoire }
}

/// In the order of PostgreSQL's numbers.
pub(super) static ENCODINGS: [Known; 42] = [
    known("SQL_ASCII", &[], Unicode),
    known("EUC_JP", &[], Unsupported),
    known("EUC_CN", &[], Unsupported),
    known("EUC_KR", &[], Unsupported),
    known("EUC_TW", &[], Unsupported),
    known("EUC_JIS_2004", &[], Unsupported),
    known("UTF8", &["unicode"], Unicode),
    known("MULE_INTERNAL", &[], Unsupported),
    known("LATIN1", &["iso88591"], Iso8859(web::WINDOWS_1252)),
    known("LATIN2", &["iso88592"], Iso8859(web::ISO_8859_2)),
    known("LATIN3", &["iso88593"], Iso8859(web::ISO_8859_3)),
    known("LATIN4", &["iso88594"], Iso8859(web::ISO_8859_4)),
    known("LATIN5", &["iso88599"], Iso8859(web::WINDOWS_1254)),
    known("LATIN6", &["iso885910"], Iso8859(web::ISO_8859_10)),
    known("LATIN7", &["iso885913"], Iso8859(web::ISO_8859_13)),
    known("LATIN8", &["iso885914"], Iso8859(web::ISO_8859_14)),
    known("LATIN9", &["iso885915"], Iso8859(web::ISO_8859_15)),
    known("LATIN10", &["iso885916"], Iso8859(web::ISO_8859_16)),
    known("WIN1256", &["windows1256"], Vendor(web::WINDOWS_1256, &[])),
    known(
        "WIN1258",
        &["windows1258", "abc", "tcvn", "tcvn5712", "vscii"],
        Vendor(web::WINDOWS_1258, &[]),
    ),
    known("WIN866", &["windows866", "alt"], Vendor(web::IBM866, &[])),
    known("WIN874", &["windows874"], Vendor(web::WINDOWS_874, &[])),
    known("KOI8R", &["koi8"], Vendor(web::KOI8_R, &[])),
    known("WIN1251", &["windows1251", "win"], Vendor(web::WINDOWS_1251, &[])),
    known("WIN1252", &["windows1252"], Vendor(web::WINDOWS_1252, &[])),
    known("ISO_8859_5", &[], Iso8859(web::ISO_8859_5)),
    known("ISO_8859_6", &[], Iso8859(web::ISO_8859_6)),
    known("ISO_8859_7", &[], Iso8859(web::ISO_8859_7)),
    known("ISO_8859_8", &[], Iso8859(web::ISO_8859_8)),
    known("WIN1250", &["windows1250"], Vendor(web::WINDOWS_1250, &[])),
    known("WIN1253", &["windows1253"], Vendor(web::WINDOWS_1253, &[])),
    known("WIN1254", &["windows1254"], Vendor(web::WINDOWS_1254, &[])),
    known("WIN1255", &["windows1255"], Vendor(web::WINDOWS_1255, &[(0xca, None)])),
    known("WIN1257", &["windows1257"], Vendor(web::WINDOWS_1257, &[])),
    known("KOI8U", &[], Vendor(web::KOI8_U, &[(0xae, Some('╝')), (0xbe, Some('╬'))])),
    known("SJIS", &["mskanji", "shiftjis", "win932", "windows932"], Unsupported),
    known("BIG5", &["win950", "windows950"], Unsupported),
    known("GBK", &["win936", "windows936"], Unsupported),
    known("UHC", &["win949", "windows949"], Unsupported),
    known("GB18030", &[], Unsupported),
    known("JOHAB", &[], Unsupported),
    known("SHIFT_JIS_2004", &[], Unsupported),
];
