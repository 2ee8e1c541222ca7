//! A real S3 server on loopback: SeaweedFS's `weed`, which `WEED` names. A benchmark uses it too.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

pub const CREDENTIALS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "key-of-the-test"), ("AWS_SECRET_ACCESS_KEY", "secret-of-the-test")];
const START_TIME: Duration = Duration::from_secs(120);

pub struct Seaweed {
    process: Child,
    pub port: u16,
    filer_port: u16,
    _directory: TempDir,
}

/// Sends a request with no signature, and returns whether it succeeded.
fn request(port: u16, method_and_path: &str) -> bool {
    let exchange = || {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        socket.set_read_timeout(Some(Duration::from_secs(5)))?;
        write!(socket, "{method_and_path} HTTP/1.0\r\ncontent-length: 0\r\n\r\n")?;
        let mut status = [0; 10];
        socket.read_exact(&mut status).map(|()| status.ends_with(b" 2"))
    };
    exchange().unwrap_or(false)
}

impl Seaweed {
    /// Returns once the bucket `wakeline` is there.
    pub fn start() -> Seaweed {
        let directory = tempfile::tempdir().unwrap();
        let listeners = [(); 8].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
        let ports = listeners.map(|listener| listener.local_addr().unwrap().port());
        let mut command =
            Command::new(std::env::var_os("WEED").expect("WEED names SeaweedFS's program"));
        command
            .current_dir(directory.path())
            .envs(CREDENTIALS)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        command.args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
        ]);
        command.args(["-filer", "-s3", "-s3.port.iceberg=0", "-volume.max=100"]);
        for (part, [http, grpc]) in
            ["s3", "filer", "master", "volume"].iter().zip(ports.as_chunks().0)
        {
            command.args([format!("-{part}.port={http}"), format!("-{part}.port.grpc={grpc}")]);
        }
        let process = command.spawn().expect("WEED names a program");
        let server =
            Seaweed { process, port: ports[0], filer_port: ports[2], _directory: directory };
        let began = Instant::now();
        while !(request(server.port, "GET /healthz")
            && request(server.filer_port, "POST /buckets/wakeline/"))
        {
            assert!(began.elapsed() < START_TIME, "SeaweedFS did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        server
    }

    /// The URL of an archive in this server, by way of whatever listens on `port`.
    pub fn url_through(port: u16, folder: &str) -> String {
        format!("s3://wakeline/{folder}?endpoint=http://127.0.0.1:{port}")
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}
