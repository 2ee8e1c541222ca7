//! The interface through which an offline check of a data directory reports its findings.

use crate::{Error, Result};

pub trait Inspection {
    /// Reports damage. The error names the file and, if known, the place in it. The check
    /// continues.
    fn damage(&mut self, damage: Error);

    /// Reports something that is worth knowing but is not damage, such as the number of rows found.
    fn remark(&mut self, remark: String);

    /// Reports progress. This is called for each page or record, so it must be cheap.
    fn progress(&mut self, part: &'static str, done_bytes: u64, total_bytes: u64);
}

/// Collects the damage, and nothing else.
impl Inspection for Vec<Error> {
    fn damage(&mut self, damage: Error) {
        self.push(damage);
    }

    fn remark(&mut self, _remark: String) {}

    fn progress(&mut self, _part: &'static str, _done_bytes: u64, _total_bytes: u64) {}
}

impl dyn Inspection + '_ {
    /// Reports a failed read as damage, and returns `None`. An error that does not indicate damage,
    /// such as a missing permission or a newer format, is returned instead and ends the check.
    pub fn attempt<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        use crate::SqlState as State;
        const DAMAGE: [State; 4] = [
            State::DATA_CORRUPTED,
            State::UNDEFINED_FILE,
            State::IO_ERROR,
            State::INVALID_PARAMETER_VALUE,
        ];
        match outcome {
            Err(cause) if DAMAGE.contains(&cause.code) => {
                self.damage(cause);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }
}
