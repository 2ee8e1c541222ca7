//! Continuing this node's log with that of a peer.

use wakeline_peers::{PeerState, Question};
use wakeline_types::{Lsn, Result};
use wakeline_wal::Incoming;

use super::{Conversation, Peers};
use crate::directory::unusable;

impl Peers {
    /// Appends what `source` has beyond this log, which must lie on its history. Nothing else may be
    /// appending. Whatever has arrived is flushed, even after a failure.
    pub fn fetch_log(&self, conversation: Conversation, source: &PeerState) -> Result<()> {
        let appended = self.append_log_of(conversation, source);
        let wal = self.engine.wal();
        wal.wait_for_flush(wal.tip().end).and(appended)
    }

    fn append_log_of(&self, mut conversation: Conversation, source: &PeerState) -> Result<()> {
        let wal = self.engine.wal();
        let mut incoming = Incoming::new(wal);
        // This can lie beyond the end of the log, by a part of a record.
        let mut start = wal.tip().end;
        while start < source.end {
            let timeline = wal.segments().timeline();
            let fork = source.history.end_of(timeline).map_or(Lsn::MAX, |fork| fork.position);
            if let Some(next) = source.history.successor(timeline).filter(|_| start == fork) {
                self.engine.replay().follow_timeline(next)?;
                continue;
            }
            let question = Question::FetchLog { start, end: source.end.min(fork) };
            let (continued, reply) = self.ask_one(conversation, question)?;
            if reply.log.is_empty() {
                return Err(unusable(format!("it sent no log at {start}")));
            }
            incoming.accept(wal, start, &reply.log)?;
            start = start + reply.log.len() as u64;
            conversation = continued;
        }
        Ok(())
    }
}
