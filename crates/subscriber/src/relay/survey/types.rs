//! The source's types, and how a column of each is kept here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use wakeline_catalog::{Column, ForeignType, SourceType, shown_type_id};
use wakeline_types::Oid;
use wakeline_value::{Type, Typmod};

/// The keys are the ids under which the types are shown here.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SourceTypes(BTreeMap<Oid, SourceType>);

fn storable(id: Oid) -> Option<Type> {
    Type::from_oid(id).filter(|ty| ty.is_storable())
}

impl SourceTypes {
    pub fn extend(&mut self, types: impl IntoIterator<Item = SourceType>) {
        self.0.extend(types.into_iter().map(|ty| (ty.id, ty)));
    }

    pub(super) fn lacking(&self, ids: impl IntoIterator<Item = Oid>) -> BTreeSet<Oid> {
        ids.into_iter().filter(|id| !self.0.contains_key(id)).collect()
    }

    pub(super) fn parts_of(ty: &SourceType) -> impl Iterator<Item = Oid> + '_ {
        let fields = ty.fields.iter().map(|(_, id)| *id);
        fields.chain(ty.base.map(|(id, _)| id)).chain(ty.element).chain(ty.array)
    }

    /// Adds a type that is known only from a Type message, which names a domain by its base type.
    pub fn announce(&mut self, on_source: Oid, schema: &str, name: &str) {
        let id = shown_type_id(on_source);
        let mut ty = SourceType::named(id, schema, name);
        if let Some(base) =
            self.0.values().find(|it| it.is_built_in() && it.name == name && schema.is_empty())
        {
            (ty.kind, ty.base) = (SourceType::DOMAIN, Some((base.id, Typmod::NONE)));
        }
        self.0.entry(id).or_insert(ty);
    }

    fn foreign(&self, id: Oid, typmod: Typmod, declared: Option<&str>) -> ForeignType {
        let unknown = || SourceType::named(id, "", &format!("unknown_{id}"));
        let own = self.0.get(&id).cloned().unwrap_or_else(unknown);
        let mut parts: Vec<SourceType> = Vec::new();
        let mut unvisited: Vec<Oid> = SourceTypes::parts_of(&own).collect();
        while let Some(next) = unvisited.pop() {
            let is_new =
                |ty: &&SourceType| ty.id != id && parts.iter().all(|part| part.id != ty.id);
            if let Some(part) = self.0.get(&next).filter(is_new) {
                unvisited.extend(SourceTypes::parts_of(part).filter(|_| storable(next).is_none()));
                parts.push(part.clone());
            }
        }
        let declared = declared.unwrap_or(&own.sql_name).to_owned();
        ForeignType { own, parts, typmod, declared, has_binary_form: false }
    }

    /// The type here whose values have the same text and binary forms as those of `foreign`.
    fn equivalent(&self, foreign: &ForeignType) -> Option<(Type, Typmod)> {
        let (base, typmod) = foreign.base();
        match base.element.filter(|_| base.is_array()) {
            _ if let Some(ty) = storable(base.id) => Some((ty, typmod)),
            _ if base.kind == SourceType::ENUM => Some((Type::Text, Typmod::NONE)),
            Some(element) => {
                let element = self.foreign(element, Typmod::NONE, None);
                let is_nested = element.base().0.is_array();
                let (ty, _) = if is_nested { None } else { self.equivalent(&element) }?;
                Some((ty.array()?, Typmod::NONE))
            }
            None => None,
        }
    }

    /// A column of the source's type `ty`. It is kept as text if there is no equivalent of that type
    /// here, or if `as_text` says so.
    pub fn column(
        &self,
        name: &str,
        (ty, typmod, declared): (Oid, Typmod, Option<&str>),
        as_text: bool,
    ) -> Column {
        if let Some(ty) = storable(ty).filter(|_| !as_text) {
            return Column { typmod, ..Column::new(name, ty) };
        }
        let foreign = self.foreign(shown_type_id(ty), typmod, declared);
        let equivalent = self.equivalent(&foreign).filter(|_| !as_text);
        let (ty, typmod) = equivalent.unwrap_or((Type::Text, Typmod::NONE));
        let foreign =
            Some(Arc::new(ForeignType { has_binary_form: equivalent.is_some(), ..foreign }));
        Column { typmod, foreign, ..Column::new(name, ty) }
    }
}
