//! Printing a publication's row filter, which the catalog keeps only in its bound form.
//!
//! Binding rewrites some constructs, and those are printed in an equivalent form. If an expression
//! contains a node that has no SQL form, printing fails.

use std::cmp::Ordering;

use wakeline_catalog::Column;
use wakeline_expr::{Expr, ExprKind, FUNCTIONS};
use wakeline_value::{Style, Type, Typmod, Value, quote_identifier};

use crate::print::{Precedence, quoted};

/// The longest subject of a `With` node that is printed. The subject is repeated at each use, so
/// nested nodes multiply its length.
const SUBJECT_BYTES_MAX: usize = 4096;

pub(super) struct Printer<'a> {
    pub columns: &'a [Column],
    pub style: &'a Style,
    /// The printed subject of the nearest enclosing `With` node.
    pub subject: Option<(String, Precedence)>,
}

impl Printer<'_> {
    pub fn print(&self, expr: &Expr) -> Option<String> {
        self.operand(expr)
    }

    /// Prints `expr`, in parentheses if it is an operation.
    fn operand(&self, expr: &Expr) -> Option<String> {
        let (text, precedence) = self.with_precedence(expr)?;
        Some(if precedence < Precedence::Atom { format!("({text})") } else { text })
    }

    fn list(&self, all: &[Expr], separator: &str) -> Option<String> {
        Some(all.iter().map(|each| self.operand(each)).collect::<Option<Vec<_>>>()?.join(separator))
    }

    fn with_precedence(&self, expr: &Expr) -> Option<(String, Precedence)> {
        let suffixed = |operand, words| {
            Some((format!("{} {words}", self.operand(operand)?), Precedence::Operator))
        };
        match &expr.kind {
            ExprKind::Constant(value) => Some((self.constant(value, expr.ty), Precedence::Atom)),
            ExprKind::Column(place) => {
                let column = self.columns.get(*place)?;
                let name = quote_identifier(&column.name).to_string();
                // Print no cast between integer types, as PostgreSQL has operators for mixed
                // widths.
                let as_it_is = column.ty == expr.ty || expr.ty.is_integer();
                Some(if as_it_is {
                    (name, Precedence::Atom)
                } else {
                    self.cast(name, expr.ty.sql_name())
                })
            }
            ExprKind::Cast(alias, Type::Oid) if alias.ty.is_oid_alias() => {
                self.with_precedence(alias)
            }
            ExprKind::Cast(operand, ty) => self.converted(operand, *ty, Typmod::NONE),
            ExprKind::Call(function, operands) => match (function.signature.name, &operands[..]) {
                ("fit", [value, typmod, _]) => {
                    let typmod = Typmod(typmod.as_constant()?.as_int().ok()? as i32);
                    self.converted(value, expr.ty, typmod)
                }
                ("array" | "nested_array", _) => self.enclosed("ARRAY[", operands, "]"),
                ("row", _) => self.enclosed("ROW(", operands, ")"),
                ("compare_rows", [_, _, symbol]) => {
                    self.call(symbol.as_constant()?.as_text().ok()?, &operands[..2])
                }
                (
                    "extract",
                    [Expr { kind: ExprKind::Constant(Value::Text(field)), .. }, source],
                ) if field.bytes().all(|byte| byte.is_ascii_lowercase()) => Some((
                    format!("EXTRACT({field} FROM {})", self.print(source)?),
                    Precedence::Atom,
                )),
                (name, [first, rest @ ..]) if self.reads_narrower(name, first, rest) => {
                    let inner = first.clone().into();
                    let ty = first.ty;
                    let widened = Expr { kind: ExprKind::Cast(inner, ty), ty };
                    FUNCTIONS
                        .overloads(name)
                        .next()
                        .and(self.call(name, &[&[widened], rest].concat()))
                }
                (name, _) => FUNCTIONS.overloads(name).next().and(self.call(name, operands)),
            },
            ExprKind::Compare(comparison, pair) => self.call(comparison.symbol(), &pair[..]),
            ExprKind::IsNull(operand) => suffixed(operand, "IS NULL"),
            ExprKind::Not(operand) => match &operand.kind {
                ExprKind::IsNull(operand) => suffixed(operand, "IS NOT NULL"),
                ExprKind::In(operand, members) => self.membership(operand, "<> ALL", members),
                ExprKind::Distinct(pair)
                    if let Some(Value::Bool(truth)) = pair[1].as_constant() =>
                {
                    suffixed(&pair[0], if *truth { "IS TRUE" } else { "IS FALSE" })
                }
                _ => Some((format!("NOT {}", self.operand(operand)?), Precedence::Not)),
            },
            ExprKind::And(all) => Some((self.list(all, " AND ")?, Precedence::And)),
            ExprKind::Or(all) => Some((self.list(all, " OR ")?, Precedence::Or)),
            ExprKind::Distinct(pair) => {
                Some((self.list(&pair[..], " IS DISTINCT FROM ")?, Precedence::Operator))
            }
            ExprKind::In(operand, members) => self.membership(operand, "= ANY", members),
            ExprKind::Quantified(pair, quantifier) => {
                let symbol = match &quantifier.test.kind {
                    ExprKind::Compare(comparison, _) => comparison.symbol(),
                    ExprKind::Call(function, _) => function.signature.name,
                    _ => return None,
                };
                let left = self.operand(&pair[0])?;
                let array = self.print(&pair[1])?;
                let word = if quantifier.all { "ALL" } else { "ANY" };
                Some((format!("{left} {symbol} {word} ({array})"), Precedence::Operator))
            }
            ExprKind::Case(parts) => self.case(parts),
            ExprKind::Coalesce(all) => self.enclosed("COALESCE(", all, ")"),
            ExprKind::Extreme(Ordering::Greater, all) => self.enclosed("GREATEST(", all, ")"),
            ExprKind::Extreme(_, all) => self.enclosed("LEAST(", all, ")"),
            ExprKind::With(pair) => {
                let subject =
                    self.with_precedence(&pair[0]).filter(|it| it.0.len() <= SUBJECT_BYTES_MAX)?;
                Printer { subject: Some(subject), ..*self }.with_precedence(&pair[1])
            }
            ExprKind::Subject => self.subject.clone(),
            _ => None,
        }
    }

    fn enclosed(&self, open: &str, all: &[Expr], close: &str) -> Option<(String, Precedence)> {
        Some((format!("{open}{}{close}", self.list(all, ", ")?), Precedence::Atom))
    }

    fn membership(
        &self,
        operand: &Expr,
        test: &str,
        members: &[Value],
    ) -> Option<(String, Precedence)> {
        let members: Vec<_> = members.iter().map(|each| self.constant(each, operand.ty)).collect();
        let operand = self.operand(operand)?;
        Some((format!("{operand} {test} (ARRAY[{}])", members.join(", ")), Precedence::Operator))
    }

    fn case(&self, parts: &[Expr]) -> Option<(String, Precedence)> {
        let (arms, otherwise) = parts.as_chunks();
        let mut text = "CASE".to_owned();
        for [condition, result] in arms {
            text += &format!(" WHEN {} THEN {}", self.print(condition)?, self.print(result)?);
        }
        Some((format!("{text} ELSE {} END", self.print(otherwise.first()?)?), Precedence::Atom))
    }

    /// Whether the printed call needs an explicit cast on its first argument. Widening an integer
    /// adds no node to the tree. Without the cast, the text could resolve to a narrower overload,
    /// which overflows where this one does not.
    fn reads_narrower(&self, function: &str, first: &Expr, rest: &[Expr]) -> bool {
        let read_as = |operand: &Expr| match &operand.kind {
            ExprKind::Column(place) => self.columns.get(*place).map_or(operand.ty, |it| it.ty),
            ExprKind::Call(function, operands) => function.signature.result_for(operands),
            ExprKind::External(_, signature, _) => signature.result,
            ExprKind::Cast(_, ty) => *ty,
            ExprKind::Constant(Value::Int(..0 | 0x8000_0000..)) => operand.ty,
            _ if operand.ty == Type::Int8 => Type::Int4,
            _ => operand.ty,
        };
        // The result type of a shift depends only on its left operand.
        let others = rest.iter().filter(|_| !matches!(function, "<<" | ">>"));
        first.ty.is_integer()
            && others.chain([first]).all(|each| each.ty != first.ty || read_as(each) != first.ty)
    }

    /// Prints a constant, with a cast unless the bare literal would be parsed as the same type.
    fn constant(&self, value: &Value, ty: Type) -> String {
        let label = Typmod::NONE.format(ty);
        let text = match value {
            Value::Null => return format!("NULL::{label}"),
            Value::Bool(truth) => return truth.to_string(),
            _ => value.to_text(self.style),
        };
        let is_unsigned = text.starts_with(|first: char| first.is_ascii_digit());
        match ty {
            Type::Int4 | Type::Int8 if is_unsigned && text.parse::<i32>().is_ok() => text,
            Type::Numeric if is_unsigned && text.contains('.') => text,
            _ => format!("{}::{label}", quoted(&text)),
        }
    }

    fn converted(&self, operand: &Expr, ty: Type, typmod: Typmod) -> Option<(String, Precedence)> {
        let label = typmod.format(ty);
        match &operand.kind {
            ExprKind::Constant(value @ Value::Text(_)) if operand.ty == ty || ty.is_oid_alias() => {
                Some((format!("{}::{label}", quoted(&value.to_text(self.style))), Precedence::Atom))
            }
            ExprKind::Cast(inner, _) if operand.ty == ty => self.converted(inner, ty, typmod),
            _ => Some(self.cast(self.operand(operand)?, &label)),
        }
    }

    fn cast(&self, operand: String, label: &str) -> (String, Precedence) {
        (format!("({operand})::{label}"), Precedence::Atom)
    }

    /// Prints a call of a function or an operator.
    fn call(&self, name: &str, operands: &[Expr]) -> Option<(String, Precedence)> {
        if name.starts_with(|first: char| first.is_ascii_alphabetic()) {
            let arguments = self.list(operands, ", ")?;
            return Some((format!("{}({arguments})", quote_identifier(name)), Precedence::Atom));
        }
        match operands {
            [only] => Some((format!("{name} {}", self.operand(only)?), Precedence::Operator)),
            [a, b] => {
                let a = self.operand(a)?;
                let b = self.operand(b)?;
                Some((format!("{a} {name} {b}"), Precedence::Operator))
            }
            _ => None,
        }
    }
}
