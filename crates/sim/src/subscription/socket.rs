//! One end of a connection over the simulated network, which carries values in place of bytes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;

use tokio::runtime::Handle;
use wakeline_proto::tasks::block_on;
use wakeline_types::{Error, Latch, Result, SqlState};

use crate::network::{Parcel, Reader, Writer};
use crate::scheduler;

pub struct Socket<In> {
    writer: Writer,
    /// What has arrived. `None` is the end of the connection.
    arrived: Rc<RefCell<VecDeque<Option<In>>>>,
}

impl<In: 'static> Socket<In> {
    /// `latch` is set whenever something arrives.
    pub fn new(writer: Writer, reader: Reader, latch: Arc<Latch>) -> Socket<In> {
        let arrived = Rc::<RefCell<VecDeque<_>>>::default();
        let queue = arrived.clone();
        scheduler::spawn(scheduler::process(), "receive", move || {
            let mut is_open = true;
            while is_open {
                let parcel = block_on(&Handle::current(), poll_fn(|context| reader.poll(context)));
                let message = match parcel {
                    Parcel::Value(value) => Some(*value.downcast().expect("the peer's kind")),
                    _ => None,
                };
                is_open = message.is_some();
                queue.borrow_mut().push_back(message);
                latch.set();
            }
        });
        Socket { writer, arrived }
    }

    pub fn send(&self, message: impl Send + 'static) {
        self.writer.send(Parcel::Value(Box::new(message)));
    }

    pub fn is_quiet(&self) -> bool {
        self.arrived.borrow().is_empty()
    }

    /// The next message, if it has arrived.
    pub fn receive(&self) -> Result<Option<In>> {
        let arrived = &mut *self.arrived.borrow_mut();
        match arrived.front() {
            Some(None) => Err(Error::new(SqlState::CONNECTION_FAILURE, "connection reset")),
            _ => Ok(arrived.pop_front().flatten()),
        }
    }
}
