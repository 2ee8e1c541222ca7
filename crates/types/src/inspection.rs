//! What an offline check of a data directory tells as it goes.

use crate::{Error, Result};

pub trait Inspection {
    /// `damage` names the file, and the place in it if there is one. The check goes on.
    fn damage(&mut self, damage: Error);

    /// Something that is worth knowing and is no damage, such as what a part was found to hold.
    fn remark(&mut self, remark: String);

    /// Comes for each page or record, so it must be cheap.
    fn progress(&mut self, part: &'static str, done_bytes: u64, total_bytes: u64);
}

impl dyn Inspection + '_ {
    /// Takes a failure to read something for damage. One that says nothing against the file, such
    /// as a lack of permission or a later format, ends the check instead.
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
