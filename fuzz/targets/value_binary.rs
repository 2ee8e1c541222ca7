#![no_main]

mod values;

use wakeline_value::{Style, Value};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((ty, bytes)) = values::split(input)
        && let Ok(value) = Value::parse_binary(ty, bytes)
    {
        values::survives_every_form(ty, &value, &Style::default());
    }
});
