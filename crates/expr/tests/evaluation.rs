//! Tests the typing rules by example, and every function with extreme arguments.

use std::sync::Arc;

use fastrand::Rng;
use wakeline_expr::{
    AGGREGATES, Accumulator, Argument, Coercion, Environment, Expr, ExprKind, ExternalId,
    FUNCTIONS, resolve, resolve_operator,
};
use wakeline_types::{Backend, BackendKind, Pid, Result, SqlState};
use wakeline_value::{Style, Type, Value};

struct Bare(Style, Arc<Backend>);

impl Environment for Bare {
    fn style(&self) -> &Style {
        &self.0
    }

    fn backend(&self) -> &Backend {
        &self.1
    }

    fn call(&mut self, _: ExternalId, _: &[Value]) -> Result<Value> {
        unreachable!("no test binds an external function")
    }
}

fn eval(expr: &Expr) -> Result<Value> {
    expr.eval(&[], &mut Bare(Style::default(), Backend::new(Pid(1), BackendKind::Client)))
}

fn literal(ty: Type, text: &str) -> Expr {
    Expr::constant(Value::parse(ty, text, &Style::default()).unwrap(), ty)
}

#[test]
fn operators_take_the_narrowest_type_that_fits_both_operands() {
    use Type::*;
    let result = |symbol, a, b| {
        let operands = vec![Expr::null(a), Expr::null(b)];
        resolve_operator(symbol, operands, &Style::default()).map(|e| e.ty).map_err(|e| e.code)
    };
    assert_eq!(result("+", Int2, Int4), Ok(Int4));
    assert_eq!(result("+", Int8, Unknown), Ok(Int8));
    assert_eq!(result("*", Int8, Numeric), Ok(Numeric));
    assert_eq!(result("/", Numeric, Float8), Ok(Float8));
    assert_eq!(result("^", Int4, Int4), Ok(Float8));
    assert_eq!(result("-", PgLsn, Unknown), Ok(Numeric));
    assert_eq!(result("+", Timestamptz, Unknown), Ok(Timestamptz));
    assert_eq!(result("||", Unknown, Unknown), Ok(Text));
    assert_eq!(result("||", Int4, Unknown), Ok(Text));
    assert_eq!(result("+", Unknown, Unknown), Err(SqlState::AMBIGUOUS_FUNCTION));
    assert_eq!(result("||", Int4, Int4), Err(SqlState::UNDEFINED_FUNCTION));
}

#[test]
fn a_null_in_a_list_makes_a_miss_unknown() {
    let member = |text| {
        let list = vec![
            literal(Type::Int4, "3"),
            Expr::null(Type::Unknown),
            literal(Type::Numeric, "1.0"),
        ];
        eval(&literal(Type::Int4, text).member_of(list, &Style::default()).unwrap()).unwrap()
    };
    assert_eq!([member("1"), member("2")], [Value::Bool(true), Value::Null]);
}

#[test]
fn a_sum_of_bigints_does_not_overflow() {
    let overloads = AGGREGATES.overloads("sum").map(|(_, each)| (each, &each.signature));
    let argument = Argument { name: None, value: Expr::null(Type::Int8) };
    let (sum, _) = resolve("sum", overloads, vec![argument], &Style::default()).unwrap();
    let mut accumulator = Accumulator::new(sum);
    for value in [i64::MAX.into(), Value::Null, 1.into()] {
        accumulator.add(&[value]).unwrap();
    }
    assert_eq!(
        accumulator.finish(&Style::default()).unwrap().to_text(&Style::default()),
        "9223372036854775808"
    );
}

fn awkward_literals() -> Vec<Expr> {
    let samples = [
        (Type::Bool, "t"),
        (Type::Int2, "-32768|0|3"),
        (Type::Int4, "-2147483648|-1|0|2|2147483647"),
        (Type::Int8, "-9223372036854775808|-1|9223372036854775807"),
        (Type::Numeric, "NaN|-inf|0|-0.001|1e40"),
        (Type::Float8, "NaN|inf|-0|-1.5|1e308|1e-308"),
        (Type::Text, "|é%\\|epoch|hour|month|dow|hex|escape|utf8"),
        (Type::Bytea, "|\\x00ff5c"),
        (Type::Timestamptz, "-infinity|4714-11-24 BC|2024-01-31|294276-12-31 23:59:59"),
        (Type::Interval, "0|-178000000 years|2147483647 days|2562047788 hours"),
        (Type::Float4, "NaN|-0|3e38|1e-38"),
        (Type::Date, "infinity|4714-11-24 BC|294276-12-31"),
        (Type::Time, "00:00|24:00"),
        (Type::Timestamp, "infinity|4714-11-24 BC|294276-12-31 23:59:59"),
        (Type::Text, "week|century|%1$-3s%|[]a[:é|(a*)*|FMDayéIW\"|+15"),
        (Type::TextArray, "{}|{NULL,a,0,-1}"),
        (Type::Jsonb, r#"null|1.50|[[],"a"]|{"a":{"0":null}}"#),
        (Type::Json, r#" "a" |{"a":1,"a":[2]}"#),
        (Type::PgLsn, "0/0|FFFFFFFF/FFFFFFFF"),
    ];
    samples.iter().flat_map(|(ty, texts)| texts.split('|').map(|text| literal(*ty, text))).collect()
}

/// Asserts that evaluation neither panics nor gives an internal error, and that any value has the
/// declared type.
fn assert_sound(expr: &Expr) {
    let style = Style::default();
    match eval(expr) {
        Ok(Value::Null) => {}
        Ok(value) => {
            let reread = Value::parse(expr.ty, &value.to_text(&style), &style);
            assert!(reread.is_ok_and(|reread| reread.compare(&value).is_eq()), "{expr:?}");
        }
        Err(error) => assert_ne!(error.code, SqlState::INTERNAL_ERROR, "{expr:?}"),
    }
}

#[test]
fn every_function_and_cast_copes_with_awkward_arguments() {
    let literals = awkward_literals();
    let style = Style::default();
    let mut rng = Rng::with_seed(4);
    for function in FUNCTIONS.all() {
        for _ in 0..1500 {
            let count = rng.usize(1..=3);
            let draw = |_| Argument { name: None, value: rng.choice(&literals).unwrap().clone() };
            let only = std::iter::once((function, &function.signature));
            if let Ok((_, operands)) = resolve("f", only, (0..count).map(draw).collect(), &style) {
                let ty = function.signature.result_for(&operands);
                assert_sound(&Expr { kind: ExprKind::Call(function, operands), ty });
            }
        }
    }
    for (literal, to) in literals.iter().flat_map(|each| Type::ALL.iter().map(move |to| (each, to)))
    {
        if let Ok(cast) = literal.clone().cast(*to, Coercion::Explicit, &style) {
            assert_sound(&cast);
        }
    }
}
