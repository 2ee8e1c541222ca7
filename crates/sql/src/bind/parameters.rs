//! What `$1`, `$2` and so on stand for.
//!
//! A statement is bound once when it is prepared, only to learn its types. Then it is bound for
//! each run with its parameters as constants, unless it makes a [template](crate::template).

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::OnceLock;

use wakeline_expr::{Coercion, Expr, ExprKind, WantedType, can_cast};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Type;

use super::expr::{Binder, Clause};
use super::scope::Scope;
use crate::ast::{self, Locate};
use crate::context::Context;

/// The protocol counts parameters in 16 bits.
const PARAMETERS_MAX: usize = u16::MAX as usize;

#[derive(Clone, Default)]
pub enum Parameters {
    #[default]
    None,
    /// A constant or a placeholder for each parameter, with the parameter's type.
    Given(Rc<[Expr]>),
    /// The types that are being inferred. An entry is `None` if its parameter was not declared and
    /// has not been used so far.
    Inferring(Rc<RefCell<Vec<Option<WantedType>>>>),
}

impl Parameters {
    /// Starts inferring types. A parameter declared as `unknown` is inferred like an undeclared
    /// one.
    pub fn inferring(declared: &[Type]) -> Parameters {
        let known =
            |ty: &Type| (*ty != Type::Unknown).then(|| WantedType::new(OnceLock::from(*ty)));
        Parameters::Inferring(Rc::new(RefCell::new(declared.iter().map(known).collect())))
    }

    pub fn placeholders(types: &[Type]) -> Parameters {
        let placeholder =
            |(place, ty): (usize, &Type)| Expr { kind: ExprKind::Argument(place), ty: *ty };
        Parameters::Given(types.iter().enumerate().map(placeholder).collect())
    }

    pub fn get(&self, number: usize) -> Result<Expr> {
        let undefined = || {
            Error::new(SqlState::UNDEFINED_PARAMETER, format!("there is no parameter ${number}"))
        };
        let place = number.checked_sub(1).filter(|place| *place < PARAMETERS_MAX);
        match (self, place.ok_or_else(undefined)?) {
            (Parameters::None, _) => Err(undefined()),
            (Parameters::Given(values), place) => values.get(place).cloned().ok_or_else(undefined),
            (Parameters::Inferring(types), place) => {
                let mut types = types.borrow_mut();
                if types.len() <= place {
                    types.resize(place + 1, None);
                }
                let wanted = types[place].get_or_insert_default().clone();
                let ty = wanted.get().copied().unwrap_or(Type::Unknown);
                Ok(Expr { kind: ExprKind::Parameter(wanted), ty })
            }
        }
    }

    /// The types that binding inferred. A parameter whose uses imply no type is `text`, as a
    /// literal would be.
    pub fn inferred(&self) -> Result<Vec<Type>> {
        let Parameters::Inferring(types) = self else { return Ok(Vec::new()) };
        let settle = |(place, wanted): (usize, &Option<WantedType>)| match wanted {
            Some(wanted) => Ok(wanted.get().copied().unwrap_or(Type::Text)),
            None => Err(Error::new(
                SqlState::INDETERMINATE_DATATYPE,
                format!("could not determine data type of parameter ${}", place + 1),
            )),
        };
        types.borrow().iter().enumerate().map(settle).collect()
    }
}

/// Binds an argument of `EXECUTE` for a parameter of type `ty`.
pub fn argument(context: &mut Context, argument: &ast::Expr, ty: Type) -> Result<Expr> {
    let nothing = Scope::default();
    let clause = Clause::plain("EXECUTE parameters");
    let bound = Binder::new(context, &nothing).bind(clause, argument)?;
    if !can_cast(bound.ty, ty, Coercion::Assignment) {
        let message = format!("a value of type {} cannot be a parameter of type {ty}", bound.ty);
        return Err(argument.at.mark(Error::new(SqlState::DATATYPE_MISMATCH, message)));
    }
    bound.cast(ty, Coercion::Assignment, &context.style).at(argument.at)
}
