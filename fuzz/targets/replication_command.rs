#![no_main]

libfuzzer_sys::fuzz_target!(|input: &str| wakeline_frontend::fuzzing::replication_command(input));
