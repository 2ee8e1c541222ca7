//! Printing expressions.

use wakeline_expr::{Expr, Subscript, unify};
use wakeline_types::{Error, Result};
use wakeline_value::{Category, Type, Typmod, Value, quote_identifier};

use super::{Precedence, Printer, check_length, joined, quoted};
use crate::ast::{self, Choice, Composite, ExprKind, Test, TypeName};
use crate::bind::typed_column;

/// Text with no parentheses around it, and the precedence of its outermost operation.
pub(super) type Printed = (String, Precedence);

pub(super) fn atom(text: String) -> Result<Printed> {
    Ok((text, Precedence::Atom))
}

impl Printer<'_> {
    /// A whole expression. Only a literal shows that it is converted to `wanted`.
    pub fn whole(&self, expr: &ast::Expr, wanted: Type) -> Result<String> {
        let is_untyped = self.type_of(expr) == Type::Unknown;
        self.item(expr, if is_untyped { wanted } else { Type::Unknown })
    }

    /// An expression as it stands in a list or a clause.
    pub(super) fn item(&self, expr: &ast::Expr, wanted: Type) -> Result<String> {
        self.operand(expr, wanted, Precedence::Quantified)
    }

    pub(super) fn items(&self, all: &[ast::Expr], wanted: Type) -> Result<String> {
        joined(all, ", ", |each| self.item(each, wanted))
    }

    /// Prints `expr` as a `wanted`, in parentheses if its precedence is lower than `least`.
    pub(super) fn operand(
        &self,
        expr: &ast::Expr,
        wanted: Type,
        least: Precedence,
    ) -> Result<String> {
        Ok(self.enclosed(self.converted(expr, wanted)?, least))
    }

    fn enclosed(&self, (text, precedence): Printed, least: Precedence) -> String {
        let least = if self.is_pretty() { least } else { Precedence::Atom };
        if precedence < least { format!("({text})") } else { text }
    }

    pub(super) fn type_of(&self, expr: &ast::Expr) -> Type {
        self.notes.types.get(expr).copied().unwrap_or(Type::Unknown)
    }

    /// Whether `expr` is a column of a domain, which shows a cast wherever its base type is wanted.
    fn is_of_domain(&self, expr: &ast::Expr) -> bool {
        let Some((id, place)) = self.notes.columns.get(expr).and_then(|column| column.origin)
        else {
            return false;
        };
        match self.table.filter(|table| table.id == id) {
            Some(table) => table.columns[place].domain.is_some(),
            None => {
                self.dictionary.object(id).is_some_and(|it| it.columns()[place].domain.is_some())
            }
        }
    }

    /// Prints `expr` with a cast to `wanted`, unless that is `unknown` or its own type.
    fn converted(&self, expr: &ast::Expr, wanted: Type) -> Result<Printed> {
        let own = self.type_of(expr);
        let is_kept = wanted == own && !self.is_of_domain(expr)
            || wanted == Type::Unknown
            || wanted.category() == Category::Pseudo
            || wanted == Type::Oid && own.is_oid_alias();
        match &expr.kind {
            _ if is_kept => self.expr(expr),
            ExprKind::Literal(value) if own == Type::Unknown => {
                self.literal(value, wanted, Typmod::NONE)
            }
            ExprKind::Collate(operand, name) if own == Type::Unknown => {
                self.collated(operand, wanted, name.as_deref())
            }
            _ => self.cast(self.expr(expr)?, &self.type_name(wanted, Typmod::NONE)?),
        }
    }

    fn collated(&self, operand: &ast::Expr, wanted: Type, name: Option<&str>) -> Result<Printed> {
        let operand = self.operand(operand, wanted, Precedence::Atom)?;
        let name = quote_identifier(name.unwrap_or("default"));
        Ok((format!("{operand} COLLATE {name}"), Precedence::Operator))
    }

    fn cast(&self, operand: Printed, label: &str) -> Result<Printed> {
        let operand = self.enclosed(operand, Precedence::Atom);
        atom(if self.is_pretty() {
            format!("{operand}::{label}")
        } else {
            format!("({operand})::{label}")
        })
    }

    /// Prints a constant, with a cast unless the bare literal would be read as the same type.
    fn literal(&self, value: &Value, ty: Type, typmod: Typmod) -> Result<Printed> {
        let label = self.type_name(ty, typmod)?;
        let Value::Text(written) = value else { return atom(format!("NULL::{label}")) };
        let text = self.literal_text(written, ty)?;
        let is_unsigned = text.starts_with(|first: char| first.is_ascii_digit());
        atom(match ty {
            Type::Bool => (text == "t").to_string(),
            Type::Int4 if is_unsigned => text,
            Type::Numeric if is_unsigned && text.contains('.') && typmod.is_none() => text,
            _ => format!("{}::{label}", quoted(&text)),
        })
    }

    fn expr(&self, expr: &ast::Expr) -> Result<Printed> {
        let ty = self.type_of(expr);
        let printed = match &expr.kind {
            ExprKind::Literal(Value::Text(text)) => atom(quoted(text)),
            ExprKind::Literal(Value::Bool(truth)) => atom(truth.to_string()),
            ExprKind::Literal(_) => atom("NULL".to_owned()),
            // A number with no type is the position of an output column.
            ExprKind::Number(text) if ty == Type::Unknown => atom(text.clone()),
            ExprKind::Number(text) => self.literal(&text.as_str().into(), ty, Typmod::NONE),
            ExprKind::Column { name, .. } => atom(match self.notes.columns.get(expr) {
                Some(column) => self.column(column),
                None => quote_identifier(name).into_owned(),
            }),
            ExprKind::WholeRow(table) => atom(format!("{}.*", quote_identifier(table))),
            ExprKind::Call(call) => self.call(call),
            ExprKind::Subquery(form, query) => self.subquery(form, query),
            ExprKind::Operator(symbol, operands) => {
                self.operator(symbol, &operands.iter().collect::<Vec<_>>())
            }
            ExprKind::Cast(operand, ty) => self.explicit_cast(operand, ty),
            ExprKind::Collate(operand, name) => self.collated(operand, ty, name.as_deref()),
            ExprKind::Not(operand) => self.negation(operand, operand.at == expr.at),
            ExprKind::And(all) => self.connective(all, " AND ", Precedence::And),
            ExprKind::Or(all) => self.connective(all, " OR ", Precedence::Or),
            ExprKind::Is(operand, test) => self.test(operand, *test, ""),
            ExprKind::Distinct(pair) => self.infix("=", "IS DISTINCT FROM", [&pair[0], &pair[1]]),
            ExprKind::Between(all) => self.between(all, [">=", "<="], Precedence::And),
            ExprKind::In(operand, list) => self.membership(operand, list, false),
            ExprKind::Case { subject, arms, otherwise } => {
                self.case(subject.as_deref(), arms, otherwise.as_deref(), ty)
            }
            ExprKind::Choice(choice, operands) => self.choice(*choice, operands, ty),
            ExprKind::Composite(form, operands) => self.composite(form, operands, ty),
            ExprKind::Subscripted(whole, subscripts) => self.subscripted(whole, subscripts),
            ExprKind::Field(record, name) => {
                atom(format!("({}).{}", self.expr(record)?.0, quote_identifier(name)))
            }
            ExprKind::Parameter(_) | ExprKind::Default | ExprKind::NewPart(..) => {
                Err(Error::unsupported("a parameter in a definition"))
            }
        }?;
        check_length(&printed.0).map(|()| printed)
    }

    fn explicit_cast(&self, operand: &ast::Expr, written: &TypeName) -> Result<Printed> {
        let target = typed_column(self.context, "", written)?;
        let label = self.declared_type_name(&target)?;
        let own = self.type_of(operand);
        match &operand.kind {
            ExprKind::Literal(value) if own == Type::Unknown => match target.domain {
                None => self.literal(value, target.ty, target.typmod),
                Some(_) => self.cast(self.literal(value, target.ty, Typmod::NONE)?, &label),
            },
            // PostgreSQL writes `IN` of `varchar` values with this cast, which must stay as it is.
            ExprKind::Composite(Composite::Array, items)
                if !items.is_empty()
                    && items.iter().all(|it| self.type_of(it) == Type::Varchar) =>
            {
                self.cast(atom(format!("ARRAY[{}]", self.items(items, Type::Unknown)?))?, &label)
            }
            _ if own == target.ty
                && target.typmod.is_none()
                && target.domain.is_none()
                && !self.is_of_domain(operand) =>
            {
                self.expr(operand)
            }
            _ => self.cast(self.expr(operand)?, &label),
        }
    }

    /// The types that an operator converts its operands to. They keep their own where PostgreSQL has an
    /// operator for the mixed types.
    pub(super) fn operand_types(&self, symbol: &str, given: &[Type]) -> Vec<Type> {
        let all_are = |test: fn(&Type) -> bool| given.iter().all(test);
        let is_mixed = all_are(|ty| ty.is_integer())
            || all_are(|ty| matches!(ty, Type::Float4 | Type::Float8))
            || all_are(|ty| matches!(ty, Type::Name | Type::Text))
            || all_are(|ty| matches!(ty, Type::Date | Type::Timestamp | Type::Timestamptz))
                && symbol != "-";
        let stand_ins = given.iter().map(|ty| Expr::column(0, *ty)).collect();
        match Expr::operator(symbol, stand_ins, self.written_style) {
            Ok(bound) if !is_mixed => bound.operands().iter().map(|operand| operand.ty).collect(),
            _ => given.to_vec(),
        }
    }

    fn operator(&self, symbol: &str, operands: &[&ast::Expr]) -> Result<Printed> {
        match *operands {
            [a, b] => self.infix(symbol, symbol, [a, b]),
            _ => {
                let wanted = self.operand_types(symbol, &[self.type_of(operands[0])])[0];
                let operand = self.operand(operands[0], wanted, Precedence::Atom)?;
                Ok((format!("{symbol} {operand}"), Precedence::Operator))
            }
        }
    }

    /// Prints `words` between two operands that are converted as for the operator `symbol`.
    fn infix(&self, symbol: &str, words: &str, [a, b]: [&ast::Expr; 2]) -> Result<Printed> {
        use Precedence::{Atom, Operator, Product, Sum};
        let (precedence, left, right) = match words {
            "+" | "-" => (Sum, Sum, Product),
            "*" | "/" | "%" => (Product, Product, Atom),
            _ => (Operator, Atom, Atom),
        };
        let wanted = self.operand_types(symbol, &[self.type_of(a), self.type_of(b)]);
        let (a, b) = (self.operand(a, wanted[0], left)?, self.operand(b, wanted[1], right)?);
        Ok((format!("{a} {words} {b}"), precedence))
    }

    fn connective(&self, all: &[ast::Expr], word: &str, precedence: Precedence) -> Result<Printed> {
        Ok((joined(all, word, |each| self.operand(each, Type::Bool, precedence))?, precedence))
    }

    /// `is_infix` says that the `NOT` was written inside its operand, as in `NOT IN`.
    fn negation(&self, operand: &ast::Expr, is_infix: bool) -> Result<Printed> {
        match &operand.kind {
            ExprKind::In(value, list) if is_infix => self.membership(value, list, true),
            ExprKind::Between(all) if is_infix => self.between(all, ["<", ">"], Precedence::Or),
            ExprKind::Is(value, test @ Test::Truth(_)) if is_infix => {
                self.test(value, *test, "NOT ")
            }
            _ => {
                let operand = self.operand(operand, Type::Bool, Precedence::Operator)?;
                Ok((format!("NOT {operand}"), Precedence::Not))
            }
        }
    }

    fn test(&self, operand: &ast::Expr, test: Test, not: &str) -> Result<Printed> {
        let what = match test {
            Test::Null => "NULL",
            Test::NotNull => "NOT NULL",
            Test::Truth(Some(true)) => "TRUE",
            Test::Truth(Some(false)) => "FALSE",
            Test::Truth(None) => "UNKNOWN",
        };
        let operand = self.operand(operand, Type::Unknown, Precedence::Atom)?;
        Ok((format!("{operand} IS {not}{what}"), Precedence::Operator))
    }

    /// Joins comparisons with `AND` or `OR`, whichever has the `precedence`.
    fn comparisons(&self, all: Vec<Printed>, precedence: Precedence) -> Printed {
        let word = if precedence == Precedence::And { " AND " } else { " OR " };
        let all: Vec<_> = all.into_iter().map(|each| self.enclosed(each, precedence)).collect();
        (all.join(word), precedence)
    }

    fn between(
        &self,
        [operand, low, high]: &[ast::Expr; 3],
        [first, second]: [&str; 2],
        precedence: Precedence,
    ) -> Result<Printed> {
        let both =
            vec![self.operator(first, &[operand, low])?, self.operator(second, &[operand, high])?];
        Ok(self.comparisons(both, precedence))
    }

    fn membership(
        &self,
        operand: &ast::Expr,
        list: &[ast::Expr],
        negated: bool,
    ) -> Result<Printed> {
        let (symbol, word, precedence) =
            if negated { ("<>", "ALL", Precedence::And) } else { ("=", "ANY", Precedence::Or) };
        let own = self.type_of(operand);
        let mut stand_ins: Vec<_> =
            std::iter::once(operand).chain(list).map(|it| Expr::null(self.type_of(it))).collect();
        let common = unify("IN", &mut stand_ins.iter_mut().collect::<Vec<_>>(), self.written_style);
        let has_array = |ty: &Type| ty.array().is_some() && *ty != Type::Record;
        let Some(element) = common.ok().filter(has_array).filter(|_| list.iter().all(is_constant))
        else {
            let each = list.iter().map(|member| self.operator(symbol, &[operand, member]));
            return Ok(self.comparisons(each.collect::<Result<_>>()?, precedence));
        };
        if let [only] = list {
            return self.operator(symbol, &[operand, only]);
        }
        let wanted = self.operand_types(symbol, &[own, element]);
        let mut array = format!("ARRAY[{}]", self.items(list, element)?);
        if let Some(other) =
            wanted[1].array().filter(|_| ![element, Type::Oid].contains(&wanted[1]))
        {
            array = self.cast((array, Precedence::Atom), &self.type_name(other, Typmod::NONE)?)?.0;
        }
        let operand = self.operand(operand, wanted[0], Precedence::Atom)?;
        Ok((format!("{operand} {symbol} {word} ({array})"), Precedence::Quantified))
    }

    fn case(
        &self,
        subject: Option<&ast::Expr>,
        arms: &[[ast::Expr; 2]],
        otherwise: Option<&ast::Expr>,
        ty: Type,
    ) -> Result<Printed> {
        const INDENT: usize = 4;
        let inside = self.indented(INDENT, || {
            let mut text = String::new();
            if let Some(subject) = subject {
                text = format!(" {}", self.whole(subject, Type::Text)?);
            }
            for [when, then] in arms {
                let compared =
                    |it| self.operand_types("=", &[self.type_of(it), self.type_of(when)])[1];
                let when = self.item(when, subject.map_or(Type::Bool, compared))?;
                text += &format!("{}WHEN {when} THEN {}", self.line(0), self.item(then, ty)?);
            }
            let null = || Ok(self.literal(&Value::Null, ty, Typmod::NONE)?.0);
            let last = otherwise.map_or_else(null, |last| self.item(last, ty))?;
            Ok(format!("{text}{}ELSE {last}", self.line(0)))
        })?;
        atom(format!("{0}CASE{inside}{0}END", self.line(0)))
    }

    fn choice(&self, choice: Choice, operands: &[ast::Expr], ty: Type) -> Result<Printed> {
        let wanted = match (choice, operands) {
            (Choice::NullIf, [a, b]) => {
                self.operand_types("=", &[self.type_of(a), self.type_of(b)])
            }
            _ => vec![ty; operands.len()],
        };
        let list = joined(operands.iter().zip(wanted), ", ", |(each, ty)| self.item(each, ty))?;
        atom(format!("{}({list})", choice.name().to_ascii_uppercase()))
    }

    fn composite(&self, form: &Composite, operands: &[ast::Expr], ty: Type) -> Result<Printed> {
        match form {
            Composite::Array if operands.is_empty() => {
                atom(format!("ARRAY[]::{}", self.type_name(ty, Typmod::NONE)?))
            }
            Composite::Array => {
                let is_nested = operands.iter().any(|it| self.type_of(it).element().is_some());
                let item = ty.element().filter(|_| !is_nested).unwrap_or(ty);
                atom(format!("ARRAY[{}]", self.items(operands, item)?))
            }
            Composite::Row => atom(format!("ROW({})", self.items(operands, Type::Unknown)?)),
            Composite::Quantified { symbol, all } => {
                let [left, right] = [0, 1].map(|place| self.type_of(&operands[place]));
                let wanted = self.operand_types(symbol, &[left, right.element().unwrap_or(right)]);
                let left = self.operand(&operands[0], wanted[0], Precedence::Atom)?;
                let array = self.whole(&operands[1], wanted[1].array().unwrap_or(Type::Unknown))?;
                let word = if *all { "ALL" } else { "ANY" };
                Ok((format!("{left} {symbol} {word} ({array})"), Precedence::Quantified))
            }
        }
    }

    fn subscripted(
        &self,
        whole: &ast::Expr,
        subscripts: &[Subscript<ast::Expr>],
    ) -> Result<Printed> {
        let bound = |it: &Option<ast::Expr>| self.items(it.as_slice(), Type::Unknown);
        let subscripts = joined(subscripts, "", |subscript| match subscript {
            Subscript::Index(index) => Ok(format!("[{}]", self.whole(index, Type::Unknown)?)),
            Subscript::Slice(low, high) => Ok(format!("[{}:{}]", bound(low)?, bound(high)?)),
        })?;
        let (text, _) = self.expr(whole)?;
        match whole.kind {
            ExprKind::Column { .. } | ExprKind::Field(..) => atom(text + &subscripts),
            _ => atom(format!("({text}){subscripts}")),
        }
    }

    fn subquery(&self, form: &ast::Subquery, query: &ast::Query) -> Result<Printed> {
        let text = self.query(query)?;
        match form {
            ast::Subquery::Scalar => atom(format!("({text})")),
            ast::Subquery::Array => atom(format!("ARRAY({text})")),
            ast::Subquery::Exists => atom(format!("(EXISTS ({text}))")),
            ast::Subquery::Compared { operand, symbol, all } => {
                let words = match (symbol.as_str(), all) {
                    ("=", false) => "IN".to_owned(),
                    (_, false) => format!("{symbol} ANY"),
                    (_, true) => format!("{symbol} ALL"),
                };
                let operand = self.operand(operand, Type::Unknown, Precedence::Atom)?;
                atom(format!("({operand} {words} ({text}))"))
            }
        }
    }
}

fn is_constant(expr: &ast::Expr) -> bool {
    match &expr.kind {
        ExprKind::Cast(operand, _) => is_constant(operand),
        kind => matches!(kind, ExprKind::Literal(_) | ExprKind::Number(_)),
    }
}
