//! How threads sleep and are woken.
//!
//! Every wait follows one pattern: subscribe, then repeatedly test the condition and wait. A latch
//! stays set until a wait clears it, so a wake-up between the test and the wait is never lost.

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::world::{self, World};

/// A flag on which one thread sleeps, and which other threads set to wake it.
#[derive(Default)]
pub struct Latch {
    state: Mutex<LatchState>,
    woken: Condvar,
    /// A socket pair (write end, read end) through which `set` interrupts `poll`. It is created on
    /// first use, because most threads never wait on a socket.
    wake_sockets: OnceLock<(UnixStream, UnixStream)>,
}

#[derive(Default)]
struct LatchState {
    set: bool,
    on_socket: bool,
    /// Wakes a simulated thread that waits on the latch, or whoever [watches](Latch::watch) it.
    sleeper: Option<Waker>,
}

/// What a wait on a socket waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Read,
    Write,
    ReadOrWrite,
}

impl Latch {
    pub fn set(&self) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.set, true) {
            return;
        }
        let (sleeper, on_socket) = (state.sleeper.take(), state.on_socket);
        drop(state);
        if let Some(sleeper) = sleeper {
            sleeper.wake();
        }
        match self.wake_sockets.get().filter(|_| on_socket) {
            // Ignore a failed write: if the socket is full, its unread bytes will wake the owner.
            Some((writer, _)) => drop((&*writer).write(&[0])),
            None => drop(self.woken.notify_one()),
        }
    }

    /// Returns whether the latch is set. If it is not, the next [`set`](Self::set) also wakes `watcher`,
    /// so that one thread can wait for many latches, or a task for one.
    pub fn watch(&self, watcher: &Waker) -> bool {
        let mut state = self.state.lock();
        if !state.set {
            state.sleeper = Some(watcher.clone());
        }
        state.set
    }

    pub fn clear(&self) {
        self.state.lock().set = false;
    }

    /// Sleeps until the latch is set or `deadline` passes, and clears it.
    pub fn wait(&self, deadline: Option<Instant>) {
        if let Some(world) = world::simulated() {
            return self.wait_in(world, deadline);
        }
        let mut state = self.state.lock();
        if !state.set {
            match deadline {
                Some(deadline) => drop(self.woken.wait_until(&mut state, deadline)),
                None => self.woken.wait(&mut state),
            }
        }
        state.set = false;
    }

    #[cold]
    fn wait_in(&self, world: &dyn World, deadline: Option<Instant>) {
        while !self.state.lock().set && deadline.is_none_or(|deadline| world.now() < deadline) {
            self.state.lock().sleeper = Some(world.waker());
            if let Some(deadline) = deadline {
                world.wake_by(deadline);
            }
            world.park();
        }
        *self.state.lock() = LatchState::default();
    }

    /// Like [`wait`](Self::wait), but also returns when `socket` is ready or closed.
    pub fn wait_on_socket(
        &self,
        socket: BorrowedFd<'_>,
        interest: Interest,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let flags = match interest {
            Interest::Read => PollFlags::IN,
            Interest::Write => PollFlags::OUT,
            Interest::ReadOrWrite => PollFlags::IN | PollFlags::OUT,
        };
        self.wait_on_sockets(&mut vec![PollFd::from_borrowed_fd(socket, flags)], deadline)
    }

    /// Like [`wait_on_socket`](Self::wait_on_socket), for any number of sockets. Afterwards, the
    /// `revents` of each say whether it is ready. If the latch is already set, none is polled.
    pub fn wait_on_sockets<'a>(
        &'a self,
        sockets: &mut Vec<PollFd<'a>>,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        let mut reader = self.wake_reader()?;
        {
            let mut state = self.state.lock();
            if std::mem::take(&mut state.set) {
                return Ok(());
            }
            state.on_socket = true;
        }
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        sockets.push(PollFd::new(reader, PollFlags::IN));
        let outcome = poll(sockets, timeout.as_ref());
        let was_woken = sockets.pop().is_some_and(|own| !own.revents().is_empty());
        *self.state.lock() = LatchState::default();
        if was_woken {
            let _drained = reader.read(&mut [0; 16]);
        }
        match outcome {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(cause) => Err(cause.into()),
        }
    }

    fn wake_reader(&self) -> io::Result<&UnixStream> {
        if let Some((_, reader)) = self.wake_sockets.get() {
            return Ok(reader);
        }

        let (writer, reader) = UnixStream::pair()?;
        writer.set_nonblocking(true)?;
        reader.set_nonblocking(true)?;
        Ok(&self.wake_sockets.get_or_init(|| (writer, reader)).1)
    }
}

impl Wake for Latch {
    fn wake(self: Arc<Latch>) {
        self.set();
    }
}

/// The latches of the threads that wait for one kind of event. Clones share the same list.
#[derive(Clone, Default)]
pub struct Notifier(Arc<Mutex<Vec<Arc<Latch>>>>);

impl Notifier {
    #[must_use = "dropping a subscription ends it"]
    pub fn subscribe(&self, latch: &Arc<Latch>) -> Subscription {
        self.0.lock().push(latch.clone());
        Subscription { notifier: self.clone(), latch: latch.clone() }
    }

    pub fn notify(&self) {
        // Set the latches outside the lock, because a woken thread may take that lock at once to
        // unsubscribe.
        let latches = self.0.lock().clone();
        for latch in &latches {
            latch.set();
        }
    }
}

pub struct Subscription {
    notifier: Notifier,
    latch: Arc<Latch>,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut latches = self.notifier.0.lock();
        if let Some(index) = latches.iter().position(|latch| Arc::ptr_eq(latch, &self.latch)) {
            latches.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_wake_up_before_the_wait_is_not_lost() {
        let latch = Arc::<Latch>::default();
        let notifier = Notifier::default();
        let subscription = notifier.subscribe(&latch);
        notifier.notify();
        latch.wait(None);
        drop(subscription);
        notifier.notify();
        assert!(!latch.state.lock().set);
    }

    #[test]
    fn a_watcher_is_woken_by_the_latch_that_it_watches() {
        let (latch, watcher) = (Latch::default(), Arc::<Latch>::default());
        assert!(!latch.watch(&watcher.clone().into()));
        latch.set();
        watcher.wait(None);
        assert!(latch.watch(&watcher.clone().into()));
    }

    #[test]
    fn setting_the_latch_ends_a_wait_on_a_silent_socket() {
        let latch = Latch::default();
        let (socket, _peer) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| latch.wait_on_socket(socket.as_fd(), Interest::Read, None));
            while !latch.state.lock().on_socket {
                std::thread::yield_now();
            }
            latch.set();
            assert!(waiter.join().unwrap().is_ok());
        });
    }
}
