//! The entry for `fuzz/`. It opens no file, so an `include` is not followed.

use std::path::Path;

use crate::Settings;
use crate::definition::Parameter;
use crate::file::{assignment_line, decode, parse};

/// `input` is a configuration file. A value that is taken must survive `ALTER SYSTEM` and `SHOW`.
pub fn settings(input: &[u8]) {
    let (path, mut settings) = (Path::new("postgresql.conf"), Settings::default());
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
