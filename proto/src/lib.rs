//! The gRPC services of `wakeline.proto`, and what both of their ends share.
//!
//! Invariant: an [`Error`] keeps its SQLSTATE, detail and hint when it crosses a call.
//!
//! No locks.

mod connect;

use tonic::metadata::MetadataValue;
use tonic::{Code, Status as CallStatus};
use wakeline_settings::ConnInfo;
use wakeline_timeline::History;
use wakeline_types::{Error, Result, SqlState, SystemId, TimelineId, root_cause};

pub use crate::connect::{Transport, connect, connect_without_login, servers};

tonic::include_proto!("wakeline.v1");

pub mod channel;
pub mod tasks;

/// `wakeline.proto` as an encoded `FileDescriptorSet`, for server reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The size of the largest response, an update of the largest row in text form. Clients must raise
/// their limit to this.
pub const MAX_RESPONSE_BYTES: usize = 1 << 30;

impl Client {
    /// `application` is used if `target` names none.
    pub fn new(target: &ConnInfo, application: &str) -> Client {
        Client {
            user: target.user().to_owned(),
            application_name: target.application_name().unwrap_or(application).to_owned(),
        }
    }
}

impl Identity {
    /// The host and port of each member of the node's group.
    pub fn member_addresses(&self) -> impl Iterator<Item = (String, u16)> {
        let address = |member: &Member| Some((member.host.clone(), member.port.try_into().ok()?));
        self.members.iter().filter_map(address)
    }
}

impl Lineage {
    pub fn new(system: SystemId, history: &History) -> Lineage {
        Lineage {
            system_id: system.0,
            timeline: history.timeline().0,
            history: history.to_string(),
        }
    }

    pub fn parse_history(&self) -> Result<History> {
        History::parse(TimelineId(self.timeline), &self.history)
    }
}

/// Truncates one part of an error. Headers have small size limits, and any part can quote a user's
/// text.
fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(1024)]
}

pub fn to_status(error: &Error) -> CallStatus {
    let code = match (error.code, &error.code.as_str()[..2]) {
        (SqlState::UNDEFINED_OBJECT | SqlState::UNDEFINED_TABLE, _) | (_, "3D" | "3F") => {
            Code::NotFound
        }
        (SqlState::INSUFFICIENT_PRIVILEGE, _) => Code::PermissionDenied,
        (SqlState::DUPLICATE_OBJECT, _) => Code::AlreadyExists,
        (SqlState::QUERY_CANCELED, _) => Code::Cancelled,
        (SqlState::PROTOCOL_VIOLATION, _) | (_, "22" | "42") => Code::InvalidArgument,
        (SqlState::DATA_CORRUPTED, _) => Code::DataLoss,
        (_, "40") => Code::Aborted,
        (_, "0A") => Code::Unimplemented,
        (_, "28") => Code::Unauthenticated,
        (_, "53" | "54") => Code::ResourceExhausted,
        (SqlState::DATABASE_DROPPED, _) | (_, "55" | "58" | "72") => Code::FailedPrecondition,
        (_, "08" | "57") => Code::Unavailable,
        _ => Code::Internal,
    };
    let mut status = CallStatus::new(code, shorten(&error.message));
    let metadata = status.metadata_mut();
    metadata.insert("sqlstate", error.code.as_str().parse().expect("codes are ASCII"));
    for (key, text) in [("detail-bin", &error.detail), ("hint-bin", &error.hint)] {
        if let Some(text) = text {
            metadata.insert_bin(key, MetadataValue::from_bytes(shorten(text).as_bytes()));
        }
    }
    status
}

/// The inverse of [`to_status`]. A status with no SQLSTATE came from the transport, and becomes
/// 08006.
pub fn from_status(status: CallStatus) -> Error {
    let metadata = status.metadata();
    let Some(code) = metadata.get("sqlstate").and_then(|code| SqlState::parse(code.to_str().ok()?))
    else {
        let cause =
            std::error::Error::source(&status).map_or(status.message().to_owned(), root_cause);
        return Error::new(
            SqlState::CONNECTION_FAILURE,
            format!("the connection to the server was lost: {cause}"),
        )
        .hint("The server has stopped, or is not a Wakeline server.");
    };
    let text =
        |key| Some(String::from_utf8_lossy(&metadata.get_bin(key)?.to_bytes().ok()?).into_owned());
    let error = Error::new(code, status.message());
    let error = text("detail-bin").into_iter().fold(error, Error::detail);
    text("hint-bin").into_iter().fold(error, Error::hint)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_crosses_a_call_whole() {
        let error =
            Error::new(SqlState::OBJECT_IN_USE, "slot \"é\"").detail("Line\nbreak.").hint("Wait.");
        assert_eq!(from_status(to_status(&error)), error);
        assert_eq!(from_status(CallStatus::unknown("reset")).code, SqlState::CONNECTION_FAILURE);
    }
}
