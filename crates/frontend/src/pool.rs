//! Serving many connections on one thread.
//!
//! With a thread for each connection, a commit costs two switches of threads: one when its command
//! arrives, and one when it is durable. A connection whose commit finds the log busy therefore joins a
//! [`Lane`], in which one thread serves it together with others. It goes back to a thread of its own as
//! soon as it is slow, waits for anything else, or falls silent.

mod lane;

use std::num::NonZero;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use self::lane::Lane;
use crate::client::Client;

/// A lane polls all its connections each time that it runs out of work, so it must not have many.
const LANE_CONNECTIONS_MAX: usize = 24;

/// There is a lane for each core but one, which is left to the flusher and the senders. More are added
/// when those are full.
pub struct Pool {
    lanes: Mutex<Vec<Arc<Lane>>>,
}

impl Default for Pool {
    fn default() -> Pool {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Pool { lanes: Mutex::new((1..cores.max(2)).map(|_| Arc::default()).collect()) }
    }
}

impl Pool {
    /// Serves `client`, or whichever connection this thread has when it leaves a lane, until that ends.
    pub(crate) fn serve(&self, client: Client) {
        let mut client = Box::new(client);
        let mut shares_from = Instant::now();
        while client.run(|| shares_from <= Instant::now()) {
            (client, shares_from) = self.emptiest_lane().serve(client);
        }
        client.close();
    }

    /// Each thread in a lane holds one reference to it, and so stands for one connection.
    fn emptiest_lane(&self) -> Arc<Lane> {
        let mut lanes = self.lanes.lock();
        let emptiest = lanes.iter().min_by_key(|lane| Arc::strong_count(lane));
        match emptiest.filter(|lane| Arc::strong_count(lane) <= LANE_CONNECTIONS_MAX) {
            Some(lane) => lane.clone(),
            None => lanes.push_mut(Arc::default()).clone(),
        }
    }
}
