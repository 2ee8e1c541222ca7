//! Enums and domains.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{LabelRank, Type, UserType, Value};

use crate::{Check, Column, Handle, Object, View};

/// The distance between the ranks of labels that are added at an end of their enum. It leaves room
/// for 16 labels to be put one after another into the same gap.
const RANK_STEP: i32 = 1 << 16;
pub const LABELS_MAX: usize = 30_000;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeDefinition {
    /// The next id is that of the type's array type.
    pub id: Oid,
    pub database: Oid,
    pub schema: String,
    pub name: String,
    pub owner: Oid,
    pub kind: TypeKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TypeKind {
    Enum(Labels),
    Domain(Box<Domain>),
}

/// The labels of an enum, in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labels(pub Vec<Label>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub id: Oid,
    pub rank: LabelRank,
    pub text: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Domain {
    /// The base type, the default and `NOT NULL`, as those of a column that the checks call `value`.
    pub value: Column,
    /// Sorted by name, which is also the order in which they are tested.
    pub checks: Vec<Check>,
}

impl Domain {
    /// The name of the `NOT NULL` constraint, if the domain has one, given the domain's own.
    pub fn not_null_name(&self, name: &str) -> Option<String> {
        let derived = || crate::derived_name(&[name], "not_null");
        self.value.not_null.then(|| self.value.not_null_name.clone().unwrap_or_else(derived))
    }
}

impl Label {
    pub fn value(&self) -> Value {
        Value::Label(self.rank, self.text.clone())
    }

    /// `pg_enum.enumsortorder`.
    pub fn sort_order(&self) -> f32 {
        self.rank.0 as f32 / RANK_STEP as f32
    }
}

impl Labels {
    pub fn position(&self, text: &str) -> Option<usize> {
        self.0.iter().position(|label| *label.text == *text)
    }

    /// Adds a label at `place`. Returns whether the other labels got new ranks to make room for it,
    /// which stored values must then be given too.
    pub fn insert(&mut self, place: usize, id: Oid, text: &str) -> bool {
        let rank_at = |place: Option<usize>| Some(self.0.get(place?)?.rank.0);
        let free = match (rank_at(place.checked_sub(1)), rank_at(Some(place))) {
            (None, None) => Some(RANK_STEP),
            (Some(before), None) => before.checked_add(RANK_STEP),
            (None, Some(after)) => after.checked_sub(RANK_STEP),
            (Some(before), Some(after)) => {
                Some(before.midpoint(after)).filter(|middle| before < *middle && *middle < after)
            }
        };
        self.0.insert(place, Label { id, rank: LabelRank(free.unwrap_or(0)), text: text.into() });
        if free.is_none() {
            for (label, number) in self.0.iter_mut().zip(1..) {
                label.rank = LabelRank(number * RANK_STEP);
            }
        }
        free.is_none()
    }
}

impl TypeDefinition {
    pub fn reference(&self) -> UserType {
        UserType::new(self.id, &self.schema, &self.name)
    }

    pub fn labels(&self) -> Option<&Labels> {
        if let TypeKind::Enum(labels) = &self.kind { Some(labels) } else { None }
    }

    pub fn domain(&self) -> Option<&Domain> {
        if let TypeKind::Domain(domain) = &self.kind { Some(domain) } else { None }
    }

    /// The type of its values.
    pub fn value_type(&self) -> Type {
        self.domain().map_or_else(|| Type::Enum(self.reference()), |domain| domain.value.ty)
    }

    /// Turns the text that [`Value::parse`] read for this enum, or for its array, into its values.
    pub fn resolve(&self, parsed: Value) -> Result<Value> {
        match parsed {
            Value::Array(texts) => texts.map(|text| self.resolve(text.clone())).map(Value::Array),
            Value::Text(text) => {
                let mut labels = self.labels().into_iter().flat_map(|labels| &labels.0);
                labels.find(|label| label.text == text).map(Label::value).ok_or_else(|| {
                    let name = self.reference().sql_name();
                    let message = format!("invalid input value for enum {name}: \"{text}\"");
                    Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
                })
            }
            other => Ok(other),
        }
    }
}

impl View<'_> {
    pub fn type_named(
        &self,
        database: Oid,
        schema: &str,
        name: &str,
    ) -> Option<Arc<TypeDefinition>> {
        let handle = Handle::Type { database, schema: schema.to_owned(), name: name.to_owned() };
        self.find(handle)?.into_type()
    }

    pub fn type_definition(&self, ty: UserType) -> Result<Arc<TypeDefinition>> {
        self.object(ty.id).and_then(Object::into_type).ok_or_else(|| {
            let message = format!("type \"{}\" does not exist", ty.name());
            Error::new(SqlState::UNDEFINED_OBJECT, message)
        })
    }

    /// The domain of `column`, then the domain that that is based on, and so on.
    pub fn domains_of(&self, column: &Column) -> Result<Vec<Arc<TypeDefinition>>> {
        let mut domains = Vec::new();
        let mut next = column.domain;
        while let Some(domain) = next {
            let definition = self.type_definition(domain)?;
            next = definition.domain().and_then(|it| it.value.domain);
            domains.push(definition);
        }
        Ok(domains)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_keep_their_order_and_are_renumbered_only_when_a_gap_is_used_up() {
        let mut labels = Labels::default();
        assert!(!labels.insert(0, Oid(1), "last") && !labels.insert(0, Oid(2), "first"));
        let renumbered: Vec<_> =
            (0..40).filter(|number| labels.insert(1, Oid(3), &number.to_string())).collect();
        assert_eq!(renumbered, [16, 33]);
        assert!(labels.0.is_sorted_by(|a, b| a.rank < b.rank));
        assert_eq!((labels.position("first"), labels.position("last")), (Some(0), Some(41)));
    }
}
