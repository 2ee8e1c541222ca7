//! What the archive of `archive_url` holds, as far as the log has said.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use wakeline_types::{Lsn, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uploaded {
    /// The archive has all the log from `from` up to `to`, in whole blocks.
    pub from: Lsn,
    pub to: Lsn,
    /// Whether the primary is still archiving. Every node then keeps the log from `to` on, because any
    /// of them may have to carry on from there.
    pub is_active: bool,
    /// When the newest backup that can be restored was finished.
    pub newest_backup: Option<Timestamp>,
}

impl Uploaded {
    pub fn span(self) -> Range<Lsn> {
        self.from..self.to
    }

    /// What a primary should log, after `before`, now that it does or does not archive. Its own log
    /// begins at `oldest`.
    ///
    /// The span outlives the archiving, so that a start without `archive_url` loses no slot.
    pub fn switched(before: Option<Uploaded>, is_active: bool, oldest: Lsn) -> Option<Uploaded> {
        match before {
            Some(before) if before.to >= oldest || !is_active => {
                Some(Uploaded { is_active, ..before })
            }
            _ if is_active => {
                Some(Uploaded { from: oldest, to: oldest, is_active, newest_backup: None })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn archiving_goes_on_where_it_stopped_unless_the_log_in_between_is_gone() {
        assert_eq!(Uploaded::switched(None, false, Lsn(10)), None);
        let first = Uploaded::switched(None, true, Lsn(10)).unwrap();
        let stopped = Uploaded::switched(Some(Uploaded { to: Lsn(50), ..first }), false, Lsn(40));
        let resumed_with = |oldest| Uploaded::switched(stopped, true, Lsn(oldest)).unwrap().span();
        assert_eq!(resumed_with(50), Lsn(10)..Lsn(50));
        assert_eq!(resumed_with(60), Lsn(60)..Lsn(60));
    }
}
