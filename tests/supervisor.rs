//! What a server tells systemd.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::support::*;

fn next_message(socket: &UnixDatagram) -> String {
    let mut message = [0; 256];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = socket.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..length]).into_owned()
}

#[test]
fn a_server_is_ready_when_it_says_so_and_says_when_it_stops() {
    let node = Node::initialised();
    let path = node.scratch.path().join("notify").display().to_string();
    for (name, address) in [
        (path.clone(), SocketAddr::from_pathname(&path)),
        (format!("@{path}"), SocketAddr::from_abstract_name(&path)),
    ] {
        let socket = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        let mut server = Process::spawn(node.start_command(&[]).env("NOTIFY_SOCKET", name));
        assert_eq!(next_message(&socket), "READY=1\n");
        assert_eq!(node.sql("SELECT 1"), "1");
        server.signal(Signal::TERM);
        assert_eq!(next_message(&socket), "STOPPING=1\n");
        server.succeeds();
    }
}

#[test]
fn a_manager_that_has_gone_costs_only_a_warning() {
    let mut node = Node::initialised();
    let absent = node.scratch.path().join("absent");
    node.start_as(node.start_command(&[]).env("NOTIFY_SOCKET", absent));
    node.process().wait_for_stderr("could not notify the service manager");
    node.stop();
}
