//! Where a session sends what its statements produce.

use wakeline_types::{Error, Result};
use wakeline_value::{Style, Type, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResultColumn {
    pub name: String,
    pub ty: Type,
}

/// For each statement: its columns and rows if it has any, and then its tag. Notices may come at
/// any point. An error from any method ends the query.
pub trait Output {
    fn describe(&mut self, columns: &[ResultColumn]) -> Result<()>;

    /// `style` is what [`Value::write_text`] needs.
    fn row(&mut self, values: &[Value], style: &Style) -> Result<()>;

    fn complete(&mut self, tag: &str) -> Result<()>;

    /// Its severity is below `Error`, and passes `client_min_messages`.
    fn notice(&mut self, notice: &Error) -> Result<()>;

    /// The query held no statement.
    fn empty_query(&mut self) -> Result<()>;
}
