//! A table of 10 GB, in the page cache and out of it.

use std::fs::File;

use rustix::fs::{Advice, fadvise};

use crate::rig::{Kind, ROWS_TABLE, Rig, Server, timed};

const ROWS: u32 = 10_000_000;
const ROW_BYTES: u64 = 1000;
const ROWS_A_COMMIT: u32 = 10_000;
const READS: u32 = 5000;

pub fn run() {
    println!("| A 10 GB table | Cost |\n|---|---|");
    let rig = Rig::new(Kind::Wakeline);
    let server = rig.primary();
    let mut client = server.connect();
    client.query(&format!("CREATE TABLE t {ROWS_TABLE}"));
    // Neighbouring rows have different random bodies, so that the store cannot compress them.
    let body = || (0..ROW_BYTES).map(|_| fastrand::alphanumeric()).collect::<String>();
    let bodies = [(); 16].map(|()| body()).join(",");
    let body = format!("('{{{bodies}}}'::text[])[g % 16 + 1]");
    let load = timed(|| {
        for first in (0..ROWS).step_by(ROWS_A_COMMIT as usize) {
            let ids = format!("generate_series({first}, {}) g", first + ROWS_A_COMMIT - 1);
            client.query(&format!("INSERT INTO t SELECT g, 0, {body} FROM {ids}"));
        }
        client.query("CHECKPOINT");
    });
    println!("| Load it | {load:.1?}, and {} MB of store |", server.megabytes_in("base"));
    let server = cold(&rig, server);
    read(&server, "cold");
    let server = cold(&rig, server);
    scan(&server, "cold");
    scan(&server, "cached");
    read(&server, "cached");
    println!("| Anonymous memory after that | {} MB |", server.megabytes("RssAnon"));
}

/// The restart empties the server's own cache.
fn cold(rig: &Rig, server: Server) -> Server {
    let store = server.data.join(wakeline_store::DIRECTORY);
    drop(server);
    for file in store.read_dir().unwrap() {
        fadvise(File::open(file.unwrap().path()).unwrap(), 0, None, Advice::DontNeed).unwrap();
    }
    rig.start("primary", &[])
}

fn scan(server: &Server, state: &str) {
    let bytes = (u64::from(ROWS) * ROW_BYTES).to_string();
    let time = timed(|| assert_eq!(server.sql("SELECT sum(octet_length(body)) FROM t"), bytes));
    println!("| Scan it, {state} | {time:.1?} |");
}

fn read(server: &Server, state: &str) {
    let mut client = server.connect();
    let time = timed(|| {
        for id in (0..READS).map(|_| fastrand::u32(..ROWS)) {
            assert_eq!(client.query(&format!("SELECT id FROM t WHERE id = {id}")), id.to_string());
        }
    });
    println!("| Query one row by its key, {state} | {:.0?} |", time / READS);
}
