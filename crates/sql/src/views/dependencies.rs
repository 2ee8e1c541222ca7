//! The catalogs that refer to objects of every kind: dependencies, comments and initial privileges.

use wakeline_catalog::{Acl, Address, Dependency, DependencyKind, Object, PUBLIC_ID, Part};
use wakeline_types::Oid;

use super::roles::acl;
use super::{Entry, class_id, number, oid, view};
use crate::dictionary::{Dictionary, INFORMATION_SCHEMA, PG_CATALOG, Relation, Rule, derived_id};

/// How PostgreSQL identifies an object: its catalog, its id there, and a column's number or 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassAddress {
    pub catalog: &'static str,
    pub id: Oid,
    pub number: i64,
}

fn whole(catalog: &'static str, id: Oid) -> ClassAddress {
    ClassAddress { catalog, id, number: 0 }
}

fn class_address(all: &Dictionary, Address { object: id, part }: Address) -> ClassAddress {
    let catalog = match all.context.catalog(|catalog| catalog.object(id)) {
        Some(Object::Type(_)) => "pg_type",
        Some(Object::Extension(_)) => "pg_extension",
        Some(Object::Database(_)) => "pg_database",
        Some(Object::Role(_)) => "pg_authid",
        Some(Object::Publication(_)) => "pg_publication",
        Some(Object::Subscription(_)) => "pg_subscription",
        Some(Object::Schema(_)) | None => "pg_namespace",
        Some(_) => "pg_class",
    };
    match part {
        Part::Default(place) if catalog == "pg_class" => whole("pg_attrdef", derived_id(id, place)),
        Part::Whole | Part::Default(_) => whole(catalog, id),
        Part::Column(place) => ClassAddress { catalog, id, number: number(place) },
        Part::Index(index) => whole("pg_class", index),
        Part::Constraint(constraint) => whole("pg_constraint", constraint),
    }
}

type Edge = (ClassAddress, ClassAddress, &'static str);

/// PostgreSQL makes the rule of a view, the constraint of an index and the default of a generated
/// column objects of their own, which hold the dependencies.
fn stated_edge(all: &Dictionary, holder: &Object, edge: Dependency) -> Edge {
    let as_constraint = |address: Address| match address.part {
        Part::Index(id) if all.constraint(id).is_some() => whole("pg_constraint", id),
        _ => class_address(all, address),
    };
    let is_own = edge.referenced.object == holder.id();
    let (dependent, referenced) = match (holder, edge.dependent.part) {
        (Object::View(view), _) => (whole("pg_rewrite", view.id), as_constraint(edge.referenced)),
        (_, Part::Column(place)) if is_own => (
            whole("pg_attrdef", derived_id(holder.id(), place)),
            class_address(all, edge.referenced),
        ),
        _ => (as_constraint(edge.dependent), class_address(all, edge.referenced)),
    };
    let kind = match edge.kind {
        DependencyKind::Normal => "n",
        DependencyKind::Automatic => "a",
        DependencyKind::Internal => "i",
    };
    (dependent, referenced, kind)
}

fn edges(all: &Dictionary) -> Vec<Edge> {
    let mut edges = Vec::new();
    for object in all.objects() {
        let address = |part| class_address(all, Address { object: object.id(), part });
        edges.extend(object.dependencies().into_iter().map(|edge| stated_edge(all, &object, edge)));
        let schema = object.schema().and_then(|name| all.schema_id(name));
        edges.extend(schema.map(|id| (address(Part::Whole), whole("pg_namespace", id), "n")));
        match &object {
            Object::View(view) => {
                edges.push((whole("pg_rewrite", view.id), address(Part::Whole), "i"))
            }
            Object::Type(ty) => {
                edges.push((whole("pg_type", ty.reference().array_id()), address(Part::Whole), "i"))
            }
            Object::Table(table) => {
                let with_default =
                    table.live_columns().filter(|(_, column)| column.identity.is_none());
                for (place, column) in
                    with_default.filter(|(_, it)| it.default.is_some() || it.generated.is_some())
                {
                    let kind = if column.generated.is_some() { "i" } else { "a" };
                    edges.push((address(Part::Default(place)), address(Part::Column(place)), kind));
                }
            }
            _ => {}
        }
    }
    for constraint in all.constraints() {
        let own = whole("pg_constraint", constraint.id);
        let column = |place| ClassAddress {
            number: number(place),
            ..whole("pg_class", constraint.table.id)
        };
        match (&constraint.rule, constraint.domain) {
            (_, Some(domain)) => edges.push((own, whole("pg_type", domain), "a")),
            (Rule::Key(_), _) => edges.push((whole("pg_class", constraint.id), own, "i")),
            (Rule::NotNull(place), _) => edges.push((own, column(*place), "a")),
            _ => {}
        }
    }
    edges.sort_unstable();
    edges.dedup();
    edges
}

pub const DEPENDENCIES: Entry = view!("pg_depend", |all| edges(all), |(dependent, referenced, kind)| {}
    classid oid = class_id(dependent.catalog),
    objid oid = oid(dependent.id),
    objsubid int4 = dependent.number,
    refclassid oid = class_id(referenced.catalog),
    refobjid oid = oid(referenced.id),
    refobjsubid int4 = referenced.number,
    deptype char = kind,
);

const PUBLIC_COMMENT: &str = "standard public schema";

/// The comments on the object `id` and on its parts. The id may be that of an index or a constraint.
pub fn comments_on(all: &Dictionary, id: Oid) -> Vec<(ClassAddress, String)> {
    let database = all.context.connection.database().unwrap_or_default();
    let holder = all.find(wakeline_catalog::Handle::Part(id)).map_or(id, |object| object.id());
    let stored = all.context.catalog(|catalog| catalog.comments_on(holder)).into_iter();
    let here = stored.filter(|it| it.database == database || it.database == it.subject.object);
    let mut comments: Vec<_> =
        here.map(|it| (class_address(all, it.subject), it.text.clone())).collect();
    if id == PUBLIC_ID
        && comments.is_empty()
        && all.context.catalog(|it| it.has_first_public(database))
    {
        comments.push((whole("pg_namespace", id), PUBLIC_COMMENT.to_owned()));
    }
    comments.retain(|(address, _)| address.id == id);
    comments
}

/// The comments on databases and roles, or else the others.
fn comments(all: &Dictionary, is_shared: bool) -> Vec<(ClassAddress, String)> {
    let stored = all
        .context
        .catalog(|catalog| catalog.objects())
        .into_iter()
        .filter_map(Object::into_comment);
    let wanted = stored.filter(|it| match it.database == it.subject.object {
        true => is_shared && all.context.catalog(|catalog| catalog.object(it.database)).is_some(),
        false => {
            !is_shared
                && it.subject.object != PUBLIC_ID
                && Some(it.database) == all.context.connection.database()
        }
    });
    let public = comments_on(all, PUBLIC_ID).into_iter().filter(|_| !is_shared);
    public.chain(wanted.map(|it| (class_address(all, it.subject), it.text.clone()))).collect()
}

pub const COMMENTS: Entry = view!("pg_description", |all| comments(all, false), |(subject, text)| {}
    objoid oid = oid(subject.id),
    classoid oid = class_id(subject.catalog),
    objsubid int4 = subject.number,
    description text = text,
);

pub const SHARED_COMMENTS: Entry = view!("pg_shdescription", |all| comments(all, true), |(subject, text)| {}
    objoid oid = oid(subject.id),
    classoid oid = class_id(subject.catalog),
    description text = text,
);

/// The privileges on the system's own objects. Listing them keeps them out of dumps.
fn initial_privileges(all: &Dictionary) -> Vec<(ClassAddress, Acl)> {
    let of_schema =
        |name| Some((whole("pg_namespace", all.schema_id(name)?), all.schema_protection(name).acl));
    let views = super::all()
        .iter()
        .map(|it| (whole("pg_class", it.id), Relation::System(it).protection().acl));
    [PG_CATALOG, INFORMATION_SCHEMA].into_iter().filter_map(of_schema).chain(views).collect()
}

pub const INITIAL_PRIVILEGES: Entry = view!("pg_init_privs", |all| initial_privileges(all), |(subject, list)| {}
    objoid oid = oid(subject.id),
    classoid oid = class_id(subject.catalog),
    objsubid int4 = 0_i64,
    privtype char = "i",
    initprivs _text = acl(all.context, &list),
);
