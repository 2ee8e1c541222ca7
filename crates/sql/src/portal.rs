//! Portals, which are statements with bound parameters whose rows can be fetched in batches. A
//! cursor is a portal that `DECLARE` created.
//!
//! A portal is closed when its transaction ends, or on a rollback to an earlier savepoint. Only a
//! cursor `WITH HOLD` outlives a commit.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::HashMap;
use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};

use crate::command::{Outcome, Tag};
use crate::context::Context;
use crate::execute::{self, Row, Rows};
use crate::output::{Format, ResultColumn};
use crate::prepared::Prepared;

const PORTALS_MAX: usize = 10_000;

pub struct Portal {
    pub columns: Option<Vec<ResultColumn>>,
    /// The format of each column.
    pub formats: Vec<Format>,
    /// The prepared statement that the portal was bound from. `None` for a cursor.
    pub(crate) source: Option<Rc<Prepared>>,
    /// The name is usually empty. An empty `String` has a dangling pointer, on which glibc's `memcmp` is slow,
    /// whereas an `Rc<str>` always has an allocation.
    name: Rc<str>,
    hold: bool,
    state: Cell<State>,
    /// The number of rows that the portal has returned.
    position: Cell<u64>,
}

#[derive(Default)]
enum State {
    Unstarted(Rc<[Expr]>),
    Open(Tag, Rows),
    Exhausted(Tag),
    /// The portal is running, has failed, or held a command that has already run.
    #[default]
    NotRunnable,
}

impl Portal {
    pub(crate) fn bound(
        name: &str,
        source: Rc<Prepared>,
        arguments: Rc<[Expr]>,
        columns: Option<Vec<ResultColumn>>,
        formats: Vec<Format>,
    ) -> Portal {
        let name = name.into();
        let state = Cell::new(State::Unstarted(arguments));
        let source = Some(source);
        let position = Cell::new(0);
        Portal { columns, formats, source, name, hold: false, state, position }
    }

    pub(crate) fn cursor(name: &str, hold: bool, columns: Option<Vec<ResultColumn>>) -> Portal {
        let formats = vec![Format::Text; columns.as_ref().map_or(0, Vec::len)];
        let name = name.into();
        let state = Cell::default();
        let position = Cell::new(0);
        Portal { columns, formats, source: None, name, hold, state, position }
    }

    /// Takes the arguments of a portal that has not been started. The caller must then start it.
    pub(crate) fn take_arguments(&self) -> Option<Rc<[Expr]>> {
        match self.state.take() {
            State::Unstarted(arguments) => Some(arguments),
            started => {
                self.state.set(started);
                None
            }
        }
    }

    pub(crate) fn open(&self, tag: Tag, rows: Rows) {
        self.state.set(State::Open(tag, rows));
    }

    /// Opens the portal on a query that has just started, and pins that query's view of the data.
    pub(crate) fn open_query(&self, context: &Context, query: Outcome) -> Result<()> {
        self.open(
            query.tag,
            execute::pinned(context, query.rows.ok_or_else(|| self.not_runnable())?)?,
        );
        Ok(())
    }

    pub(crate) fn next(&self, context: &mut Context, row: &mut Row) -> Result<bool> {
        let (tag, mut rows) = match self.state.take() {
            State::Open(tag, rows) => (tag, rows),
            other => {
                self.state.set(other);
                return self.tag().map(|_| false);
            }
        };
        let found = rows.next(context, row)?;
        self.state.set(if found { State::Open(tag, rows) } else { State::Exhausted(tag) });
        self.position.set(self.position.get() + u64::from(found));
        Ok(found)
    }

    /// The command tag. Fails unless the portal is open or exhausted.
    pub(crate) fn tag(&self) -> Result<Tag> {
        let state = self.state.take();
        let tag = match &state {
            State::Open(tag, _) | State::Exhausted(tag) => Ok(*tag),
            State::Unstarted(_) | State::NotRunnable => Err(self.not_runnable()),
        };
        self.state.set(state);
        tag
    }

    pub(crate) fn position(&self) -> u64 {
        self.position.get()
    }

    fn not_runnable(&self) -> Error {
        let message = format!("portal \"{}\" cannot be run", self.name);
        Error::new(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
    }

    /// Materializes the remaining rows, so that they can be fetched after the transaction ends.
    fn detach(&self, context: &mut Context) -> Result<()> {
        self.state.set(match self.state.take() {
            State::Open(tag, rows) => State::Open(tag, execute::materialize(context, rows)?),
            other => other,
        });
        Ok(())
    }
}

/// A position in the order in which a session creates portals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortalMark(u64);

#[derive(Default)]
pub struct Portals {
    open: HashMap<Rc<str>, (PortalMark, Rc<Portal>)>,
    next: PortalMark,
    /// Portals created before this mark are cursors held over from earlier transactions.
    transaction_start: PortalMark,
}

impl Portals {
    pub fn add(&mut self, portal: Portal) -> Result<Rc<Portal>> {
        let name = portal.name.clone();
        if self.open.contains_key(&name) {
            let message = format!("cursor \"{name}\" already exists");
            return Err(Error::new(SqlState::DUPLICATE_CURSOR, message));
        }
        if self.open.len() >= PORTALS_MAX && !name.is_empty() {
            let message = format!("a session can have at most {PORTALS_MAX} cursors and portals");
            return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message)
                .hint("Close those that are no longer needed."));
        }
        let portal = Rc::new(portal);
        self.open.insert(name, (self.next, portal.clone()));
        self.next.0 += 1;
        Ok(portal)
    }

    /// Finds a portal. `noun` is the word for it in the error: "portal" or "cursor".
    pub fn get(&self, noun: &str, name: &str) -> Result<Rc<Portal>> {
        self.open.get(name).map(|(_, portal)| portal.clone()).ok_or_else(|| {
            Error::new(SqlState::INVALID_CURSOR_NAME, format!("{noun} \"{name}\" does not exist"))
        })
    }

    pub fn close(&mut self, name: &str) {
        self.open.remove(name);
    }

    pub fn close_all(&mut self) {
        self.open.clear();
    }

    pub fn mark(&self) -> PortalMark {
        self.next
    }

    pub fn close_since(&mut self, mark: PortalMark) {
        self.open.retain(|_, (made, _)| *made < mark);
    }

    pub fn roll_back(&mut self) {
        self.close_since(self.transaction_start);
    }

    /// Closes every portal except the cursors `WITH HOLD`, and materializes the new ones. Those
    /// survive only if [`commit`](Self::commit) follows.
    pub fn prepare_commit(context: &mut Context) -> Result<()> {
        let Portals { open, transaction_start, .. } = &mut context.portals;
        open.retain(|_, (_, portal)| portal.hold);
        let mut new: Vec<_> =
            open.values().filter(|(made, _)| made >= transaction_start).cloned().collect();
        new.sort_by_key(|(made, _)| *made);
        new.iter().try_for_each(|(_, portal)| portal.detach(context))
    }

    /// Fails if the transaction created a cursor `WITH HOLD`. A prepared transaction may still be
    /// rolled back, so a cursor cannot keep its rows.
    pub fn refuse_new_held_cursors(&self) -> Result<()> {
        if self.open.values().any(|(made, portal)| portal.hold && *made >= self.transaction_start) {
            let message = "cannot PREPARE a transaction that has created a cursor WITH HOLD";
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        Ok(())
    }

    pub fn commit(&mut self) {
        self.transaction_start = self.next;
    }
}
