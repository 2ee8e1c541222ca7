//! The parts of the enclosing statement that a query can refer to: outer rows and `WITH` queries.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use wakeline_engine::RowLock;
use wakeline_expr::{Bindings, Expr, ExprKind};
use wakeline_types::{Error, Oid, Result, SqlState};

use super::expr::{Binder, intern};
use super::notes::Notes;
use super::scope::Scope;
use super::with::CteScope;
use crate::ast;
use crate::context::Context;
use crate::plan::{CommonTable, Correlation, Dependencies};

/// The most depth that joins, `WITH` queries and subscripted assignments may together add to a
/// statement. They are written as flat lists, but they execute as trees.
const DEPTH_MAX: usize = 5000;

#[derive(Clone, Copy)]
pub struct Nesting<'a> {
    pub context: &'a Context,
    pub statement: &'a Statement,
    pub frame: Option<&'a Frame<'a>>,
    pub ctes: Option<&'a CteScope<'a>>,
    /// How many of the enclosing queries may run this one more than once.
    pub loops: usize,
    /// Whether this is the top-level statement, rather than a query nested in it.
    pub is_top: bool,
    pub reader: Reader,
    pub locks: Locks<'a>,
    pub notes: Option<&'a RefCell<Notes>>,
}

/// Whose privileges a query reads its relations with.
#[derive(Clone, Copy)]
pub enum Reader {
    Session,
    /// Inside a view, where the schemas' privileges do not count.
    Role(Oid),
    /// The query will not be run.
    Nobody,
}

/// The row locks that a query takes on the items of its `FROM`.
#[derive(Clone, Copy, Default)]
pub struct Locks<'a> {
    pub clauses: &'a [ast::Locking],
    /// The lock that an enclosing query takes on this one as a whole.
    pub inherited: Option<RowLock>,
}

impl Locks<'_> {
    /// The strongest lock, with the least patient wait, that applies to the item called `name`.
    pub fn of(self, name: Option<&str>) -> Option<RowLock> {
        let applies = |clause: &&ast::Locking| {
            clause.tables.is_empty() || clause.tables.iter().any(|it| Some(&*it.text) == name)
        };
        let all = self.clauses.iter().filter(applies).map(|clause| clause.lock);
        all.chain(self.inherited).reduce(|a, b| RowLock {
            strength: a.strength.max(b.strength),
            wait: a.wait.max(b.wait),
        })
    }
}

/// The state that is shared by all the queries of one statement while it is bound.
#[derive(Default)]
pub struct Statement {
    depth: Cell<usize>,
    /// The outer rows that have been referred to, among the queries that are still being bound.
    reads: RefCell<Vec<Bindings>>,
    changes: RefCell<Vec<Rc<CommonTable>>>,
    /// Counts the calls of volatile functions, and the clauses that lock rows.
    side_effects: Cell<usize>,
}

/// The row of an enclosing query.
pub struct Frame<'a> {
    parent: Option<&'a Frame<'a>>,
    pub scope: &'a Scope,
    bindings: Bindings,
    captured: RefCell<Vec<Expr>>,
}

impl<'a> Nesting<'a> {
    /// Binds a whole statement. Also returns its data-modifying `WITH` queries.
    pub fn top<T>(
        context: &Context,
        bind: impl FnOnce(Nesting) -> Result<T>,
    ) -> Result<(T, Vec<Rc<CommonTable>>)> {
        let statement = &Statement::default();
        let top = Nesting {
            context,
            statement,
            frame: None,
            ctes: None,
            loops: 0,
            is_top: true,
            reader: Reader::Session,
            locks: Locks::default(),
            notes: None,
        };
        Ok((bind(top)?, statement.changes.take()))
    }

    pub fn binder(self, scope: &'a Scope) -> Binder<'a> {
        let mut binder = Binder::new(self.context, scope);
        (binder.nesting, binder.notes) = (Some(self), self.notes);
        binder
    }

    /// Adds to the notes, if any are being taken.
    pub fn take_note(self, write: impl FnOnce(&mut Notes)) {
        if let Some(notes) = self.notes {
            write(&mut notes.borrow_mut());
        }
    }

    /// Runs `bind` with `scope` as the nearest outer query. Also returns the values of that query's
    /// row that were referred to.
    pub fn with_outer_scope<T>(
        self,
        scope: &Scope,
        bind: impl FnOnce(Nesting) -> Result<T>,
    ) -> Result<(T, Correlation)> {
        let frame = Frame {
            parent: self.frame,
            scope,
            bindings: Bindings::default(),
            captured: RefCell::default(),
        };
        let bound = bind(Nesting { frame: Some(&frame), loops: self.loops + 1, ..self })?;
        self.forget(&frame.bindings);
        Ok((bound, Correlation { bindings: frame.bindings, values: frame.captured.into_inner() }))
    }

    /// Runs `bind`, and also returns the outer rows that its result depends on.
    pub fn with_dependencies<T>(
        self,
        bind: impl FnOnce() -> Result<T>,
    ) -> Result<(T, Dependencies)> {
        let earlier = self.statement.reads.take();
        let bound = bind();
        let reads = self.statement.reads.replace(earlier);
        reads.iter().for_each(|bindings| self.note(bindings));
        Ok((bound?, Dependencies(reads)))
    }

    /// Runs `bind`, and also returns whether what it bound is volatile or locks rows.
    pub fn with_volatility<T>(self, bind: impl FnOnce() -> Result<T>) -> Result<(T, bool)> {
        let before = self.statement.side_effects.get();
        Ok((bind()?, self.statement.side_effects.get() > before))
    }

    pub fn note_side_effect(self) {
        self.statement.side_effects.update(|count| count + 1);
    }

    pub fn note(self, read: &Bindings) {
        intern(&mut self.statement.reads.borrow_mut(), read.clone());
    }

    /// Stops tracking `bindings` once their query is bound. Nothing outside it can depend on them.
    pub fn forget(self, bindings: &Bindings) {
        self.statement.reads.borrow_mut().retain(|read| read != bindings);
    }

    /// The nearest enclosing query whose scope passes `test`.
    pub fn frame_where(self, test: impl Fn(&Scope) -> bool) -> Option<&'a Frame<'a>> {
        std::iter::successors(self.frame, |frame| frame.parent).find(|frame| test(frame.scope))
    }

    /// Makes `value`, which reads the row of `frame`, available to the queries nested in it.
    pub fn capture(self, frame: &Frame, value: Expr) -> Expr {
        self.note(&frame.bindings);
        let ty = value.ty;
        let place = intern(&mut frame.captured.borrow_mut(), value);
        Expr { kind: ExprKind::Outer(frame.bindings.clone(), place), ty }
    }

    pub fn add_change(self, table: Rc<CommonTable>) {
        self.statement.changes.borrow_mut().push(table);
    }

    pub fn deepen(self, depth: usize) -> Result<()> {
        self.statement.depth.update(|total| total + depth);
        if self.statement.depth.get() > DEPTH_MAX {
            let message = "statement has too many joins, WITH queries or subscripted assignments";
            return Err(Error::new(SqlState::STATEMENT_TOO_COMPLEX, message));
        }
        self.context.backend.check()
    }
}
