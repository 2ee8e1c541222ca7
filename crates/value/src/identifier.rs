//! Names of tables, columns and the like.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

/// A longer name is cut to this length.
pub const NAME_BYTES_MAX: usize = 63;

/// The keywords that cannot stand as a name everywhere.
const KEYWORDS: &str = "\
    all analyse analyze and any array as asc asymmetric authorization between bigint binary bit \
    boolean both case cast char character check coalesce collate collation column concurrently \
    constraint create cross current_catalog current_date current_role current_schema current_time \
    current_timestamp current_user dec decimal default deferrable desc distinct do else end \
    except exists extract false fetch float for foreign freeze from full grant greatest group \
    grouping having ilike in initially inner inout int integer intersect interval into is isnull \
    join json json_array json_arrayagg json_exists json_object json_objectagg json_query \
    json_scalar json_serialize json_table json_value lateral leading least left like limit \
    localtime localtimestamp merge_action national natural nchar none normalize not notnull null \
    nullif numeric offset on only or order out outer overlaps overlay placing position precision \
    primary real references returning right row select session_user setof similar smallint some \
    substring symmetric system_user table tablesample then time timestamp to trailing treat trim \
    true union unique user using values varchar variadic verbose when where window with \
    xmlattributes xmlconcat xmlelement xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot \
    xmlserialize xmltable\
";

pub fn truncate_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(NAME_BYTES_MAX)]
}

/// Puts `name` in double quotes unless it would read back the same without them.
pub fn quote_identifier(name: &str) -> Cow<'_, str> {
    static RESERVED: LazyLock<HashSet<&str>> = LazyLock::new(|| KEYWORDS.split(' ').collect());
    let plain = name.starts_with(|first| matches!(first, 'a'..='z' | '_'))
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && !RESERVED.contains(name);
    if plain { name.into() } else { format!("\"{}\"", name.replace('"', "\"\"")).into() }
}

/// The parts of a dotted name. Unlike in a statement, keywords and odd characters need no quotes.
pub fn split_name(mut text: &str) -> Option<Vec<String>> {
    let mut path = Vec::new();
    loop {
        text = text.trim_ascii_start();
        let mut part = String::new();
        if text.starts_with('"') {
            while let Some(inside) = text.strip_prefix('"') {
                let (piece, rest) = inside.split_once('"')?;
                part.extend([piece, if rest.starts_with('"') { "\"" } else { "" }]);
                text = rest;
            }
        } else {
            let end = text.find(|c: char| c == '.' || c.is_ascii_whitespace());
            let (word, rest) = text.split_at(end.unwrap_or(text.len()));
            (part, text) = (word.to_ascii_lowercase(), rest);
        }
        if part.is_empty() {
            return None;
        }
        path.push(truncate_name(&part).to_owned());
        match text.trim_ascii_start() {
            "" => return Some(path),
            rest => text = rest.strip_prefix('.')?,
        }
    }
}
