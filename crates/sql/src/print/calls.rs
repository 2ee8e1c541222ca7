//! Printing calls of functions, with their windows.

use wakeline_types::Result;
use wakeline_value::{Type, Value, quote_identifier};

use super::expr::{Printed, atom};
use super::{Precedence, Printer, joined};
use crate::ast::{self, Call, ExprKind, Frame, FrameBound, FrameUnit, WindowSpec};

/// The functions whose first argument names a sequence.
const SEQUENCE_FUNCTIONS: [&str; 3] = ["currval", "nextval", "setval"];

impl Printer<'_> {
    pub(super) fn call(&self, call: &Call) -> Result<Printed> {
        let name = call.function.name.as_str();
        let resolved = self.notes.calls.get(call);
        let is_positional = call.arguments.iter().all(|(name, _)| name.is_none());
        let parameters = resolved.filter(|_| is_positional).map_or(&[][..], |it| &it.parameters);
        let mut arguments = Vec::new();
        for (place, (label, value)) in call.arguments.iter().enumerate() {
            let names_sequence = place == 0
                && SEQUENCE_FUNCTIONS.contains(&name)
                && self.type_of(value) == Type::Unknown;
            let wanted = parameters.get(place).copied().unwrap_or(Type::Unknown);
            let wanted = if names_sequence { Type::Regclass } else { wanted };
            let least = if call.has_own_syntax { Precedence::Atom } else { Precedence::Quantified };
            let value = self.operand(value, wanted, least)?;
            arguments.push(match label.as_deref() {
                None => value,
                Some(Call::VARIADIC) => format!("VARIADIC {value}"),
                Some(label) => format!("{} => {value}", quote_identifier(label)),
            });
        }
        if let Some(text) = own_syntax(call, &arguments) {
            return atom(text);
        }
        let function = match (resolved.and_then(|it| it.extension), &call.function.schema) {
            (Some(extension), _) => {
                let [schema, _] = self.names_of(extension)?;
                let is_visible = self.context.search_path().contains(&schema);
                self.qualified(&[schema, name.to_owned()], || is_visible)
            }
            (None, Some(schema)) if schema != "pg_catalog" => format!("{schema}.{name}"),
            _ => quote_identifier(name).into_owned(),
        };
        let mut inside = if call.star { "*".to_owned() } else { arguments.join(", ") };
        if call.distinct {
            inside.insert_str(0, "DISTINCT ");
        }
        if !call.order_by.is_empty() {
            inside += &format!(" ORDER BY {}", self.sort_keys(&call.order_by)?);
        }
        let mut text = format!("{function}({inside})");
        if let Some(filter) = &call.filter {
            text += &format!(" FILTER (WHERE {})", self.item(filter, Type::Bool)?);
        }
        if let Some(window) = &call.over {
            text += &format!(" OVER {}", self.window(window)?);
        }
        atom(text)
    }

    pub(super) fn sort_keys(&self, keys: &[ast::SortKey]) -> Result<String> {
        joined(keys, ", ", |key| {
            let order = match (key.descending, key.nulls_first) {
                (false, false) => "",
                (false, true) => " NULLS FIRST",
                (true, true) => " DESC",
                (true, false) => " DESC NULLS LAST",
            };
            let text = self.item(&key.expr, Type::Unknown)?;
            // PostgreSQL encloses a computed key, so that it cannot be taken for an output column.
            Ok(match key.expr.kind {
                ast::ExprKind::Column { .. } | ast::ExprKind::Number(_) => text + order,
                ast::ExprKind::Call(_) => format!("({text}){order}"),
                _ if self.is_pretty() => format!("({text}){order}"),
                _ => text + order,
            })
        })
    }

    pub(super) fn window(&self, window: &WindowSpec) -> Result<String> {
        let base = window.base.iter().map(|name| quote_identifier(&name.text).into_owned());
        let mut clauses: Vec<String> = base.collect();
        if window.is_bare {
            return Ok(clauses.concat());
        }
        if !window.partition_by.is_empty() {
            clauses
                .push(format!("PARTITION BY {}", self.items(&window.partition_by, Type::Unknown)?));
        }
        if !window.order_by.is_empty() {
            clauses.push(format!("ORDER BY {}", self.sort_keys(&window.order_by)?));
        }
        clauses.extend(window.frame.as_ref().map(|frame| self.frame(frame)).transpose()?);
        Ok(format!("({})", clauses.join(" ")))
    }

    fn frame(&self, frame: &Frame<ast::Expr>) -> Result<String> {
        let bounds = joined(&frame.bounds, " AND ", |bound| {
            Ok(match bound {
                FrameBound::UnboundedPreceding => "UNBOUNDED PRECEDING".to_owned(),
                FrameBound::Preceding(offset) => self.item(offset, Type::Unknown)? + " PRECEDING",
                FrameBound::CurrentRow => "CURRENT ROW".to_owned(),
                FrameBound::Following(offset) => self.item(offset, Type::Unknown)? + " FOLLOWING",
                FrameBound::UnboundedFollowing => "UNBOUNDED FOLLOWING".to_owned(),
            })
        })?;
        let has_offset = |it: &_| matches!(it, FrameBound::Preceding(_) | FrameBound::Following(_));
        let unit = match frame.unit {
            FrameUnit::Rows => "ROWS",
            FrameUnit::Peers if frame.bounds.iter().any(has_offset) => "GROUPS",
            FrameUnit::Peers => "RANGE",
        };
        Ok(format!("{unit} BETWEEN {bounds}"))
    }
}

/// The text of a call that was written with keywords, given its printed arguments.
fn own_syntax(call: &Call, arguments: &[String]) -> Option<String> {
    let name = call.function.name.as_str();
    let side = match name {
        "ltrim" => "LEADING",
        "rtrim" => "TRAILING",
        _ => "BOTH",
    };
    Some(match (name, arguments) {
        _ if !call.has_own_syntax => return None,
        (_, []) => name.to_ascii_uppercase(),
        ("extract", [_, source]) => {
            let ExprKind::Literal(Value::Text(field)) = &call.arguments[0].1.kind else {
                return None;
            };
            let is_word = field.bytes().all(|byte| byte.is_ascii_lowercase());
            is_word.then(|| format!("EXTRACT({field} FROM {source})"))?
        }
        ("timezone", [zone, time]) => format!("({time} AT TIME ZONE {zone})"),
        ("position", [text, sought]) => format!("POSITION(({sought}) IN ({text}))"),
        ("substring", [text, start]) => format!("SUBSTRING({text} FROM {start})"),
        ("substring", [text, start, count]) => {
            format!("SUBSTRING({text} FROM {start} FOR {count})")
        }
        ("btrim" | "ltrim" | "rtrim", [text]) => format!("TRIM({side} FROM {text})"),
        ("btrim" | "ltrim" | "rtrim", [text, set]) => format!("TRIM({side} {set} FROM {text})"),
        _ => return None,
    })
}
