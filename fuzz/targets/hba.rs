#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| wakeline_auth::fuzzing::rules(input));
