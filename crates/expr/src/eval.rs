//! Evaluation, and the folding of constants.

use smallvec::SmallVec;
use wakeline_types::{Backend, Error, Result, SqlState};
use wakeline_value::{Category, Style, Type, Value, set_width};

use crate::functions::Call;
use crate::{
    Comparison, Expr, ExprKind, ExternalId, Nested, PureFunction, Quantifier, Signature, cast,
};

/// What an expression can see besides its input row.
pub trait Environment {
    fn style(&self) -> &Style;

    /// The backend whose interrupts a long computation must check.
    fn backend(&self) -> &Backend;

    fn call(&mut self, function: ExternalId, arguments: &[Value]) -> Result<Value>;

    /// Reads the text form of a value of a type that [`is_looked_up`](Type::is_looked_up).
    fn look_up(&self, ty: Type, _text: &str) -> Result<Value> {
        Err(Error::unsupported(format_args!("a cast to {ty} in a stored expression")))
    }

    fn subquery(&mut self, _query: &Nested, _operands: &[Value]) -> Result<Value> {
        Err(unplanned())
    }
}

/// The limit on the total size of the values that are created for one row, including intermediate
/// results. Each value also has its own limit, but a row can have very many values.
const ROW_BYTES_MAX: usize = 1 << 30;

/// A constant result is kept in the plan if it takes at most this many bytes, and this many more for each byte of
/// the constants that it is computed from. A larger one is computed for each row, so that a short statement
/// cannot hold much memory.
const FOLDED_BYTES_MAX: usize = 2048;
const FOLDED_GROWTH_MAX: usize = 32;

type Arguments = SmallVec<[Value; 3]>;

impl Expr {
    #[inline]
    pub fn eval(&self, row: &[Value], environment: &mut dyn Environment) -> Result<Value> {
        Evaluator { row, subject: &Value::Null, allocated_bytes: &mut 0, environment }.eval(self)
    }

    /// Replaces `values` with the values of `exprs`. The expressions share the memory limit of one
    /// row.
    #[inline]
    pub fn eval_all(
        exprs: &[Expr],
        row: &[Value],
        environment: &mut dyn Environment,
        values: &mut Vec<Value>,
    ) -> Result<()> {
        let mut evaluator =
            Evaluator { row, subject: &Value::Null, allocated_bytes: &mut 0, environment };
        set_width(values, exprs.len());
        for (expr, value) in exprs.iter().zip(values) {
            match expr.at_hand(row) {
                Some(found) => value.set(found),
                None => *value = evaluator.eval(expr)?,
            }
        }
        Ok(())
    }

    /// Like [`eval_all`](Self::eval_all), but `buffer` is used only if the values are not at hand.
    #[inline]
    pub fn borrow_all<'a>(
        exprs: &'a [Expr],
        row: &'a [Value],
        environment: &mut dyn Environment,
        buffer: &'a mut Vec<Value>,
    ) -> Result<&'a [Value]> {
        match exprs {
            [] => Ok(&[]),
            [only] if let Some(value) = only.at_hand(row) => Ok(std::slice::from_ref(value)),
            _ => Expr::eval_all(exprs, row, environment, buffer).map(|()| &buffer[..]),
        }
    }

    /// Whether a condition is true, as opposed to false or null.
    #[inline]
    pub fn holds(&self, row: &[Value], environment: &mut dyn Environment) -> Result<bool> {
        let mut evaluator =
            Evaluator { row, subject: &Value::Null, allocated_bytes: &mut 0, environment };
        Ok(evaluator.truth(self)? == Some(true))
    }

    /// The value of a constant or a column, which need be neither computed nor copied.
    #[inline]
    fn at_hand<'a>(&'a self, row: &'a [Value]) -> Option<&'a Value> {
        match &self.kind {
            ExprKind::Column(place) => row.get(*place),
            ExprKind::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// Evaluates the parts of the tree that depend only on constants. A part that raises a data
    /// exception is left unchanged, because it may never be evaluated for any row.
    pub fn fold(&mut self, environment: &mut dyn Environment) -> Result<()> {
        self.fold_counting(environment, &mut 0)
    }

    /// Adds the size of the constants that the tree had before it was folded to `written_bytes`.
    fn fold_counting(
        &mut self,
        environment: &mut dyn Environment,
        written_bytes: &mut usize,
    ) -> Result<()> {
        let counted_before = *written_bytes;
        *written_bytes += self.as_constant().map_or(0, Value::memory_bytes);
        for operand in self.operands_mut() {
            operand.fold_counting(environment, written_bytes)?;
        }
        let operands = self.operands();
        if operands.is_empty()
            || matches!(self.kind, ExprKind::External(..) | ExprKind::Subquery(..))
            || operands.iter().any(|operand| operand.as_constant().is_none())
        {
            return Ok(());
        }
        let bytes_max = FOLDED_BYTES_MAX + FOLDED_GROWTH_MAX * (*written_bytes - counted_before);
        environment.backend().check()?;
        let is_literal = matches!(&self.kind, ExprKind::Cast(from, _) if from.ty == Type::Unknown);
        match self.eval(&[], environment) {
            // A literal that is wrong is so for every row.
            Err(error) if is_literal => return Err(error),
            Ok(value) if value.memory_bytes() > bytes_max => {}
            Ok(value) => self.kind = ExprKind::Constant(value),
            Err(error) if error.code.is_data_exception() => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

struct Evaluator<'a> {
    row: &'a [Value],
    subject: &'a Value,
    allocated_bytes: &'a mut usize,
    environment: &'a mut dyn Environment,
}

impl Evaluator<'_> {
    fn eval(&mut self, expr: &Expr) -> Result<Value> {
        match &expr.kind {
            ExprKind::Constant(value) => Ok(value.clone()),
            ExprKind::Column(place) => self.row.get(*place).cloned().ok_or_else(unplanned),
            ExprKind::Parameter(_) | ExprKind::Argument(_) => Err(unplanned()),
            ExprKind::Subject => Ok(self.subject.clone()),
            ExprKind::Aggregate(_) | ExprKind::SetElement(_) => Err(unplanned()),
            ExprKind::Window(_) => Err(unplanned()),
            ExprKind::Outer(bindings, place) => bindings.get(*place).ok_or_else(unplanned),
            ExprKind::Subquery(query, operands) => self.subquery(query, operands),
            ExprKind::Call(function, operands) => self.call(function, operands),
            ExprKind::External(id, signature, operands) => {
                let mut arguments = Arguments::new();
                match self.gather_arguments(signature, operands, &mut arguments)? {
                    true => self.environment.call(*id, &arguments),
                    false => Ok(Value::Null),
                }
            }
            ExprKind::Cast(operand, to) if to.is_looked_up() => self.look_up(operand, *to),
            ExprKind::Cast(operand, to) => {
                let value = self.eval(operand)?;
                self.count_memory(cast::convert(value, operand.ty, *to, self.environment.style())?)
            }
            ExprKind::Compare(comparison, pair) => self.compare(*comparison, pair).map(Value::from),
            ExprKind::Distinct(pair) => {
                Ok(self.eval(&pair[0])?.compare(&self.eval(&pair[1])?).is_ne().into())
            }
            ExprKind::IsNull(operand) => Ok(self.eval(operand)?.is_null().into()),
            ExprKind::Not(operand) => Ok(self.truth(operand)?.map(|truth| !truth).into()),
            ExprKind::And(operands) => self.connective(operands, false).map(Value::from),
            ExprKind::Or(operands) => self.connective(operands, true).map(Value::from),
            ExprKind::In(operand, sorted) => Ok(membership(&self.eval(operand)?, sorted).into()),
            ExprKind::Quantified(pair, quantifier) => self.quantified(pair, quantifier),
            ExprKind::Case(parts) => self.case(parts),
            ExprKind::Coalesce(operands) => {
                let mut values = operands.iter().map(|operand| self.eval(operand));
                values.find(|value| !matches!(value, Ok(Value::Null))).unwrap_or(Ok(Value::Null))
            }
            ExprKind::Extreme(wanted, operands) => {
                operands.iter().try_fold(Value::Null, |best, operand| {
                    let next = self.eval(operand)?;
                    let better =
                        best.is_null() || !next.is_null() && next.compare(&best) == *wanted;
                    Ok(if better { next } else { best })
                })
            }
            ExprKind::Field(record, place) => match self.eval(record)?.fields() {
                Some(fields) => fields.get(*place).cloned().ok_or_else(unplanned),
                None => Ok(Value::Null),
            },
            ExprKind::With(pair) => {
                let subject = &self.eval(&pair[0])?;
                Evaluator {
                    row: self.row,
                    subject,
                    allocated_bytes: self.allocated_bytes,
                    environment: self.environment,
                }
                .eval(&pair[1])
            }
        }
    }

    fn call(&mut self, function: &PureFunction, operands: &[Expr]) -> Result<Value> {
        let signature = &function.signature;
        let mut arguments = Arguments::new();
        if !self.gather_arguments(signature, operands, &mut arguments)? {
            return Ok(Value::Null);
        }
        let style = self.environment.style();
        let backend = self.environment.backend();
        self.count_memory((function.body)(&arguments, &Call { signature, style, backend })?)
    }

    fn subquery(&mut self, query: &Nested, operands: &[Expr]) -> Result<Value> {
        let values = operands.iter().map(|operand| self.eval(operand));
        let values: Arguments = values.collect::<Result<_>>()?;
        let answer = self.environment.subquery(query, &values)?;
        self.count_memory(answer)
    }

    fn look_up(&mut self, operand: &Expr, to: Type) -> Result<Value> {
        let from = if operand.ty.category() == Category::Number { Type::Oid } else { Type::Text };
        let value = self.eval(operand)?;
        let style = self.environment.style();
        match cast::convert(value, operand.ty, from, style)? {
            Value::Null => Ok(Value::Null),
            value => self.environment.look_up(to, &value.to_text(style)),
        }
    }

    /// Counts a new value against the row's memory limit. A value that allocates can also be slow
    /// to compute, so this checks for interrupts too.
    #[inline]
    fn count_memory(&mut self, value: Value) -> Result<Value> {
        if value.memory_bytes() > size_of::<Value>() {
            self.environment.backend().check()?;
            *self.allocated_bytes += value.memory_bytes();
            if *self.allocated_bytes > ROW_BYTES_MAX {
                let message =
                    format!("computing one row takes more than {} MB", ROW_BYTES_MAX >> 20);
                return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
            }
        }
        Ok(value)
    }

    /// Evaluates a call's arguments. Returns false if a null argument makes the result null.
    #[inline]
    fn gather_arguments(
        &mut self,
        signature: &Signature,
        operands: &[Expr],
        arguments: &mut Arguments,
    ) -> Result<bool> {
        for operand in operands {
            match operand.at_hand(self.row) {
                Some(Value::Int(integer)) => arguments.push(Value::Int(*integer)),
                _ => arguments.push(self.eval(operand)?),
            }
        }
        Ok(signature.accepts(arguments))
    }

    #[inline]
    fn truth(&mut self, condition: &Expr) -> Result<Option<bool>> {
        match &condition.kind {
            ExprKind::Compare(comparison, pair) => self.compare(*comparison, pair),
            ExprKind::And(operands) => self.connective(operands, false),
            _ => match self.eval(condition)? {
                Value::Null => Ok(None),
                value => value.as_bool().map(Some),
            },
        }
    }

    fn compare(&mut self, comparison: Comparison, [a, b]: &[Expr; 2]) -> Result<Option<bool>> {
        let test = |a: &Value, b: &Value| {
            (!a.is_null() && !b.is_null()).then(|| comparison.holds(a.compare(b)))
        };
        Ok(match (a.at_hand(self.row), b.at_hand(self.row)) {
            (Some(a), Some(b)) => test(a, b),
            (Some(a), None) => test(a, &self.eval(b)?),
            (None, Some(b)) => test(&self.eval(a)?, b),
            (None, None) => test(&self.eval(a)?, &self.eval(b)?),
        })
    }

    /// Evaluates `AND` (where `decisive` is false) or `OR` (where it is true). One operand that
    /// equals `decisive` decides the result, even if other operands are null.
    fn connective(&mut self, operands: &[Expr], decisive: bool) -> Result<Option<bool>> {
        let mut outcome = Some(!decisive);
        for operand in operands {
            match self.truth(operand)? {
                Some(truth) if truth == decisive => return Ok(Some(decisive)),
                Some(_) => {}
                None => outcome = None,
            }
        }
        Ok(outcome)
    }

    fn quantified(&mut self, [left, array]: &[Expr; 2], quantifier: &Quantifier) -> Result<Value> {
        let left = self.eval(left)?;
        let array = self.eval(array)?;
        let Value::Array(elements) = array else { return Ok(Value::Null) };
        let mut outcome = Value::Bool(quantifier.all);
        for element in elements.iter() {
            self.environment.backend().check()?;
            match quantifier.test.eval(&[left.clone(), element.clone()], self.environment)? {
                Value::Bool(truth) if truth == quantifier.all => {}
                Value::Null => outcome = Value::Null,
                decisive => return Ok(decisive),
            }
        }
        Ok(outcome)
    }

    fn case(&mut self, parts: &[Expr]) -> Result<Value> {
        let (arms, otherwise) = parts.as_chunks();
        for [condition, result] in arms {
            if self.truth(condition)? == Some(true) {
                return self.eval(result);
            }
        }
        otherwise.first().map_or(Ok(Value::Null), |result| self.eval(result))
    }
}

fn membership(value: &Value, sorted: &[Value]) -> Option<bool> {
    if value.is_null() {
        return None;
    }
    let found = sorted.binary_search_by(|member| member.compare(value)).is_ok();
    (found || !sorted.last().is_some_and(Value::is_null)).then_some(found)
}

#[cold]
fn unplanned() -> Error {
    Error::new(SqlState::INTERNAL_ERROR, "an expression refers to something outside its input row")
}
