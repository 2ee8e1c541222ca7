//! The one graph of dependencies among objects and their parts, and what a `DROP` takes with it.
//!
//! The edges are not stored. Each object derives them from its own definition.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;

use crate::{Check, Column, ColumnDefault, Object, Table, TypeKind, View};

/// An object, or a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub object: Oid,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Whole,
    Column(usize),
    /// The default of the column at this position.
    Default(usize),
    /// In the graph, this also stands for the primary key or unique constraint that made the index.
    Index(Oid),
    Constraint(Oid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DependencyKind {
    /// The dependent is dropped only with `CASCADE`.
    Normal,
    /// The dependent is dropped without a word.
    Automatic,
    /// As `Automatic`, and the dependent cannot be dropped by itself.
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dependency {
    pub dependent: Address,
    pub referenced: Address,
    pub kind: DependencyKind,
}

impl Address {
    pub fn whole(object: Oid) -> Address {
        Address { object, part: Part::Whole }
    }

    /// Whether dropping this drops `other`, as a part of it.
    pub fn covers(self, other: Address) -> bool {
        self.object == other.object
            && match (self.part, other.part) {
                (Part::Whole, _) => true,
                (Part::Column(column), Part::Default(position)) => column == position,
                (ours, theirs) => ours == theirs,
            }
    }
}

/// Collects the edges of one object.
struct Edges {
    object: Oid,
    all: Vec<Dependency>,
}

impl Edges {
    fn add(
        &mut self,
        part: Part,
        kind: DependencyKind,
        referenced: impl IntoIterator<Item = Address>,
    ) {
        let dependent = Address { object: self.object, part };
        let edge = |referenced| Dependency { dependent, referenced, kind };
        self.all.extend(referenced.into_iter().map(edge));
    }

    fn add_uses(&mut self, part: Part, uses: &[Address]) {
        self.add(part, DependencyKind::Normal, uses.iter().copied());
    }

    fn add_type(&mut self, part: Part, column: &Column) {
        let ty = column.user_type();
        self.add(part, DependencyKind::Normal, ty.map(|ty| Address::whole(ty.id)));
    }

    fn add_default(&mut self, position: usize, column: &Column) {
        let part = Part::Default(position);
        self.add_uses(part, &column.default_uses);
        if let (Some(ColumnDefault::Sequence(id)), None) = (&column.default, column.identity) {
            self.add_uses(part, &[Address::whole(*id)]);
        }
    }

    fn add_checks(&mut self, checks: &[Check]) {
        for check in checks {
            self.add_uses(Part::Constraint(check.id), &check.condition.uses);
        }
    }

    fn add_table(&mut self, table: &Table) {
        use DependencyKind::{Automatic, Internal, Normal};
        let column_of = |object| move |position| Address { object, part: Part::Column(position) };
        let own = column_of(table.id);
        for (position, column) in table.live_columns() {
            let part = Part::Column(position);
            self.add_type(part, column);
            self.add_default(position, column);
            if let Some(generated) = &column.generated {
                self.add(part, Normal, generated.formula.positions().map(own));
                self.add_uses(part, &generated.formula.uses);
            }
            self.all.extend(column.owned_sequence.map(|sequence| Dependency {
                dependent: Address::whole(sequence),
                referenced: own(position),
                kind: if column.identity.is_some() { Internal } else { Automatic },
            }));
        }
        for index in table.all_indexes() {
            self.add(Part::Index(index.id), Automatic, index.mentioned().map(own));
            index.computed().for_each(|it| self.add_uses(Part::Index(index.id), &it.formula.uses));
        }
        self.add_checks(&table.checks);
        for check in &table.checks {
            self.add(Part::Constraint(check.id), Automatic, check.condition.positions().map(own));
        }
        for key in &table.foreign_keys {
            let part = Part::Constraint(key.id);
            self.add(part, Automatic, key.columns.iter().copied().map(own));
            self.add(part, Normal, key.parent_columns.iter().copied().map(column_of(key.parent)));
            self.add_uses(
                part,
                &[Address { object: key.parent, part: Part::Index(key.parent_index) }],
            );
        }
    }
}

impl Object {
    /// The edges that this object's definition makes. All but those of the sequences that it owns
    /// have it, or a part of it, as their dependent.
    pub fn dependencies(&self) -> Vec<Dependency> {
        let mut edges = Edges { object: self.id(), all: Vec::new() };
        match self {
            Object::Table(table) => edges.add_table(table),
            Object::View(view) => edges.add_uses(Part::Whole, &view.uses),
            Object::Type(ty) if let TypeKind::Domain(domain) = &ty.kind => {
                edges.add_type(Part::Whole, &domain.value);
                edges.add_default(0, &domain.value);
                edges.add_checks(&domain.checks);
            }
            _ => {}
        }
        edges.all
    }

    /// The other objects whose ids this one's definition holds.
    pub fn related(&self) -> Vec<Oid> {
        let mut related = match self {
            Object::Publication(publication) => publication.subjects().collect(),
            Object::Comment(comment) => vec![comment.subject.object],
            _ => {
                let ends = |edge: Dependency| [edge.referenced.object, edge.dependent.object];
                self.dependencies().into_iter().flat_map(ends).collect::<Vec<_>>()
            }
        };
        related.retain(|id| *id != self.id());
        related.sort_unstable();
        related.dedup();
        related
    }

    pub fn has(&self, part: Part) -> bool {
        match (self, part) {
            (_, Part::Whole) => true,
            (_, Part::Column(position) | Part::Default(position)) => {
                self.columns().get(position).is_some_and(|column| !column.dropped)
            }
            (Object::Table(table), Part::Index(id) | Part::Constraint(id)) => {
                table.part_ids().any(|each| each == id)
            }
            (Object::Type(ty), Part::Constraint(id)) => {
                ty.domain().is_some_and(|domain| domain.checks.iter().any(|check| check.id == id))
            }
            _ => false,
        }
    }
}

/// All that goes when some objects or parts are dropped.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct DropPlan {
    /// The targets and their dependents. None is a part of another.
    pub dropped: Vec<Address>,
    /// The edges to the dependents that go only with `CASCADE`.
    pub cascades: Vec<Dependency>,
}

impl View<'_> {
    /// The edges that end in `address` or in a part of it.
    pub fn dependents_of(&self, address: Address) -> Vec<Dependency> {
        let holders = self.object(address.object).into_iter().chain(self.referrers(address.object));
        let edges = holders.flat_map(|holder| holder.dependencies());
        edges.filter(|edge| address.covers(edge.referenced)).collect()
    }

    pub fn plan_drop(&self, targets: &[Address]) -> DropPlan {
        let mut reached: Vec<Address> = Vec::new();
        let mut seen = HashSet::new();
        reached.extend(targets.iter().filter(|target| seen.insert(**target)));
        let mut unasked: HashSet<Address> = seen.clone();
        let mut cascades = Vec::new();
        let mut next = 0;
        while let Some(address) = reached.get(next).copied() {
            next += 1;
            for edge in self.dependents_of(address) {
                match edge.kind {
                    DependencyKind::Normal => cascades.push(edge),
                    _ => _ = unasked.insert(edge.dependent),
                }
                reached.extend(seen.insert(edge.dependent).then_some(edge.dependent));
            }
        }
        let is_within = |address: &Address| {
            let column =
                if let Part::Default(at) = address.part { Some(Part::Column(at)) } else { None };
            let mut wholes =
                column.into_iter().chain([Part::Whole]).filter(|it| *it != address.part);
            wholes.any(|part| seen.contains(&Address { part, ..*address }))
        };
        reached.retain(|address| !is_within(address));
        // A dependent is listed once, and not at all if it would go anyway.
        cascades.retain(|edge| !is_within(&edge.dependent) && unasked.insert(edge.dependent));
        DropPlan { dropped: reached, cascades }
    }
}
