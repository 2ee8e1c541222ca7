//! The entry point for `fuzz/`. It opens no file, so an `include` is not followed.

use std::path::Path;

use crate::Settings;
use crate::definition::Parameter;
use crate::file::{assignment_line, decode, parse};

/// Treats `input` as a configuration file. Every accepted value must be unchanged by a round trip
/// through `ALTER SYSTEM`'s file format, and through `SHOW`.
pub fn settings(input: &[u8]) {
    let path = Path::new("postgresql.conf");
    let mut settings = Settings::default();
    for line in parse(&decode(input), path).into_iter().flatten() {
        let Ok(parameter) = Parameter::find(&line.name) else { continue };
        if parameter.assign(&mut settings, &line.value).is_err() {
            continue;
        }
        let saved = parse(&assignment_line(parameter.name(), &line.value), path);
        assert_eq!(saved.expect("a saved line")[0].value, line.value);
        if let Parameter::Known(definition) = parameter {
            let shown = (definition.show)(&settings);
            definition.assign(&mut settings, &shown).expect("what SHOW gives");
            assert_eq!((definition.show)(&settings), shown);
        }
    }
}
