#![no_main]

mod values;

use std::sync::LazyLock;

use wakeline_value::{Style, Value};

static STYLE: LazyLock<Style> = LazyLock::new(|| Style::new("America/St_Johns").unwrap());

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((ty, bytes)) = values::split(input)
        && let Ok(text) = wakeline_value::utf8_text(bytes)
        && let Ok(value) = Value::parse(ty, text, &STYLE)
    {
        values::survives_every_form(ty, &value, &STYLE);
    }
});
