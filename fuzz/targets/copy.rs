#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| wakeline_sql::fuzzing::copy(input));
