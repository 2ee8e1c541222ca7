//! Follows the enums, domains and extensions that a Wakeline publisher's tables use.

use std::sync::Arc;

use wakeline_catalog::{Check, Column, Formula, Labels, Object, TypeDefinition, TypeKind};
use wakeline_engine::LockMode;
use wakeline_types::Result;
use wakeline_value::{Type, Typmod, UserType};

use crate::client::{quote_literal, quote_name};
use crate::create_tables::{create_schema, qualified};
use crate::reshape::Reshaper;

/// The local name of a type of the publisher's. Only the names of its own types mean anything here.
pub(crate) fn type_name(ty: Type, typmod: Typmod, domain: Option<UserType>) -> String {
    match domain.or(ty.user_type()) {
        Some(own) if domain.is_none() && ty.element().is_some() => {
            qualified(own.schema(), own.name()) + "[]"
        }
        Some(own) => qualified(own.schema(), own.name()),
        None => typmod.format(ty),
    }
}

impl Reshaper<'_> {
    fn local_type(&self, like: &TypeDefinition) -> Option<Arc<TypeDefinition>> {
        self.transaction
            .catalog(|it| it.type_named(self.transaction.database(), &like.schema, &like.name))
    }

    pub fn provide_extension(&mut self, [schema, name]: &[String; 2]) -> Result<()> {
        create_schema(self.sql, self.transaction, schema)?;
        self.run(format!(
            "CREATE EXTENSION IF NOT EXISTS {} SCHEMA {}",
            quote_name(name),
            quote_name(schema)
        ))
    }

    /// Creates the type, or adds the labels that an existing one lacks.
    pub fn provide_type(&mut self, remote: &TypeDefinition) -> Result<()> {
        let name = qualified(&remote.schema, &remote.name);
        if self.local_type(remote).is_none() {
            create_schema(self.sql, self.transaction, &remote.schema)?;
            match remote.domain().map(|domain| &domain.value) {
                Some(value) => {
                    self.run(format!(
                        "CREATE DOMAIN {name} AS {}",
                        type_name(value.ty, value.typmod, value.domain)
                    ))?;
                    self.copy_domain(remote)?;
                }
                None => self.run(format!("CREATE TYPE {name} AS ENUM ()"))?,
            }
        }
        remote.labels().map_or(Ok(()), |labels| self.add_labels(remote, labels))
    }

    fn add_labels(&mut self, remote: &TypeDefinition, labels: &Labels) -> Result<()> {
        let name = qualified(&remote.schema, &remote.name);
        let local = self.local_type(remote).and_then(|it| it.labels().cloned()).unwrap_or_default();
        let is_known = |text: &str| local.position(text).is_some();
        for (place, label) in labels.0.iter().enumerate().filter(|(_, it)| !is_known(&it.text)) {
            let next =
                labels.0[place..].iter().find(|it| !local.0.is_empty() && is_known(&it.text));
            let before =
                next.map(|it| format!(" BEFORE {}", quote_literal(&it.text))).unwrap_or_default();
            self.run(format!(
                "ALTER TYPE {name} ADD VALUE {}{before}",
                quote_literal(&label.text)
            ))?;
        }
        Ok(())
    }

    /// Writes a domain's constraints and default straight into the catalog, as those of a table are.
    fn copy_domain(&mut self, remote: &TypeDefinition) -> Result<()> {
        let id = self.local_type(remote).map(|local| local.id);
        let locked =
            id.map(|id| self.transaction.lock_object(id, LockMode::AccessExclusive)).transpose()?;
        let (Some(Object::Type(mut local)), Some(wanted)) = (locked.flatten(), remote.domain())
        else {
            return Ok(());
        };
        let TypeKind::Domain(domain) = &mut Arc::make_mut(&mut local).kind else { return Ok(()) };
        let default = wanted
            .value
            .default
            .clone()
            .filter(|it| matches!(it, wakeline_catalog::ColumnDefault::Expression(_)));
        domain.value = Column {
            not_null: wanted.value.not_null,
            default,
            default_uses: Vec::new(),
            ..domain.value.clone()
        };
        domain.checks.clear();
        for check in &wanted.checks {
            let columns = vec![(0, domain.value.name.clone())];
            let condition = Formula { uses: Vec::new(), columns, ..check.condition.clone() };
            domain.checks.push(Check {
                id: self.transaction.new_id()?,
                condition,
                ..check.clone()
            });
        }
        self.transaction.alter(Object::Type(local))
    }

    /// Repeats a change to a type that exists here. One that local objects use is not dropped.
    pub fn change_type(
        &mut self,
        old: &TypeDefinition,
        new: Option<&TypeDefinition>,
    ) -> Result<()> {
        let Some(local) = self.local_type(old) else { return Ok(()) };
        let name = qualified(&old.schema, &old.name);
        let Some(new) = new else {
            let users = self
                .transaction
                .catalog(|it| it.dependents_of(wakeline_catalog::Address::whole(local.id)));
            return if users.is_empty() { self.run(format!("DROP TYPE {name}")) } else { Ok(()) };
        };
        for (from, to) in
            old.labels().zip(new.labels()).into_iter().flat_map(|(a, b)| renamed_labels(a, b))
        {
            if local
                .labels()
                .is_some_and(|it| it.position(from).is_some() && it.position(to).is_none())
            {
                self.run(format!(
                    "ALTER TYPE {name} RENAME VALUE {} TO {}",
                    quote_literal(from),
                    quote_literal(to)
                ))?;
            }
        }
        if self.local_type(new).is_none() {
            self.move_to("TYPE", [&old.schema, &old.name], [&new.schema, &new.name])?;
        }
        self.provide_type(new)?;
        if old.kind == new.kind { Ok(()) } else { self.copy_domain(new) }
    }
}

fn renamed_labels<'a>(
    old: &'a Labels,
    new: &'a Labels,
) -> impl Iterator<Item = (&'a str, &'a str)> {
    let pairs = old.0.iter().zip(&new.0).filter(|(a, b)| a.id == b.id && a.text != b.text);
    pairs.map(|(a, b)| (&*a.text, &*b.text))
}
