//! Binding the calls of window functions, and the order of an aggregate's inputs.

use wakeline_expr::{Aggregate, Argument, Coercion, Expr, ExprKind, can_cast, unify};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type};

use super::expr::{Binder, Clause, intern};
use crate::ast::{self, Frame, FrameBound, FrameUnit, WindowSpec};
use crate::plan::{AggregateCall, SortKey, WindowCall, WindowFunction, columns_of};

/// The maximum number of window function calls in a query, and also of named windows.
const WINDOWS_MAX: usize = 1664;

/// In `FUNCTIONS`, a placeholder for the type of the first argument.
const VALUE: Type = Type::Any;

/// Each window function's name, kind, parameter types, number of required arguments and result
/// type.
const FUNCTIONS: &[(&str, WindowFunction, &[Type], usize, Type)] = &[
    ("row_number", WindowFunction::RowNumber, &[], 0, Type::Int8),
    ("rank", WindowFunction::Rank, &[], 0, Type::Int8),
    ("dense_rank", WindowFunction::DenseRank, &[], 0, Type::Int8),
    ("percent_rank", WindowFunction::PercentRank, &[], 0, Type::Float8),
    ("cume_dist", WindowFunction::CumulativeDistribution, &[], 0, Type::Float8),
    ("ntile", WindowFunction::Ntile, &[Type::Int4], 1, Type::Int4),
    ("lag", WindowFunction::Lag, &[VALUE, Type::Int4, VALUE], 1, VALUE),
    ("lead", WindowFunction::Lead, &[VALUE, Type::Int4, VALUE], 1, VALUE),
    ("first_value", WindowFunction::FirstValue, &[VALUE], 1, VALUE),
    ("last_value", WindowFunction::LastValue, &[VALUE], 1, VALUE),
    ("nth_value", WindowFunction::NthValue, &[VALUE, Type::Int4], 2, VALUE),
];

/// A query's named windows, and the window function calls that have been bound so far.
#[derive(Default)]
pub struct Windows<'a> {
    named: Vec<(&'a str, Definition<'a>)>,
    pub calls: Vec<WindowCall>,
}

/// A window definition, including the clauses that it inherits from a named window.
#[derive(Clone, Copy)]
struct Definition<'a> {
    partition_by: &'a [ast::Expr],
    order_by: &'a [ast::SortKey],
    frame: Option<&'a Frame<ast::Expr>>,
}

impl<'a> Windows<'a> {
    pub fn named(definitions: &'a [(ast::Name, WindowSpec)]) -> Result<Windows<'a>> {
        check_count(definitions.len())?;
        let mut windows = Windows::default();
        for (name, spec) in definitions {
            if windows.named.iter().any(|earlier| earlier.0 == name.text) {
                let message = format!("window \"{}\" is already defined", name.text);
                return Err(name.at.mark(windowing_error(message)));
            }
            windows.named.push((&name.text, windows.resolve(spec)?));
        }
        Ok(windows)
    }

    fn resolve<'b>(&self, spec: &'b WindowSpec) -> Result<Definition<'b>>
    where
        'a: 'b,
    {
        let WindowSpec { base, is_bare, partition_by, order_by, frame } = spec;
        let own = Definition { partition_by, order_by, frame: frame.as_ref() };
        let Some(ast::Name { text: name, at }) = base else { return Ok(own) };
        let Some(&(_, base)) = self.named.iter().find(|each| each.0 == name) else {
            let message = format!("window \"{name}\" does not exist");
            return Err(at.mark(Error::new(SqlState::UNDEFINED_OBJECT, message)));
        };
        let overridden = match () {
            _ if *is_bare => return Ok(base),
            _ if !partition_by.is_empty() => "PARTITION BY",
            _ if !order_by.is_empty() && !base.order_by.is_empty() => "ORDER BY",
            _ if base.frame.is_some() => "frame",
            _ if order_by.is_empty() => return Ok(Definition { frame: own.frame, ..base }),
            _ => return Ok(Definition { partition_by: base.partition_by, ..own }),
        };
        Err(at.mark(windowing_error(format!("cannot override {overridden} of window \"{name}\""))))
    }
}

/// Whether [`Binder::window_call`] handles `call`. That includes a window function without `OVER`,
/// which it rejects.
pub fn needs_window(call: &ast::Call) -> bool {
    call.over.is_some() || FUNCTIONS.iter().any(|each| each.0 == call.function.name)
}

pub fn has_window(expr: &Expr) -> bool {
    expr.any(&mut |kind| matches!(kind, ExprKind::Window(_)))
}

pub fn misplaced_window(clause: &str) -> Error {
    windowing_error(format!("window functions are not allowed in {clause}"))
}

fn windowing_error(message: String) -> Error {
    Error::new(SqlState::WINDOWING_ERROR, message)
}

fn check_count(windows: usize) -> Result<()> {
    if windows <= WINDOWS_MAX {
        return Ok(());
    }
    let message = format!("a query can have at most {WINDOWS_MAX} windows");
    Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

impl Binder<'_> {
    pub(super) fn window_call(&mut self, call: &ast::Call) -> Result<Expr> {
        let name = &call.function.name;
        let Some(spec) = &call.over else {
            let message = format!("window function {name} requires an OVER clause");
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
        };
        if !self.clause.allows_windows {
            return Err(misplaced_window(self.clause.name));
        }
        let is_named = call.arguments.iter().any(|(name, _)| name.is_some());
        if call.distinct || !call.order_by.is_empty() || is_named {
            return Err(Error::unsupported("DISTINCT, ORDER BY or a name in a window's arguments"));
        }
        let window = self.windows.resolve(spec)?;
        let (bound, ty) = self.within(Clause::WINDOW, |binder| binder.over(call, window))?;
        let place = intern(&mut self.windows.calls, bound);
        check_count(self.windows.calls.len())?;
        Ok(Expr { kind: ExprKind::Window(place), ty })
    }

    fn over(&mut self, call: &ast::Call, window: Definition) -> Result<(WindowCall, Type)> {
        let arguments = call.arguments.iter().map(|(_, value)| self.expr(value));
        let arguments = arguments.collect::<Result<_>>()?;
        let (function, arguments, filter, ty) = match own_function(call, arguments, self.style)? {
            Ok((function, arguments, ty)) => (function, arguments, None, ty),
            Err(arguments) => {
                let (aggregate, ty) = self.window_aggregate(call, arguments)?;
                let AggregateCall { function, arguments, filter, .. } = aggregate;
                (WindowFunction::Aggregate(function), arguments, filter, ty)
            }
        };
        let partition = window
            .partition_by
            .iter()
            .map(|key| self.apart(|it| it.expr(key)).0.map(Expr::settled));
        let partition = partition.collect::<Result<_>>()?;
        let order = self.sort_keys(window.order_by)?;
        let frame = match window.frame {
            Some(frame) => frame.try_map(|offset| self.frame_offset(offset))?,
            None => Frame {
                unit: FrameUnit::Peers,
                bounds: [FrameBound::UnboundedPreceding, FrameBound::CurrentRow],
            },
        };
        Ok((WindowCall { function, arguments, filter, partition, order, frame }, ty))
    }

    /// Binds `call` as an aggregate over a window, without adding it to the query's aggregates. Its
    /// arguments may contain the query's aggregates, which would be rejected as nested. So
    /// placeholder columns replace the arguments while the call is resolved.
    fn window_aggregate(
        &mut self,
        call: &ast::Call,
        arguments: Vec<Expr>,
    ) -> Result<(AggregateCall, Type)> {
        let stand_in = |(place, value): (usize, &Expr)| Argument {
            name: None,
            value: if value.ty == Type::Unknown {
                value.clone()
            } else {
                Expr::column(place, value.ty)
            },
        };
        let own = std::mem::take(&mut self.aggregates);
        let result = self.apply(call, arguments.iter().enumerate().map(stand_in).collect())?;
        let Some(mut aggregate) = std::mem::replace(&mut self.aggregates, own).pop() else {
            let message =
                format!("{} is neither a window function nor an aggregate", call.function);
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
        };
        for argument in &mut aggregate.arguments {
            argument.rewrite(&mut |kind| match kind {
                ExprKind::Column(place) => Ok(Some(arguments[*place].kind.clone())),
                _ => Ok(None),
            })?;
        }
        Ok((aggregate, result.ty))
    }

    fn frame_offset(&mut self, offset: &ast::Expr) -> Result<Expr> {
        let bound = self.bind(Clause::plain("a window frame"), offset)?;
        if !columns_of([&bound]).is_empty() {
            let message = "the offset of a window frame must not contain variables";
            return Err(offset.at.mark(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message)));
        }
        bound.argument_of("a window frame", Type::Int8, self.style)
    }

    fn sort_keys(&mut self, keys: &[ast::SortKey]) -> Result<Vec<SortKey<Expr>>> {
        let key = |&ast::SortKey { ref expr, descending, nulls_first }| {
            Ok(SortKey { by: self.apart(|it| it.expr(expr)).0?.settled(), descending, nulls_first })
        };
        keys.iter().map(key).collect()
    }

    /// The order in which an aggregate receives its rows. `DISTINCT` also sorts them by the
    /// arguments, unless the order cannot affect the result.
    pub(super) fn input_order(
        &mut self,
        call: &ast::Call,
        aggregate: Aggregate,
        arguments: &[Expr],
    ) -> Result<Vec<SortKey<Expr>>> {
        let clause = Clause::plain("the ORDER BY of an aggregate");
        let mut order = self.within(clause, |binder| binder.sort_keys(&call.order_by))?;
        if arguments.iter().any(has_window) {
            let message = "aggregate function calls cannot contain window function calls";
            return Err(Error::new(SqlState::GROUPING_ERROR, message));
        }
        let is_argument = |key: &SortKey<Expr>| {
            arguments.iter().any(|argument| match &argument.kind {
                ExprKind::Cast(operand, ..) if **operand == key.by => true,
                _ => argument.kind == key.by.kind,
            })
        };
        if call.distinct && !order.iter().all(is_argument) {
            let message = "an aggregate with DISTINCT can be ordered only by its arguments";
            return Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message));
        }
        use Aggregate::{Average, Count, Extreme, Sum};
        if call.distinct && !matches!(aggregate, Count | Sum | Average | Extreme(_)) {
            let ascending =
                |by: &Expr| SortKey { by: by.clone(), descending: false, nulls_first: false };
            order.extend(arguments.iter().map(ascending));
        }
        Ok(order)
    }
}

type Typed = (WindowFunction, Vec<Expr>, Type);

/// Resolves a call of a true window function, such as `rank`. For any other function, returns the
/// arguments in the inner `Err`.
fn own_function(
    call: &ast::Call,
    mut arguments: Vec<Expr>,
    style: &Style,
) -> Result<Result<Typed, Vec<Expr>>> {
    let fits = |parameters: &[Type], required| {
        let mut pairs = arguments.iter().zip(parameters);
        (required..=parameters.len()).contains(&arguments.len())
            && pairs.all(|(given, ty)| *ty == VALUE || can_cast(given.ty, *ty, Coercion::Implicit))
    };
    let in_catalog = call.function.schema.as_deref().is_none_or(|schema| schema == "pg_catalog");
    let found = FUNCTIONS.iter().find(|it| it.0 == call.function.name && fits(it.2, it.3));
    let Some(&(_, function, parameters, _, result)) = found.filter(|_| in_catalog) else {
        return Ok(Err(arguments));
    };
    if call.filter.is_some() {
        return Err(Error::unsupported("FILTER on a window function that is no aggregate"));
    }
    let mut values = Vec::new();
    for (argument, ty) in arguments.iter_mut().zip(parameters) {
        match *ty {
            VALUE => values.push(argument),
            ty => *argument = argument.clone().cast(ty, Coercion::Implicit, style)?,
        }
    }
    let ty = if result == VALUE { unify(&call.function.name, &mut values, style)? } else { result };
    Ok(Ok((function, arguments, ty)))
}
