//! A connection string that is read must be written back as the same one. Nothing is connected to.

#![no_main]

use wakeline_settings::ConnInfo;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(info) = ConnInfo::parse_or_database(text) else { return };
    assert_eq!(ConnInfo::parse(&info.to_string()).as_ref(), Ok(&info));
    for server in info.without_secrets().servers().into_iter().flatten() {
        let _ = (server.host(), server.port(), server.database(), server.connect_timeout());
    }
});
