//! Computing, while a query is planned, the expressions that need nothing but a row.

use wakeline_expr::{Environment, ExternalId};
use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use crate::context::Context;
use crate::functions::SESSION_FUNCTIONS;

pub struct Foresight<'a>(pub &'a Context);

fn not_known_yet() -> Error {
    Error::new(SqlState::INTERNAL_ERROR, "a value is not known while its query is planned")
}

impl Environment for Foresight<'_> {
    fn style(&self) -> &Style {
        &self.0.style
    }

    fn backend(&self) -> &Backend {
        &self.0.backend
    }

    fn look_up(&self, ty: Type, text: &str) -> Result<Value> {
        self.0.look_up(ty, text)
    }

    fn call(&mut self, function: ExternalId, _: &[Value]) -> Result<Value> {
        match SESSION_FUNCTIONS.all()[function.0].signature.name {
            "now" | "current_timestamp" | "transaction_timestamp" => {
                Ok(self.0.transaction_start.into())
            }
            _ => Err(not_known_yet()),
        }
    }
}
