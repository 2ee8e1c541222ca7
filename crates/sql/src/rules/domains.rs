//! The constraints of domains.

use std::rc::Rc;

use wakeline_catalog::{Check, Column};
use wakeline_expr::Expr;
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::{Type, UserType, Value};

use super::KnownRules;
use crate::bind::{RowExpression, domain_table};
use crate::context::Context;

/// The constraints of a domain and of the domains that it is based on, which come first.
pub struct DomainRules {
    name: &'static str,
    not_null: bool,
    checks: Vec<(Check, Expr)>,
}

impl DomainRules {
    pub fn bind(context: &Context, domain: UserType) -> Result<DomainRules> {
        let column = Column { domain: Some(domain), ..Column::new("", Type::Unknown) };
        let chain = context.catalog(|catalog| catalog.domains_of(&column))?;
        let mut rules = DomainRules {
            name: chain[0].reference().sql_name(),
            not_null: false,
            checks: Vec::new(),
        };
        for each in chain.iter().rev().filter_map(|definition| definition.domain()) {
            let table = domain_table(&each.value);
            rules.not_null |= each.value.not_null;
            for check in &each.checks {
                let condition = RowExpression::check(&table).load(context, &check.condition)?;
                rules.checks.push((check.clone(), condition));
            }
        }
        Ok(rules)
    }

    /// Leaves out the checks that old values need not meet.
    pub fn only_valid(mut self) -> DomainRules {
        self.checks.retain(|(check, _)| !check.not_valid);
        self
    }

    pub fn cached(context: &mut Context, domain: UserType) -> Result<Rc<DomainRules>> {
        if let Some(known) = KnownRules::of(context).domains.get(&domain.id) {
            return Ok(known.clone());
        }
        let bound = Rc::new(DomainRules::bind(context, domain)?);
        context.rules.domains.insert(domain.id, bound.clone());
        Ok(bound)
    }

    pub fn verify(&self, context: &mut Context, value: &Value) -> Result<()> {
        let domain = self.name;
        if self.not_null && value.is_null() {
            let message = format!("domain {domain} does not allow null values");
            return Err(Error::new(SqlState::NOT_NULL_VIOLATION, message));
        }
        for (Check { name, .. }, condition) in &self.checks {
            if condition.eval(std::slice::from_ref(value), context)? == Value::Bool(false) {
                let message =
                    format!("value for domain {domain} violates check constraint \"{name}\"");
                return Err(Error::new(SqlState::CHECK_VIOLATION, message));
            }
        }
        Ok(())
    }
}
