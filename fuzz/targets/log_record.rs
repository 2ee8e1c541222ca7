#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| wakeline_wal::fuzzing::record(input));
