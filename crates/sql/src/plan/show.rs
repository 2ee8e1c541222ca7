//! A planned expression as text, for `EXPLAIN`. The text is for people, and need not parse.

use std::cmp::Ordering;

use wakeline_expr::{Bindings, Expr, ExprKind};
use wakeline_value::{Style, Value};

/// A longer text is cut short. Each level of a plan repeats the texts of the columns below it.
const CHARACTERS_MAX: usize = 400;

/// The names of what an expression can read.
#[derive(Clone, Copy)]
pub(super) struct Names<'a> {
    pub columns: &'a [String],
    pub outer_rows: &'a [(Bindings, Vec<String>)],
    pub style: &'a Style,
}

impl Names<'_> {
    pub fn show(self, expr: &Expr) -> String {
        let mut text = self.in_full(expr);
        if let Some((end, _)) = text.char_indices().nth(CHARACTERS_MAX) {
            text.replace_range(end.., "...");
        }
        text
    }

    pub fn list<'e>(self, exprs: impl IntoIterator<Item = &'e Expr>, separator: &str) -> String {
        let shown = exprs.into_iter().take(CHARACTERS_MAX).map(|it| self.show(it));
        shown.collect::<Vec<_>>().join(separator)
    }

    fn in_full(self, expr: &Expr) -> String {
        let operands = expr.operands();
        let first = || self.show(&operands[0]);
        let infix = |symbol: &str| format!("({})", self.list(operands, &format!(" {symbol} ")));
        let call = |name: &str| format!("{name}({})", self.list(operands, ", "));
        if let Some((comparison, [left, right])) = expr.as_row_comparison() {
            let (left, right) = (self.list(left, ", "), self.list(right, ", "));
            return format!("(({left}) {} ({right}))", comparison.symbol());
        }
        match &expr.kind {
            ExprKind::Constant(value) => self.literal(value),
            ExprKind::Column(place) => self.columns.get(*place).cloned().unwrap_or_default(),
            ExprKind::Outer(bindings, place) => {
                let row = self.outer_rows.iter().find(|(each, _)| each == bindings);
                row.and_then(|(_, names)| names.get(*place).cloned()).unwrap_or_default()
            }
            ExprKind::Subquery(..) => call("SubPlan"),
            ExprKind::Call(function, _) => {
                let name = function.signature.name;
                let is_operator = !name.starts_with(|it: char| it.is_alphabetic() || it == '_');
                if is_operator && operands.len() == 2 { infix(name) } else { call(name) }
            }
            ExprKind::External(_, signature, _) => call(signature.name),
            ExprKind::Cast(..) => format!("{}::{}", first(), expr.ty),
            ExprKind::Compare(comparison, _) => infix(comparison.symbol()),
            ExprKind::Distinct(_) => infix("IS DISTINCT FROM"),
            ExprKind::IsNull(_) => format!("({} IS NULL)", first()),
            ExprKind::Not(_) => format!("(NOT {})", first()),
            ExprKind::And(_) => infix("AND"),
            ExprKind::Or(_) => infix("OR"),
            ExprKind::In(_, values) => {
                let values: Vec<_> =
                    values.iter().take(CHARACTERS_MAX).map(|it| self.literal(it)).collect();
                format!("({} IN ({}))", first(), values.join(", "))
            }
            ExprKind::Quantified(_, quantifier) => call(if quantifier.all { "ALL" } else { "ANY" }),
            ExprKind::Case(_) => call("CASE"),
            ExprKind::Coalesce(_) => call("COALESCE"),
            ExprKind::Extreme(Ordering::Less, _) => call("LEAST"),
            ExprKind::Extreme(..) => call("GREATEST"),
            ExprKind::Field(_, place) => format!("({}).f{}", first(), place + 1),
            ExprKind::With(pair) => format!("({} WITH value = {})", self.show(&pair[1]), first()),
            ExprKind::Subject => "value".into(),
            ExprKind::Parameter(_)
            | ExprKind::Argument(_)
            | ExprKind::Aggregate(_)
            | ExprKind::SetElement(_)
            | ExprKind::Window(_) => "?".into(),
        }
    }

    fn literal(self, value: &Value) -> String {
        match value {
            Value::Null => "NULL".into(),
            Value::Bool(truth) => truth.to_string(),
            Value::Int(_) | Value::Numeric(_) => value.to_text(self.style),
            _ => format!("'{}'", value.to_text(self.style).replace('\'', "''")),
        }
    }
}
