//! A headless Chromium, driven through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PATIENCE, eventually};

const FLAGS: &str = "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync --no-proxy-server
    --ignore-certificate-errors";
/// The name `rebound.test` leads to loopback, as a hostile page's could. No other leads anywhere.
const NAMES: &str =
    "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost";

pub struct Browser {
    child: Child,
    pipe: BufReader<UnixStream>,
    /// The one tab's, once it is open.
    session: Option<Value>,
    events: Vec<Value>,
    _profile: TempDir,
}

impl Browser {
    pub fn start() -> Browser {
        let program = std::env::var_os("CHROMIUM").expect("set CHROMIUM, or use tests/run");
        let (profile, (ours, theirs)) = (tempfile::tempdir().unwrap(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(PATIENCE * 2)).unwrap();
        let mut command = Command::new("sh");
        // It reads descriptor 3, and writes 4.
        command.args(["-c", "exec \"$@\" 3<&0 4>&0 </dev/null", "sh"]).arg(program);
        command.args(FLAGS.split_whitespace()).arg(NAMES);
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // As root, it starts only without its sandbox.
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command
            .stdin(std::os::fd::OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let child = command.process_group(0).spawn().unwrap();
        drop(command);
        let (pipe, events) = (BufReader::new(ours), Vec::new());
        let mut browser = Browser { child, pipe, session: None, events, _profile: profile };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let wanted = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", wanted)["sessionId"].take());
        for domain in ["Log.enable", "Network.enable", "Runtime.enable"] {
            browser.call(domain, json!({}));
        }
        browser
    }

    #[track_caller]
    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        let mut request = json!({ "id": 1, "method": method, "params": parameters });
        self.session.iter().for_each(|session| request["sessionId"] = session.clone());
        self.pipe.get_mut().write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.pipe.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "the browser ended");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == 1 {
                // A script that is run while one page replaces another fails, and is run again.
                assert!(message["error"].is_null() || method == "Runtime.evaluate", "{message}");
                return message["result"].take();
            }
            self.events.push(message);
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url }));
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        let parameters = json!({ "expression": script, "returnByValue": true });
        self.call("Runtime.evaluate", parameters)["result"]["value"].take()
    }

    /// Waits until the text of the element that `selector` picks holds `wanted`.
    #[track_caller]
    pub fn wait_for_text(&mut self, selector: &str, wanted: &str) {
        let script = format!("document.querySelector({})?.textContent", json!(selector));
        eventually(&format!("{wanted:?} in {selector}"), || match self.evaluate(&script) {
            Value::String(text) if text.contains(wanted) => Ok(()),
            seen => Err(seen),
        });
    }

    /// The parameters of each event of this kind so far.
    pub fn events(&self, method: &str) -> Vec<&Value> {
        self.events.iter().filter(|it| it["method"] == method).map(|it| &it["params"]).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}
