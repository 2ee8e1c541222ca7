//! Resume tokens: making them, and telling whether one can be resumed from.

use wakeline_decode::lost_branch;
use wakeline_proto::ResumeToken;
use wakeline_timeline::History;
use wakeline_types::checksum::{crc32c, crc32c_append};
use wakeline_types::codec::{Decoder, put_bytes, put_varint};
use wakeline_types::{CommitNo, Error, Lsn, Oid, Result, SqlState, TimelineId};

const BOOKMARK_VERSION: u8 = 1;

/// Makes a token for `end`. The token names the timeline of the byte before `end`, because every
/// node that has that byte knows that timeline.
pub(crate) fn token_at(history: &History, end: Lsn) -> Option<ResumeToken> {
    let timeline = history.timeline_at(end.back(1));
    let branch = if timeline == history.timeline() {
        history.branch_id()
    } else {
        history.ancestor(timeline)?.branch_id()
    };
    Some(ResumeToken { position: end.0, timeline: timeline.0, branch, snapshot: Vec::new() })
}

/// The position of `token`, if it lies on this server's history.
pub(crate) fn check_token(history: &History, token: &ResumeToken) -> Result<Lsn> {
    let position = Lsn(token.position);
    let timeline = TimelineId(token.timeline);
    if timeline > history.timeline() {
        let message = format!(
            "the resume token is of timeline {timeline}, which this server has not reached"
        );
        return Err(Error::new(SqlState::CANNOT_CONNECT_NOW, message)
            .hint("Try again, or try another server."));
    }
    if history.ancestor(timeline).is_none_or(|ancestor| ancestor.branch_id() != token.branch) {
        let forks: Vec<_> = history.forks().iter().map(|fork| fork.position.to_string()).collect();
        let message = format!(
            "requested starting point {position} is on a lost branch: another timeline {timeline}"
        );
        return Err(Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .detail(format!("This server's history forks at: {}.", forks.join(", ")))
            .hint("Trying again cannot help. Copy the data anew."));
    }
    history
        .end_of(timeline)
        .filter(|fork| position > fork.position)
        .map_or(Ok(position), |fork| Err(lost_branch(fork, position)))
}

pub(crate) fn gap(slot: &str, resume: Lsn, confirmed: Lsn) -> Error {
    let message = format!(
        "replication slot \"{slot}\" is at {confirmed}, beyond the resume token's {resume}"
    );
    Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .detail("It was advanced, made again or read by another consumer, so what lies between cannot be sent.")
        .hint("Trying again cannot help. Copy the data anew, or start without the token to accept the gap.")
}

/// A place within a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bookmark {
    pub commit: CommitNo,
    /// A checksum of the ids of the snapshot's tables and sequences. Resuming with a different set
    /// could skip some of them.
    pub contents: u32,
    /// Tables and sequences are sent in the order of their ids. All with a lower id have been sent.
    pub object: Oid,
    /// The storage key of the last row of `object` that was sent. It is empty if only the table's
    /// description was sent, and `None` if nothing was.
    pub key: Option<Vec<u8>>,
}

impl Bookmark {
    /// The checksum covers the position too: a token that was cut or edited would skip rows.
    pub fn encode(&self, position: Lsn) -> Vec<u8> {
        let mut bytes = vec![BOOKMARK_VERSION];
        for number in [self.commit.0, self.contents.into(), self.object.0.into()] {
            put_varint(&mut bytes, number);
        }
        self.key.iter().for_each(|key| put_bytes(&mut bytes, key));
        bytes.extend(checksum(position, &bytes));
        bytes
    }

    /// `None` for a token from outside any snapshot.
    pub fn of(token: &ResumeToken) -> Result<Option<Bookmark>> {
        let decode = || {
            let (body, sum) = token.snapshot.split_last_chunk()?;
            let mut input = Decoder(body.strip_prefix(&[BOOKMARK_VERSION])?);
            (*sum == checksum(Lsn(token.position), body)).then_some(Bookmark {
                commit: CommitNo(input.varint().ok()?),
                contents: input.number().ok()?,
                object: Oid(input.number().ok()?),
                key: input.bytes().ok().map(<[u8]>::to_vec),
            })
        };
        let damaged = || {
            Error::new(SqlState::INVALID_PARAMETER_VALUE, "the resume token is damaged")
                .hint("Give it whole, exactly as it was received.")
        };
        (!token.snapshot.is_empty()).then(|| decode().ok_or_else(damaged)).transpose()
    }
}

fn checksum(position: Lsn, body: &[u8]) -> [u8; 4] {
    crc32c_append(crc32c(&position.0.to_le_bytes()), body).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bookmark_reads_back_only_whole_and_at_its_own_position() {
        for key in [None, Some(Vec::new()), Some(vec![7; 1900])] {
            let bookmark = Bookmark { commit: CommitNo(9), contents: 5, object: Oid(16384), key };
            let bytes = bookmark.encode(Lsn(100));
            let read = |position, snapshot: &[u8]| {
                let snapshot = snapshot.to_vec();
                Bookmark::of(&ResumeToken { position, snapshot, ..ResumeToken::default() })
            };
            assert_eq!(read(100, &bytes), Ok(Some(bookmark)));
            assert!(read(101, &bytes).is_err());
            assert!((1..bytes.len()).all(|length| read(100, &bytes[..length]).is_err()));
        }
    }
}
