//! What the two targets for values share. An input is a type's name, a space, and a value.

use wakeline_value::{Style, Type, Value, key, row};

pub fn split(input: &[u8]) -> Option<(Type, &[u8])> {
    let space = input.iter().position(|byte| *byte == b' ')?;
    let name = &input[..space];
    // A mutated name picks some type too, rather than waste the execution.
    let any = || name.iter().map(|byte| usize::from(*byte)).sum::<usize>() % Type::ALL.len();
    let named = str::from_utf8(name).ok().and_then(Type::from_name);
    Some((named.unwrap_or_else(|| Type::ALL[any()]), &input[space + 1..]))
}

/// A value that has been accepted must come back the same from its text, binary and stored forms.
pub fn survives_every_form(ty: Type, value: &Value, style: &Style) {
    // Such as 1e100000, whose digits an instrumented build takes seconds to print.
    if value.memory_bytes() > 1024 {
        return;
    }
    let (text, mut binary, mut stored) = (value.to_text(style), Vec::new(), Vec::new());
    value.write_binary(ty, &mut binary);
    if !ty.is_storable() {
        return;
    }
    row::encode_field(value, &mut stored);
    key::encode(ty, value, &mut Vec::new());
    let forms = [
        ("text", Value::parse(ty, &text, style)),
        ("binary", Value::parse_binary(ty, &binary)),
        ("stored", row::decode_field(ty, &stored)),
    ];
    for (form, read) in forms {
        assert_eq!(read.map(|read| read.to_text(style)).as_ref(), Ok(&text), "{ty}, {form}");
    }
}
