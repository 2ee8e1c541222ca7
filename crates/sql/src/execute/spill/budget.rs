//! The memory that one operator may hold.

use wakeline_engine::Grant;
use wakeline_types::memory;
use wakeline_value::Value;

use crate::context::Context;
use crate::execute::Row;

/// An operator may hold this much without asking the node, so that it can always make progress.
const UNASKED_BYTES: usize = 256 << 10;

pub fn row_bytes(row: &[Value]) -> usize {
    size_of::<Row>() + row.iter().map(Value::memory_bytes).sum::<usize>()
}

/// Limits an operator to `work_mem`, and to what the node's memory budget has left for queries.
pub struct Budget {
    used_bytes: usize,
    limit_bytes: usize,
    granted_bytes: usize,
    grant: Option<Grant>,
}

impl Budget {
    pub fn new(context: &Context) -> Budget {
        let limit_bytes = context.settings.current().work_mem.try_into().unwrap_or(usize::MAX);
        let granted_bytes = UNASKED_BYTES.min(limit_bytes);
        Budget { used_bytes: 0, limit_bytes, granted_bytes, grant: None }
    }

    /// For what cannot spill. Only the node's memory budget limits it.
    pub fn beyond_work_mem(context: &Context) -> Budget {
        Budget { limit_bytes: usize::MAX, ..Budget::new(context) }
    }

    /// Counts `bytes` as held. Returns false if the operator now holds too much.
    #[inline]
    pub fn spend(&mut self, context: &Context, bytes: usize) -> bool {
        self.used_bytes += bytes;
        self.used_bytes <= self.granted_bytes || self.ask_for_more(context)
    }

    fn ask_for_more(&mut self, context: &Context) -> bool {
        let wanted = (self.used_bytes + self.used_bytes / 4).min(self.limit_bytes);
        let grant = self.grant.get_or_insert_with(|| context.engine.transactions().grant());
        // A collection that grows needs room for its old and its new storage at once.
        let is_granted = self.used_bytes <= wanted
            && memory::require_room(2 * wanted).is_ok()
            && grant.raise_to(wanted);
        if is_granted {
            self.granted_bytes = wanted;
        }
        is_granted
    }

    pub fn give_back_all(&mut self) {
        self.used_bytes = 0;
    }
}
