//! Binding expressions.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;

use wakeline_catalog::Address;
use wakeline_expr::{
    AGGREGATES, Aggregate, Argument, Coercion, Comparison, Expr, ExprKind, ExternalId, FUNCTIONS,
    Function, Part, PureFunction, Signature, Subscript, Volatility, resolve, unify,
};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Style, Type, Value};

use super::collation::Collation;
use super::nesting::Nesting;
use super::notes::{Notes, ResolvedCall};
use super::parameters::Parameters;
use super::scope::Scope;
use super::subquery::reads_enclosing_row;
use super::types::{fold_labels, typed_column};
use super::window::{Windows, needs_window};
use crate::ast::{self, Choice, Composite, Locate, Test};
use crate::context::Context;
use crate::functions::{
    SESSION_FUNCTIONS, SET_FUNCTIONS, SetFunction, domain_value_call, provider_of,
};
use crate::plan::{AggregateCall, Planner, SetCall};

/// Binds the expressions of one query. It also collects their aggregate, window and set-returning
/// calls, which need plan nodes of their own.
pub struct Binder<'a> {
    pub(super) context: &'a Context,
    pub(super) scope: &'a Scope,
    pub(super) style: &'a Style,
    /// `None` outside a statement, as in a column's default. Subqueries are then not allowed.
    pub(super) nesting: Option<Nesting<'a>>,
    pub(super) clause: Clause,
    pub(super) windows: Windows<'a>,
    pub(super) notes: Option<&'a RefCell<Notes>>,
    /// The collation of the operands that the current operation has so far.
    pub(super) collation: Cell<Collation>,
    pub aggregates: Vec<AggregateCall>,
    pub sets: Vec<SetCall>,
}

/// The clause that holds an expression, which decides the kinds of call that it may contain.
#[derive(Clone, Copy)]
pub struct Clause {
    pub(super) name: &'static str,
    pub(super) allows_windows: bool,
    allows_aggregates: bool,
    allows_sets: bool,
}

impl Clause {
    pub const OUTPUT: Clause =
        Clause { name: "SELECT", allows_aggregates: true, allows_sets: true, allows_windows: true };
    pub const WINDOW: Clause = Clause { name: "a window or its arguments", ..Clause::HAVING };
    pub const RETURNING: Clause = Clause::plain("RETURNING");
    pub const HAVING: Clause = Clause { allows_aggregates: true, ..Clause::plain("HAVING") };
    pub const FROM: Clause = Clause { allows_sets: true, ..Clause::plain("functions in FROM") };

    pub const fn plain(name: &'static str) -> Clause {
        Clause { name, allows_aggregates: false, allows_sets: false, allows_windows: false }
    }
}

enum Callee {
    Pure(&'static PureFunction),
    Session(ExternalId, &'static Signature),
    Set(&'static SetFunction),
    Aggregate(&'static Function<Aggregate>),
}

impl Callee {
    fn signature(&self) -> &'static Signature {
        match self {
            Callee::Pure(function) => &function.signature,
            Callee::Session(_, signature) => signature,
            Callee::Set(function) => &function.signature,
            Callee::Aggregate(function) => &function.signature,
        }
    }
}

fn overloads(name: &str) -> impl Iterator<Item = (Callee, &'static Signature)> {
    let pure = FUNCTIONS.overloads(name).map(|(_, f)| (Callee::Pure(f), &f.signature));
    let session = SESSION_FUNCTIONS
        .overloads(name)
        .map(|(place, f)| (Callee::Session(ExternalId(place), &f.signature), &f.signature));
    let sets = SET_FUNCTIONS.overloads(name).map(|(_, f)| (Callee::Set(f), &f.signature));
    let aggregates = AGGREGATES.overloads(name).map(|(_, f)| (Callee::Aggregate(f), &f.signature));
    pure.chain(session).chain(sets).chain(aggregates)
}

impl<'a> Binder<'a> {
    pub fn new(context: &'a Context, scope: &'a Scope) -> Binder<'a> {
        Binder {
            context,
            scope,
            style: &context.style,
            nesting: None,
            windows: Windows::default(),
            clause: Clause::OUTPUT,
            notes: None,
            collation: Cell::default(),
            aggregates: Vec::new(),
            sets: Vec::new(),
        }
    }

    pub fn bind(&mut self, clause: Clause, expr: &ast::Expr) -> Result<Expr> {
        self.bind_with_collation(clause, expr).map(|(bound, _)| bound)
    }

    pub(super) fn bind_with_collation(
        &mut self,
        clause: Clause,
        expr: &ast::Expr,
    ) -> Result<(Expr, Collation)> {
        let (bound, collation) = self.apart(|it| it.within(clause, |binder| binder.expr(expr)));
        let mut bound = bound?;
        fold_labels(self.context, &mut bound).map(|()| (bound, collation)).at(expr.at)
    }

    pub fn condition(&mut self, clause: Clause, expr: &ast::Expr) -> Result<Expr> {
        self.bind(clause, expr)?.argument_of(clause.name, Type::Bool, self.style).at(expr.at)
    }

    /// Adds to the notes, if any are being taken.
    pub(super) fn take_note(&self, write: impl FnOnce(&mut Notes)) {
        if let Some(notes) = self.notes {
            write(&mut notes.borrow_mut());
        }
    }

    fn note_type(&self, written: &ast::Expr, bound: &Expr) {
        self.take_note(|notes| notes.types.set(written, bound.ty));
    }

    pub fn table_function(&mut self, call: &ast::Call) -> Result<Expr> {
        self.within(Clause::FROM, |binder| binder.call(call)).at(call.function.at)
    }

    /// The names and types of the fields of `expr`, if it is a record that a function returned.
    pub fn fields_of(&self, expr: &Expr) -> &'static [(&'static str, Type)] {
        match expr.kind {
            ExprKind::External(_, signature, _) => &signature.fields,
            ExprKind::SetElement(index) => &self.sets[index].function.signature.fields,
            _ => self.scope.source_of(expr).fields,
        }
    }

    pub(super) fn within<T>(&mut self, clause: Clause, bind: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.clause, clause);
        let bound = bind(self);
        self.clause = outer;
        bound
    }

    pub(super) fn expr(&mut self, expr: &ast::Expr) -> Result<Expr> {
        if let ast::ExprKind::Collate(operand, name) = &expr.kind {
            let bound = self.collated(operand, name.as_deref());
            return bound.inspect(|bound| self.note_type(expr, bound)).at(expr.at);
        }
        let (mut bound, operands) = self.apart(|binder| binder.operation(expr));
        bound.iter_mut().for_each(|bound| self.collate_operation(bound, operands));
        bound
    }

    /// This function is recursive, so each kind of expression is bound in a separate function to
    /// keep the stack frame small.
    fn operation(&mut self, expr: &ast::Expr) -> Result<Expr> {
        use ast::ExprKind::*;
        match &expr.kind {
            Literal(value) => Ok(literal(value)),
            Number(text) => number(text, self.style),
            Parameter(number) => self.parameter(*number),
            Default => Err(not_allowed_here("DEFAULT")),
            NewPart(..) => Err(not_allowed_here("an assignment")),
            Column { schema, table, name } => {
                self.column(expr, [schema.as_deref(), table.as_deref()], name)
            }
            WholeRow(table) => self.whole_row(table),
            Subquery(form, query) => self.subquery(form, query),
            Call(call) => self.call(call),
            Operator(symbol, operands) => self.operator(symbol, operands),
            Cast(operand, ty) => self.cast(operand, ty),
            Collate(..) => self.expr(expr),
            Not(operand) => self.truth("NOT", operand).map(|truth| truth.negated_if(true)),
            And(operands) => self.connective("AND", operands, ExprKind::And),
            Or(operands) => self.connective("OR", operands, ExprKind::Or),
            Is(operand, test) => self.test(operand, *test),
            Distinct(pair) => self.distinct(pair),
            Between(operands) => self.between(operands),
            In(operand, list) => self.member(operand, list),
            Case { subject, arms, otherwise } => {
                self.case(subject.as_deref(), arms, otherwise.as_deref())
            }
            Choice(choice, operands) => self.choice(*choice, operands),
            Composite(form, operands) => self.composite(form, operands),
            Subscripted(whole, subscripts) => self.subscripted(whole, subscripts),
            Field(record, name) => self.field(record, name),
        }
        .inspect(|bound| self.note_type(expr, bound))
        .at(expr.at)
    }

    fn all(&mut self, exprs: &[ast::Expr]) -> Result<Vec<Expr>> {
        let mut bound = Vec::with_capacity(exprs.len());
        for expr in exprs {
            bound.push(self.expr(expr)?);
        }
        Ok(bound)
    }

    fn parameter(&self, number: usize) -> Result<Expr> {
        self.nesting.map_or(&Parameters::None, |nesting| &nesting.context.parameters).get(number)
    }

    fn truth(&mut self, construct: &str, expr: &ast::Expr) -> Result<Expr> {
        self.expr(expr)?.argument_of(construct, Type::Bool, self.style).at(expr.at)
    }

    fn cast(&mut self, operand: &ast::Expr, ty: &ast::TypeName) -> Result<Expr> {
        let target = typed_column(self.context, "", ty)?;
        let value = self.cast_operand(operand, target.ty.element())?;
        let value = value.cast(target.ty, Coercion::Explicit, self.style).at(operand.at)?;
        let value = value.fitted(target.typmod, Coercion::Explicit);
        self.note_collation(Collation::implicit(target.collation.is_some()));
        Ok(target.domain.into_iter().fold(value, domain_value_call))
    }

    /// Binds the operand of a cast. A cast to an array of `element` passes that type down to an
    /// `ARRAY` constructor, and to the constructors nested in it.
    fn cast_operand(&mut self, operand: &ast::Expr, element: Option<Type>) -> Result<Expr> {
        let ast::ExprKind::Composite(Composite::Array, items) = &operand.kind else {
            return self.expr(operand);
        };
        let items = items.iter().map(|item| self.cast_operand(item, element));
        let array = Expr::array(items.collect::<Result<_>>()?, element, self.style);
        array.inspect(|bound| self.note_type(operand, bound)).at(operand.at)
    }

    fn subscripted(
        &mut self,
        whole: &ast::Expr,
        subscripts: &[Subscript<ast::Expr>],
    ) -> Result<Expr> {
        let whole = self.expr(whole)?;
        let bound = subscripts.iter().map(|subscript| subscript.try_map(|each| self.expr(each)));
        whole.subscripted(bound.collect::<Result<_>>()?, self.style)
    }

    pub(super) fn part(
        &mut self,
        whole: Expr,
        subscripts: &[Subscript<ast::Expr>],
    ) -> Result<Part> {
        let bound = subscripts.iter().map(|subscript| subscript.try_map(|each| self.expr(each)));
        Part::of(whole, bound.collect::<Result<_>>()?, self.style)
    }

    fn operator(&mut self, symbol: &str, operands: &[ast::Expr]) -> Result<Expr> {
        Expr::operator(symbol, self.all(operands)?, self.style)
    }

    fn composite(&mut self, form: &Composite, operands: &[ast::Expr]) -> Result<Expr> {
        let mut operands = self.all(operands)?;
        let style = self.style;
        match form {
            Composite::Array => Expr::array(operands, None, style),
            Composite::Row => Ok(Expr::row(operands)),
            Composite::Quantified { symbol, all } => {
                let (left, array) = (operands.remove(0), operands.remove(0));
                left.quantified(symbol, *all, self.computed_array(array), style)
            }
        }
    }

    /// Computes an array that depends only on constants, such as `$1::bigint[]`, so that `= ANY` can search it. A
    /// stored expression is kept as it was written.
    fn computed_array(&self, array: Expr) -> Expr {
        match self.nesting {
            Some(_) => Planner::new(self.context).folded(array),
            None => array,
        }
    }

    fn connective(
        &mut self,
        name: &str,
        operands: &[ast::Expr],
        kind: fn(Vec<Expr>) -> ExprKind,
    ) -> Result<Expr> {
        let operands = operands.iter().map(|operand| self.truth(name, operand));
        Ok(Expr::boolean(kind(operands.collect::<Result<_>>()?)))
    }

    fn test(&mut self, operand: &ast::Expr, test: Test) -> Result<Expr> {
        match test {
            Test::Null => Ok(self.expr(operand)?.null_test(false)),
            Test::NotNull => Ok(self.expr(operand)?.null_test(true)),
            Test::Truth(truth) => {
                let pair = [self.truth("IS", operand)?, Expr::constant(truth, Type::Bool)];
                Ok(Expr::boolean(ExprKind::Distinct(pair.into())).negated_if(true))
            }
        }
    }

    fn distinct(&mut self, [a, b]: &[ast::Expr; 2]) -> Result<Expr> {
        self.expr(a)?.distinct_from(self.expr(b)?, self.style)
    }

    fn between(&mut self, [operand, low, high]: &[ast::Expr; 3]) -> Result<Expr> {
        let operand = self.expr(operand)?;
        let low = self.expr(low)?;
        let high = self.expr(high)?;
        operand.shared(|subject| {
            Ok(Expr::boolean(ExprKind::And(vec![
                subject.clone().compare(Comparison::GreaterOrEqual, low, self.style)?,
                subject.clone().compare(Comparison::LessOrEqual, high, self.style)?,
            ])))
        })
    }

    fn member(&mut self, operand: &ast::Expr, list: &[ast::Expr]) -> Result<Expr> {
        self.expr(operand)?.member_of(self.all(list)?, self.style)
    }

    /// Runs `bind` with set-returning functions disallowed. A set is expanded before the expression
    /// is evaluated, so it cannot depend on a branch of `CASE` or `COALESCE`.
    fn conditionally<T>(&mut self, name: &'static str, bind: impl FnOnce(&mut Self) -> T) -> T {
        match self.clause {
            clause if clause.allows_sets => {
                self.within(Clause { name, allows_sets: false, ..clause }, bind)
            }
            _ => bind(self),
        }
    }

    fn case(
        &mut self,
        subject: Option<&ast::Expr>,
        arms: &[[ast::Expr; 2]],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Expr> {
        self.conditionally("CASE", |binder| match subject {
            None => binder.arms(None, arms, otherwise),
            Some(subject) => {
                let subject = binder.apart(|binder| binder.expr(subject)).0?.settled();
                subject.shared(|subject| binder.arms(Some(subject), arms, otherwise))
            }
        })
    }

    fn arms(
        &mut self,
        subject: Option<&Expr>,
        arms: &[[ast::Expr; 2]],
        otherwise: Option<&ast::Expr>,
    ) -> Result<Expr> {
        let mut bound = Vec::with_capacity(arms.len());
        for [when, then] in arms {
            let condition = match subject.cloned() {
                Some(subject) => subject.compare(
                    Comparison::Equal,
                    self.apart(|it| it.expr(when)).0?,
                    self.style,
                ),
                None => self.truth("CASE/WHEN", when),
            };
            bound.push([condition.at(when.at)?, self.expr(then)?]);
        }
        let otherwise = otherwise.map_or(Ok(Expr::null(Type::Unknown)), |last| self.expr(last))?;
        Expr::case(bound, otherwise, self.style)
    }

    fn choice(&mut self, choice: Choice, operands: &[ast::Expr]) -> Result<Expr> {
        let style = self.style;
        let mut operands = match choice {
            Choice::Coalesce => self.conditionally("COALESCE", |binder| binder.all(operands))?,
            _ => self.all(operands)?,
        };
        let kind: fn(Vec<Expr>) -> ExprKind = match choice {
            Choice::Coalesce => ExprKind::Coalesce,
            Choice::Greatest => |all| ExprKind::Extreme(Ordering::Greater, all),
            Choice::Least => |all| ExprKind::Extreme(Ordering::Less, all),
            Choice::NullIf => return operands.remove(0).null_if(operands.remove(0), style),
        };
        let name = choice.name().to_ascii_uppercase();
        let ty = unify(&name, &mut operands.iter_mut().collect::<Vec<_>>(), style)?;
        Ok(Expr { kind: kind(operands), ty })
    }

    fn field(&mut self, record: &ast::Expr, name: &str) -> Result<Expr> {
        let record = self.expr(record)?;
        match self.fields(&record).into_iter().find(|field| field.0 == name) {
            Some((_, value)) => Ok(value),
            None if record.ty == Type::Record => {
                let message = format!("could not identify column \"{name}\" in record data type");
                Err(Error::new(SqlState::UNDEFINED_COLUMN, message))
            }
            None => {
                let message = format!("a value of type {} has no field \"{name}\"", record.ty);
                Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message))
            }
        }
    }

    fn call(&mut self, call: &ast::Call) -> Result<Expr> {
        if needs_window(call) {
            return self.window_call(call);
        }
        let mut arguments = Vec::with_capacity(call.arguments.len());
        for (name, value) in &call.arguments {
            arguments.push(Argument { name: name.clone(), value: self.expr(value)? });
        }
        self.apply(call, arguments)
    }

    pub(super) fn apply(&mut self, call: &ast::Call, arguments: Vec<Argument>) -> Result<Expr> {
        let name = &call.function.name;
        let provider = provider_of(self.context, &call.function)?;
        if let (Some(ty), [only]) = (Type::from_name(name), &arguments[..])
            && ty.is_storable()
        {
            return only.value.clone().cast(ty, Coercion::Explicit, self.style);
        }
        // `pg_typeof` is resolved here, because the type of its argument is not known at run time.
        if let ("pg_typeof", [only]) = (name.as_str(), &arguments[..]) {
            let value = only.value.clone();
            let ty = crate::dictionary::Dictionary::of(self.context)?
                .type_of(self.scope.origin_of(&value), value.ty);
            return Ok(Expr {
                kind: ExprKind::With([value, Expr::constant(ty, Type::Regtype)].into()),
                ty: Type::Regtype,
            });
        }
        let visible = overloads(name).filter(|_| provider.is_some());
        let spreads = arguments.iter().any(|it| it.name.as_deref() == Some(ast::Call::VARIADIC));
        let (callee, arguments) = match resolve(name, visible, arguments, self.style) {
            Err(_) if spreads => {
                Err(Error::unsupported(format_args!("VARIADIC in this call of {name}")))
            }
            resolved => resolved,
        }?;
        let ty = callee.signature().result_for(&arguments);
        self.take_note(|notes| {
            let extension = provider.and_then(|it| it.extension());
            let parameters = arguments.iter().map(|argument| argument.ty).collect();
            notes.uses.extend(extension.map(Address::whole));
            notes.calls.set(call, ResolvedCall { parameters, extension });
        });
        let kind = match callee {
            Callee::Aggregate(function) => self.aggregate(function, arguments, call)?,
            _ if call.star
                || call.distinct
                || call.filter.is_some()
                || !call.order_by.is_empty() =>
            {
                let message = format!("{name} is not an aggregate function");
                return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
            }
            Callee::Pure(function) => ExprKind::Call(function, arguments),
            Callee::Session(id, signature) => {
                let mut arguments = arguments;
                if let (Some(Type::Enum(ty)), true) =
                    (arguments.first().map(|it| it.ty), name.starts_with("enum_"))
                {
                    arguments.push(Expr::constant(i64::from(ty.id.0), Type::Oid));
                }
                self.note_call(signature);
                ExprKind::External(id, signature, arguments)
            }
            Callee::Set(function) => {
                self.note_call(&function.signature);
                self.set(SetCall { function, arguments })?
            }
        };
        Ok(Expr { kind, ty })
    }

    fn note_call(&self, signature: &Signature) {
        if let Some(nesting) = self.nesting.filter(|_| signature.volatility == Volatility::Volatile)
        {
            nesting.note_side_effect();
        }
    }

    fn aggregate(
        &mut self,
        function: &'static Function<Aggregate>,
        arguments: Vec<Expr>,
        call: &ast::Call,
    ) -> Result<ExprKind> {
        let misplaced = |message: String| Err(Error::new(SqlState::GROUPING_ERROR, message));
        if arguments.iter().any(has_aggregate) {
            return misplaced("aggregate function calls cannot be nested".into());
        }
        if arguments.iter().any(has_set) {
            return Err(Error::unsupported("a set-returning function within an aggregate"));
        }
        if arguments.is_empty() && !call.star {
            let message =
                format!("{0} without arguments is written {0}(*)", function.signature.name);
            return Err(Error::new(SqlState::WRONG_OBJECT_TYPE, message));
        }
        let filter = call.filter.as_ref().map(|each| self.condition(Clause::plain("FILTER"), each));
        let bound = AggregateCall {
            order: self.apart(|it| it.input_order(call, function.body, &arguments)).0?,
            function,
            arguments,
            distinct: call.distinct,
            filter: filter.transpose()?,
        };
        // In SQL, an aggregate that reads only outer columns belongs to the outer query, and makes
        // that query grouped. That is not supported.
        if call.over.is_none()
            && bound.inputs().any(reads_enclosing_row)
            && crate::plan::columns_of(bound.inputs()).is_empty()
        {
            return Err(Error::unsupported("an aggregate of an enclosing query's columns alone")
                .hint("Compute it in the query that has those columns."));
        }
        if !self.clause.allows_aggregates {
            return misplaced(format!(
                "aggregate functions are not allowed in {}",
                self.clause.name
            ));
        }
        Ok(ExprKind::Aggregate(intern(&mut self.aggregates, bound)))
    }

    fn set(&mut self, call: SetCall) -> Result<ExprKind> {
        if !self.clause.allows_sets {
            let message =
                format!("set-returning functions are not allowed in {}", self.clause.name);
            return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
        }
        if call.arguments.iter().any(has_set) {
            return Err(Error::unsupported("a set-returning function within another"));
        }
        Ok(ExprKind::SetElement(intern(&mut self.sets, call)))
    }
}

/// The index of `item` in `list`. The item is appended if it is not there yet.
pub fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|each| *each == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

pub fn has_aggregate(expr: &Expr) -> bool {
    expr.any(&mut |kind| matches!(kind, ExprKind::Aggregate(_)))
}

pub fn has_set(expr: &Expr) -> bool {
    expr.any(&mut |kind| matches!(kind, ExprKind::SetElement(_)))
}

fn literal(value: &Value) -> Expr {
    let ty = if matches!(value, Value::Bool(_)) { Type::Bool } else { Type::Unknown };
    Expr::constant(value.clone(), ty)
}

fn not_allowed_here(what: &str) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, format!("{what} is not allowed in this context"))
}

/// A number takes the narrowest of `integer`, `bigint` and `numeric` that holds it.
fn number(text: &str, style: &Style) -> Result<Expr> {
    let typed = |ty| Value::parse(ty, text, style).map(|value| Expr::constant(value, ty));
    typed(Type::Int4).or_else(|_| typed(Type::Int8)).or_else(|_| typed(Type::Numeric))
}
