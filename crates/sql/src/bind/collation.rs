//! Deriving the collation of an expression.
//!
//! Every collation sorts by bytes, so the only thing that one decides is which letters have a case.
//! The default collation follows the database's locale, and under any other only ASCII letters have one.

use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Casing, Category, Type};

use super::expr::Binder;
use crate::ast;

/// Where the operands of an operation differ, the later variant wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Collation {
    #[default]
    Default,
    /// That of a column which was declared with `C` or its like, and of every `name`.
    ImplicitC,
    ExplicitDefault,
    ExplicitC,
}

impl Collation {
    pub fn is_c(self) -> bool {
        matches!(self, Collation::ImplicitC | Collation::ExplicitC)
    }

    /// The collation of a column, or of the output of a subquery.
    pub fn implicit(is_c: bool) -> Collation {
        if is_c { Collation::ImplicitC } else { Collation::Default }
    }
}

/// Fails unless `COLLATE` can be applied to `ty`.
pub fn require_collatable(ty: Type) -> Result<()> {
    if is_collatable(ty) {
        return Ok(());
    }
    let message = format!("collations are not supported by type {ty}");
    Err(Error::new(SqlState::DATATYPE_MISMATCH, message))
}

fn is_collatable(ty: Type) -> bool {
    ty == Type::Unknown || ty.element().unwrap_or(ty).category() == Category::String
}

impl Binder<'_> {
    /// Notes the collation of an operand of the operation that is being bound.
    pub(super) fn note_collation(&self, collation: Collation) {
        self.collation.set(self.collation.get().max(collation));
    }

    /// Runs `bind`, whose operands then have no say in the collation of the enclosing operation.
    /// Returns their own collation too.
    pub(super) fn apart<T>(&mut self, bind: impl FnOnce(&mut Self) -> T) -> (T, Collation) {
        let enclosing = self.collation.take();
        let bound = bind(self);
        (bound, self.collation.replace(enclosing))
    }

    /// Makes an operation follow the collation of its `operands`, and passes that on if its result
    /// is text.
    pub(super) fn collate_operation(&self, operation: &mut Expr, operands: Collation) {
        if operands.is_c() && self.style.casing == Casing::Unicode {
            operation.use_ascii_case();
        }
        if is_collatable(operation.ty) {
            self.note_collation(operands.max(Collation::implicit(operation.ty == Type::Name)));
        }
    }

    /// Binds `operand COLLATE name`, where no name stands for the default.
    pub(super) fn collated(&mut self, operand: &ast::Expr, name: Option<&str>) -> Result<Expr> {
        let bound = self.apart(|binder| binder.expr(operand)).0?;
        require_collatable(bound.ty)?;
        self.note_collation(name.map_or(Collation::ExplicitDefault, |_| Collation::ExplicitC));
        Ok(bound)
    }
}
