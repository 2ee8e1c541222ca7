//! Lowering expressions.

use squawk_syntax::SyntaxKind::*;
use squawk_syntax::SyntaxNode;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Type, Typmod, Value};

use super::limits::{EXPRESSION_DEPTH_MAX, too_complex};
use super::parts::{
    Parts, identifier, list, location, only, open, path, qualified_name, refuse, refuse_as, words,
};
use super::types::type_name;
use super::{composite, misplaced, operators, strings, subquery, syntax_error, window};
use crate::ast::{Call, Choice, Expr, ExprKind, Location, QualifiedName, TypeName};

const ARGUMENTS_MAX: usize = 100;

/// The functions that are written without parentheses.
const KEYWORD_FUNCTIONS: &[&str] = &[
    "current_catalog",
    "current_date",
    "current_role",
    "current_schema",
    "current_timestamp",
    "current_user",
    "localtime",
    "localtimestamp",
    "session_user",
    "user",
];

/// An expression with its depth, which is checked as each level is added.
pub struct Tree {
    pub expr: Expr,
    pub depth: usize,
}

impl Tree {
    /// Builds a node whose deepest operand has the depth `below`. Fails if that is too deep.
    pub fn new(kind: ExprKind, at: Location, below: usize) -> Result<Tree> {
        if below >= EXPRESSION_DEPTH_MAX {
            return Err(too_complex());
        }
        Ok(Tree { expr: Expr { kind, at }, depth: below + 1 })
    }

    pub fn join<const N: usize>(
        operands: [Tree; N],
        at: Location,
        build: impl FnOnce([Expr; N]) -> ExprKind,
    ) -> Result<Tree> {
        let below = operands.iter().map(|operand| operand.depth).max().unwrap_or(0);
        Tree::new(build(operands.map(|operand| operand.expr)), at, below)
    }

    /// The expressions, and the depth of the deepest.
    pub fn unzip(trees: Vec<Tree>) -> (Vec<Expr>, usize) {
        let depth = trees.iter().map(|tree| tree.depth).max().unwrap_or(0);
        (trees.into_iter().map(|tree| tree.expr).collect(), depth)
    }

    pub fn negated_if(self, negated: bool, at: Location) -> Result<Tree> {
        if negated {
            Tree::join([self], at, |[inner]| ExprKind::Not(inner.into()))
        } else {
            Ok(self)
        }
    }
}

pub fn lower(node: &SyntaxNode) -> Result<Expr> {
    Ok(tree(node)?.expr)
}

/// Lowers an operand, and raises `deepest` to its depth.
fn operand(node: &SyntaxNode, deepest: &mut usize) -> Result<Expr> {
    let tree = tree(node)?;
    *deepest = tree.depth.max(*deepest);
    Ok(tree.expr)
}

pub fn tree(node: &SyntaxNode) -> Result<Tree> {
    match node.kind() {
        _ if operators::is_run(node) => operators::lower(node),
        LITERAL if node.first_token().is_some_and(|it| it.kind() == NATIONAL_STRING) => {
            national(node)
        }
        LITERAL => Tree::new(literal(node)?, location(node), 0),
        NAME_REF => name(node),
        FIELD_EXPR => field(node),
        PAREN_EXPR => only(node, &[], tree),
        kind if super::query::is_query(kind) => subquery::scalar(node),
        CAST_EXPR => cast(node),
        CASE_EXPR => case(node),
        CALL_EXPR => call(node),
        TUPLE_EXPR => composite::row(node),
        INDEX_EXPR | SLICE_EXPR => composite::subscript(node),
        COLLATE => composite::collated(node),
        ARRAY_EXPR => composite::array(node),
        _ => Err(refuse(&node.clone().into())),
    }
}

pub fn literal(node: &SyntaxNode) -> Result<ExprKind> {
    let token = node.first_token().ok_or_else(|| misplaced(node))?;
    Ok(match token.kind() {
        INT_NUMBER | NUMERIC_NUMBER => ExprKind::Number(token.text().to_owned()),
        NULL_KW => ExprKind::Literal(Value::Null),
        TRUE_KW | FALSE_KW => ExprKind::Literal((token.kind() == TRUE_KW).into()),
        DEFAULT_KW => ExprKind::Default,
        STRING if node.text_range() == token.text_range() => {
            ExprKind::Literal(token.text()[1..token.text().len() - 1].replace("''", "'").into())
        }
        STRING | ESC_STRING | UNICODE_ESC_STRING | DOLLAR_QUOTED_STRING => {
            ExprKind::Literal(strings::decode(node)?.into())
        }
        POSITIONAL_PARAM => {
            ExprKind::Parameter(token.text()[1..].parse().map_err(|_| misplaced(node))?)
        }
        _ => return Err(refuse(&token.into())),
    })
}

/// `N'text'`, which is a `character` of any length.
fn national(node: &SyntaxNode) -> Result<Tree> {
    let at = location(node);
    let text = Tree::new(ExprKind::Literal(strings::decode(node)?.into()), at, 0)?;
    let ty = TypeName::BuiltIn(Type::Bpchar, Typmod::NONE);
    Tree::join([text], at, |[text]| ExprKind::Cast(text.into(), ty))
}

fn name(node: &SyntaxNode) -> Result<Tree> {
    let name = identifier(node)?;
    let at = location(node);
    match words(node).as_str() {
        word if KEYWORD_FUNCTIONS.contains(&word) => builtin(word, Vec::new(), at),
        word @ ("current_time" | "system_user") => Err(refuse_as(node, word.to_ascii_uppercase())),
        _ => Tree::new(ExprKind::Column { schema: None, table: None, name }, at, 0),
    }
}

/// Whether `node` is names joined by dots, perhaps with a last `*`.
pub fn is_dotted_name(node: &SyntaxNode) -> bool {
    node.descendants().all(|each| matches!(each.kind(), FIELD_EXPR | NAME_REF))
}

fn field(node: &SyntaxNode) -> Result<Tree> {
    if node.last_token().is_some_and(|token| token.kind() == STAR) {
        let table = path(node)?.pop().filter(|_| is_dotted_name(node));
        let table = table.ok_or_else(|| refuse_as(node, "the fields of a record here"))?;
        return Tree::new(ExprKind::WholeRow(table), location(node), 0);
    }
    if !is_dotted_name(node) {
        return open(node, &[], |parts| {
            let record = tree(&parts.next()?)?;
            let field = identifier(&parts.required(NAME_REF)?)?;
            Tree::join([record], location(node), |[record]| ExprKind::Field(record.into(), field))
        });
    }
    let mut segments = path(node)?;
    let (Some(name), table, schema, None) =
        (segments.pop(), segments.pop(), segments.pop(), segments.pop())
    else {
        return Err(refuse_as(node, "a name that includes its database"));
    };
    Tree::new(ExprKind::Column { schema, table, name }, location(node), 0)
}

/// `CAST(value AS type)` or `type 'literal'`.
fn cast(node: &SyntaxNode) -> Result<Tree> {
    open(node, &[AS_KW], |parts| {
        let value_first = parts.flag(CAST_KW);
        let first = parts.next()?;
        let second = parts.next()?;
        let (value, ty) = if value_first { (first, second) } else { (second, first) };
        let ty = match type_name(&ty)? {
            // In `char 'literal'`, a bare `char` has no length limit, rather than a length of 1.
            TypeName::BuiltIn(Type::Bpchar, _) if !value_first && !words(&ty).contains('(') => {
                TypeName::BuiltIn(Type::Bpchar, Typmod::NONE)
            }
            declared => declared,
        };
        let mut value = tree(&value)?;
        // `INTERVAL '3' DAY` is a whole number of one unit.
        let units = [
            INTERVAL_YEAR,
            INTERVAL_MONTH,
            INTERVAL_DAY,
            INTERVAL_HOUR,
            INTERVAL_MINUTE,
            INTERVAL_SECOND,
        ];
        if let ExprKind::Literal(Value::Text(count)) = &mut value.expr.kind
            && count.parse::<i64>().is_ok()
            && let Some(unit) = parts.take_if(|kind| units.contains(&kind))
        {
            if words(&unit).contains(' ') {
                return Err(refuse(&unit.into()));
            }
            *count = format!("{count} {}", words(&unit)).into();
        }
        Tree::join([value], location(node), |[value]| ExprKind::Cast(value.into(), ty))
    })
}

fn case(node: &SyntaxNode) -> Result<Tree> {
    let deepest = &mut 0;
    let kind = open(node, &[CASE_KW, END_KW], |parts| {
        let arms = list(&parts.required(WHEN_CLAUSE_LIST)?, &[], |arm| {
            open(arm, &[WHEN_KW, THEN_KW], |arm| {
                Ok([operand(&arm.next()?, deepest)?, operand(&arm.next()?, deepest)?])
            })
        })?;
        let otherwise = parts.optional(ELSE_CLAUSE, |clause| {
            only(clause, &[ELSE_KW], |result| operand(result, deepest).map(Box::new))
        })?;
        let subject = parts.rest(|subject| operand(subject, deepest).map(Box::new))?.pop();
        Ok(ExprKind::Case { subject, arms, otherwise })
    })?;
    Tree::new(kind, location(node), *deepest)
}

/// Builds a call of the function `name`, for a construct with special syntax such as `EXTRACT`.
pub fn builtin(name: &str, arguments: Vec<Tree>, at: Location) -> Result<Tree> {
    let (arguments, deepest) = Tree::unzip(arguments);
    let call = Call {
        function: QualifiedName { schema: None, name: name.to_owned(), at },
        arguments: arguments.into_iter().map(|argument| (None, argument)).collect(),
        star: false,
        distinct: false,
        filter: None,
        order_by: Vec::new(),
        over: None,
        has_own_syntax: true,
    };
    Tree::new(ExprKind::Call(call), at, deepest)
}

fn call(node: &SyntaxNode) -> Result<Tree> {
    open(node, &[], |parts| {
        let callee = parts.next()?;
        match callee.kind() {
            NAME_REF | FIELD_EXPR if is_dotted_name(&callee) => ordinary_call(&callee, parts),
            _ => special_call(&callee),
        }
    })
}

fn ordinary_call(callee: &SyntaxNode, parts: &mut Parts) -> Result<Tree> {
    let function = qualified_name(callee)?;
    let deepest = &mut 0;
    let at = function.at;
    let mut order_by = Vec::new();
    let (star, distinct, arguments) = open(&parts.required(ARG_LIST)?, &[ALL], |list| {
        let star = list.flag(STAR);
        let distinct = list.flag(DISTINCT);
        let arguments = list.rest(|each| {
            open(each, &[], |parts| {
                if let Some(clause) = parts.take(ORDER_BY_CLAUSE) {
                    order_by = super::query::order_by(subquery::measured(&clause, deepest)?)?;
                }
                let spreads = parts.flag(VARIADIC_KW);
                let (name, value) = argument(&parts.next()?, deepest)?;
                Ok((if spreads { Some(Call::VARIADIC.to_owned()) } else { name }, value))
            })
        })?;
        Ok((star, distinct, arguments))
    })?;
    let filter = parts.optional(FILTER_CLAUSE, |clause| {
        only(clause, &[FILTER_KW, WHERE_KW], |filter| operand(filter, deepest).map(Box::new))
    })?;
    let over = parts.optional(OVER_CLAUSE, |clause| {
        window::over(subquery::measured(clause, deepest)?).map(Box::new)
    })?;
    if arguments.windows(2).any(|pair| pair[0].0.is_some() && pair[1].0.is_none()) {
        return Err(syntax_error("positional argument cannot follow named argument", at));
    }
    let choices = [Choice::Coalesce, Choice::NullIf, Choice::Greatest, Choice::Least];
    let written = words(callee);
    if let Some(ty) = clock_type(&written)
        && let [(None, Expr { kind: ExprKind::Number(digits), .. })] = &arguments[..]
    {
        let typmod = Typmod::new(ty, &[digits.parse().map_err(|_| misplaced(callee))?])?;
        let now = builtin(&written, Vec::new(), at)?;
        return Tree::join([now], at, |[now]| {
            ExprKind::Cast(now.into(), TypeName::BuiltIn(ty, typmod))
        });
    }
    let kind = match choices.into_iter().find(|choice| choice.name() == written) {
        Some(choice) => {
            let plain =
                !distinct && filter.is_none() && arguments.iter().all(|each| each.0.is_none());
            let wanted = if matches!(choice, Choice::NullIf) { 2..=2 } else { 1..=usize::MAX };
            if !plain
                || over.is_some()
                || !order_by.is_empty()
                || !wanted.contains(&arguments.len())
            {
                return Err(misplaced(callee));
            }
            ExprKind::Choice(choice, arguments.into_iter().map(|(_, value)| value).collect())
        }
        None if arguments.len() > ARGUMENTS_MAX => {
            let message = format!("cannot pass more than {ARGUMENTS_MAX} arguments to a function");
            return Err(at.mark(Error::new(SqlState::TOO_MANY_ARGUMENTS, message)));
        }
        None => {
            let has_own_syntax = false;
            ExprKind::Call(Call {
                function,
                arguments,
                star,
                distinct,
                filter,
                order_by,
                over,
                has_own_syntax,
            })
        }
    };
    Tree::new(kind, at, *deepest)
}

/// The result type of a current-time keyword that can take a precision, as in `localtime(3)`.
fn clock_type(keyword: &str) -> Option<Type> {
    match keyword {
        "current_timestamp" => Some(Type::Timestamptz),
        "localtimestamp" => Some(Type::Timestamp),
        "localtime" => Some(Type::Time),
        _ => None,
    }
}

fn argument(node: &SyntaxNode, deepest: &mut usize) -> Result<(Option<String>, Expr)> {
    if node.kind() != NAMED_ARG {
        return Ok((None, operand(node, deepest)?));
    }
    open(node, &[FAT_ARROW, COLON_EQ], |parts| {
        Ok((Some(identifier(&parts.next()?)?), operand(&parts.next()?, deepest)?))
    })
}

fn special_call(node: &SyntaxNode) -> Result<Tree> {
    let at = location(node);
    let leaf = |kind| Tree::new(kind, at, 0);
    match node.kind() {
        EXTRACT_FN => open(node, &[EXTRACT_KW, FROM_KW], |parts| {
            let field = parts.next()?;
            let field = match field.kind() {
                EXTRACT_FIELD_LITERAL => only(&field, &[], tree)?,
                _ => leaf(ExprKind::Literal(identifier(&field)?.into()))?,
            };
            builtin("extract", vec![field, tree(&parts.next()?)?], at)
        }),
        EXISTS_FN => subquery::exists(node),
        POSITION_FN => {
            let reversed = list(node, &[POSITION_KW, IN_KW], tree)?.into_iter().rev();
            builtin("position", reversed.collect(), at)
        }
        SUBSTRING_FN => only(node, &[SUBSTRING_KW], |form| {
            let mut arguments = list(form, &[FROM_KW, FOR_KW], tree)?;
            if form.kind() == SUBSTRING_FOR_FROM && arguments.len() >= 2 {
                let start = arguments.split_off(2).pop();
                arguments.insert(1, start.map_or_else(|| leaf(ExprKind::Number("1".into())), Ok)?);
            }
            builtin("substring", arguments, at)
        }),
        OVERLAY_FN => only(node, &[OVERLAY_KW], |form| {
            builtin("overlay", list(form, &[PLACING_KW, FROM_KW, FOR_KW], tree)?, at)
        }),
        TRIM_FN => open(node, &[TRIM_KW, TRIM_BOTH], |parts| {
            let name = match (parts.flag(TRIM_LEADING), parts.flag(TRIM_TRAILING)) {
                (true, _) => "ltrim",
                (_, true) => "rtrim",
                _ => "btrim",
            };
            let form = parts.next()?;
            let mut arguments = list(&form, &[FROM_KW], tree)?;
            if form.kind() == TRIM_EXPR_FROM && !arguments.is_empty() {
                arguments.rotate_left(1);
            }
            builtin(name, arguments, at)
        }),
        _ => Err(refuse(&node.clone().into())),
    }
}

/// Lowers a node where the grammar allows only a string constant.
pub fn string(node: &SyntaxNode) -> Result<String> {
    match literal(node)? {
        ExprKind::Literal(Value::Text(text)) => Ok(text.to_string()),
        _ => Err(misplaced(node)),
    }
}
