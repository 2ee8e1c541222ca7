//! Which expressions give the same value for the same row, in every session and at every time.

use wakeline_expr::{Expr, ExprKind};
use wakeline_value::{Category, Type};

/// The functions whose results depend on settings, mostly because they format values as text.
const WRITING_FUNCTIONS: &str = "array_to_json array_to_string concat concat_ws convert_from \
    convert_to format json_build_array json_build_object jsonb_build_array jsonb_build_object \
    make_timestamptz row_to_json to_char to_date to_json to_jsonb";

pub fn is_immutable(expr: &Expr) -> bool {
    let own = match &expr.kind {
        ExprKind::External(..) => false,
        ExprKind::Call(function, operands) => !follows_settings(function.signature.name, operands),
        ExprKind::Cast(operand, to) => is_immutable_cast(operand.ty, *to),
        ExprKind::Compare(_, pair) => pair.iter().all(|it| it.ty != Type::Record),
        ExprKind::Quantified(_, quantifier) => is_immutable(&quantifier.test),
        _ => true,
    };
    own && expr.operands().iter().all(is_immutable)
}

pub(super) fn follows_settings(function: &str, operands: &[Expr]) -> bool {
    let types: Vec<_> = operands.iter().map(|operand| operand.ty).collect();
    let is_string = |ty: &Type| ty.category() == Category::String;
    match (function, &types[..]) {
        ("||", [a, b]) if a.element().or(b.element()).is_none() => is_string(a) != is_string(b),
        ("quote_literal" | "quote_nullable", [only]) => !is_string(only),
        ("-", [Type::Timestamptz, Type::Timestamptz]) | ("date_trunc", [_, _, _]) => false,
        ("+" | "-" | "age" | "date_part" | "date_trunc" | "extract", _) => {
            types.contains(&Type::Timestamptz)
        }
        ("to_timestamp", _) => types.len() > 1,
        _ => WRITING_FUNCTIONS.split(' ').any(|each| each == function),
    }
}

fn is_immutable_cast(from: Type, to: Type) -> bool {
    let is_string = |ty: Type| ty.category() == Category::String;
    let has_styled_text = |ty: Type| {
        use Category::{Array, DateTime, Enum, Timespan};
        matches!(ty.category(), Array | DateTime | Enum | Timespan)
    };
    match from.element().zip(to.element()) {
        Some((from, to)) => is_immutable_cast(from, to),
        None if is_string(from) != is_string(to) => {
            ![from, to].into_iter().any(|ty| has_styled_text(ty) || ty.is_looked_up())
        }
        None => ![from, to].contains(&Type::Timestamptz) && !to.is_looked_up(),
    }
}
