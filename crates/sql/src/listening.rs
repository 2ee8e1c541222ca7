//! `LISTEN` and `NOTIFY`. Both take effect when their transaction commits.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use wakeline_engine::Notification;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::NAME_BYTES_MAX;

use crate::context::Context;

/// As in PostgreSQL.
const PAYLOAD_BYTES_MAX: usize = 7999;
/// The most that one transaction can send.
const SENT_BYTES_MAX: usize = 128 << 20;

enum Request {
    Listen(String),
    /// `None` stands for every channel.
    Unlisten(Option<String>),
    Notify(Arc<Notification>),
}

#[derive(Default)]
pub struct Listening {
    pub channels: BTreeSet<String>,
    /// The open transaction's requests, each with the memory that it and the earlier ones take.
    requests: Vec<(Request, usize)>,
}

impl Listening {
    pub fn mark(&self) -> usize {
        self.requests.len()
    }

    pub fn roll_back_to(&mut self, mark: usize) {
        self.requests.truncate(mark);
    }

    fn add(&mut self, request: Request) -> Result<()> {
        let own = match &request {
            Request::Notify(notification) => notification.memory_bytes(),
            _ => size_of::<Request>() + NAME_BYTES_MAX,
        };
        let total = own + self.requests.last().map_or(0, |(_, total)| *total);
        if total > SENT_BYTES_MAX {
            let megabytes = SENT_BYTES_MAX >> 20;
            let message = format!("a transaction can send at most {megabytes} MB of notifications");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        self.requests.push((request, total));
        Ok(())
    }
}

impl Context {
    pub fn listen(&mut self, channel: &str) -> Result<()> {
        self.refuse_on_standby("LISTEN")?;
        self.listening.add(Request::Listen(channel.to_owned()))
    }

    pub fn unlisten(&mut self, channel: Option<&str>) -> Result<()> {
        self.listening.add(Request::Unlisten(channel.map(str::to_owned)))
    }

    pub fn notify(&mut self, channel: &str, payload: &str) -> Result<()> {
        self.refuse_on_standby("NOTIFY")?;
        let fault = match channel.len() {
            0 => "channel name cannot be empty",
            length if length > NAME_BYTES_MAX => "channel name too long",
            _ if payload.len() > PAYLOAD_BYTES_MAX => "payload string too long",
            _ => {
                let (channel, payload) = (channel.to_owned(), payload.to_owned());
                let notification = Notification { sender: self.backend.pid, channel, payload };
                return self.listening.add(Request::Notify(Arc::new(notification)));
            }
        };
        Err(Error::new(SqlState::INVALID_PARAMETER_VALUE, fault))
    }

    /// Carries out the requests of a transaction that has committed. A repeated notification is sent
    /// once.
    pub fn commit_listening(&mut self) {
        let Listening { channels, requests } = &mut self.listening;
        let Some(database) = self.connection.database().filter(|_| !requests.is_empty()) else {
            return;
        };
        let (mut sent, mut seen) = (Vec::new(), HashSet::new());
        for (request, _) in std::mem::take(requests) {
            match request {
                Request::Listen(channel) => _ = channels.insert(channel),
                Request::Unlisten(Some(channel)) => _ = channels.remove(&channel),
                Request::Unlisten(None) => channels.clear(),
                Request::Notify(it) => sent.extend(seen.insert(it.clone()).then_some(it)),
            }
        }
        let all = &self.engine.transactions().channels;
        all.listen(&self.backend, database, channels);
        all.notify(database, &sent);
    }
}
