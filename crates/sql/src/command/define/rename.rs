//! `RENAME`, `SET SCHEMA` and `OWNER TO`, for every kind of object.
//!
//! Stored text names what it uses. So before a name changes, the text of each user is printed again
//! with the name that is to come.

use std::collections::BTreeMap;
use std::sync::Arc;

use wakeline_catalog::{
    Check, Column, ColumnDefault, Object, PUBLIC_ID, Part, Privileges, Schema, Table, TypeKind,
    is_temporary,
};
use wakeline_engine::{LockMode, undefined_schema};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::UserType;

use super::alter::require_no_column;
use super::lookup::{self, Found, position_in, relation_exists};
use super::{constraints, fail, schemas, skip_or_fail, views};
use crate::access::Need;
use crate::ast::{Name, ObjectChange, ObjectKind, Objects, QualifiedName, RoleName};
use crate::bind::{RowExpression, domain_table, spell_default, spell_query, undefined_table};
use crate::command::grants::edit_default_privileges;
use crate::command::secured::Secured;
use crate::command::{databases, ownership};
use crate::context::Context;
use crate::print::{Renaming, Spelling};
use crate::syntax;

type ById = BTreeMap<Oid, Object>;

pub fn alter(
    context: &mut Context,
    kind: ObjectKind,
    name: &QualifiedName,
    if_exists: bool,
    change: &ObjectChange,
) -> Result<()> {
    let only = || vec![name.name.clone()];
    match (kind, change) {
        (ObjectKind::Database, ObjectChange::Owner(role)) => {
            return ownership::transfer(context, &Objects::Databases(only()), role);
        }
        (ObjectKind::Schema, ObjectChange::Owner(role)) => {
            return ownership::transfer(context, &Objects::Schemas(only()), role);
        }
        (ObjectKind::Database, ObjectChange::Rename(to)) => {
            return databases::rename(context, &name.name, to);
        }
        (ObjectKind::Schema, ObjectChange::Rename(to)) => {
            return rename_schema(context, &name.name, to);
        }
        _ => {}
    }
    let Some(mut found) =
        lookup::open(context, kind, name, LockMode::AccessExclusive, Need::Ownership)?
    else {
        let is_type = matches!(kind, ObjectKind::Type | ObjectKind::Domain);
        let missing =
            if is_type { lookup::missing(kind, name) } else { undefined_table("relation", name) };
        return skip_or_fail(context, if_exists, missing);
    };
    // As in PostgreSQL, these two statements rename any relation.
    if !matches!(kind, ObjectKind::Table | ObjectKind::Index) {
        found = found.require_kind(kind, name)?;
    }
    let Found { object, part } = found;
    let schema = object.schema().unwrap_or_default();
    match (change, part) {
        (ObjectChange::Rename(to), _) if *to == name.name && !matches!(object, Object::Type(_)) => {
            Err(relation_exists(to))
        }
        (ObjectChange::Rename(to), Part::Index(_)) => {
            let Object::Table(mut table) = object else { return Ok(()) };
            constraints::rename(Arc::make_mut(&mut table), part, to);
            context.transaction()?.alter(Object::Table(table))
        }
        (_, Part::Index(_)) => fail(
            SqlState::WRONG_OBJECT_TYPE,
            format!("\"{name}\" is an index, and follows its table"),
        ),
        (ObjectChange::Rename(to), _) => move_object(context, &object, schema, to),
        (ObjectChange::SetSchema(to), _) => set_schema(context, &object, to),
        (ObjectChange::RenameColumn { column, to }, _) => {
            rename_column(context, object, column, to)
        }
        (ObjectChange::Owner(role), _) => give(context, object, role),
    }
}

fn give(context: &Context, mut object: Object, role: &RoleName) -> Result<()> {
    match &mut object {
        Object::Table(table) => ownership::give_table(context, Arc::make_mut(table), role)?,
        Object::Type(ty) => {
            let owner = ownership::new_owner(context, role)?;
            ownership::require_may_own_in(context, owner, &ty.schema)?;
            Arc::make_mut(ty).owner = owner;
        }
        _ => return Secured::all_of(object).try_for_each(|it| ownership::give(context, it, role)),
    }
    context.transaction()?.alter(object)
}

fn set_schema(context: &Context, object: &Object, to: &str) -> Result<()> {
    if is_temporary(to) || object.schema().is_some_and(is_temporary) {
        return fail(
            SqlState::FEATURE_NOT_SUPPORTED,
            "cannot move objects into or out of temporary schemas",
        );
    }
    let referrers = context.catalog(|catalog| catalog.referrers(object.id()));
    if referrers
        .iter()
        .flat_map(Object::columns)
        .any(|column| column.owned_sequence == Some(object.id()))
    {
        return fail(
            SqlState::FEATURE_NOT_SUPPORTED,
            "cannot move an owned sequence into another schema",
        );
    }
    move_object(context, object, to, object.name())?;
    for id in object.columns().iter().filter_map(|column| column.owned_sequence) {
        let sequence = context.transaction()?.lock_object(id, LockMode::AccessExclusive)?;
        sequence
            .iter()
            .try_for_each(|sequence| move_object(context, sequence, to, sequence.name()))?;
    }
    Ok(())
}

fn move_object(context: &Context, object: &Object, schema: &str, name: &str) -> Result<()> {
    context.require_on_schema(context.current_user(), schema, Privileges::CREATE)?;
    rename_all(
        context,
        std::slice::from_ref(object),
        Renaming::Object { id: object.id(), schema, name },
        || Ok(()),
    )
}

/// Applies `renaming` to locked objects and to their users. `prepare` runs just before they are stored.
fn rename_all(
    context: &Context,
    objects: &[Object],
    renaming: Renaming,
    prepare: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let ids: Vec<_> = objects.iter().map(Object::id).collect();
    let mut changed = restated_users(context, &ids, Spelling::after(renaming))?;
    for object in objects {
        let entry = changed.entry(object.id()).or_insert_with(|| object.clone());
        let names =
            renaming.apply(object.id(), [object.schema().unwrap_or_default(), object.name()]);
        if let Object::Table(table) = entry
            && table.name != names[1]
        {
            Arc::make_mut(table).keep_not_null_names(|_| true);
        }
        entry
            .names_mut()
            .into_iter()
            .flatten()
            .zip(names)
            .for_each(|(own, new)| new.clone_into(own));
    }
    let renamed = |ty: UserType| {
        let [schema, name] = renaming.apply(ty.id, [ty.schema(), ty.name()]);
        UserType::new(ty.id, schema, name)
    };
    changed.values_mut().for_each(|object| object.map_user_types(renamed));
    prepare()?;
    store(context, changed)
}

fn store(context: &Context, changed: ById) -> Result<()> {
    let transaction = context.transaction()?;
    // Types come first, since a subscriber has to know a type's new name before a table uses it.
    let mut changed: Vec<_> = changed.into_values().collect();
    changed.sort_by_key(|object| !matches!(object, Object::Type(_)));
    changed.iter().try_for_each(|object| transaction.alter(object.clone()))?;
    changed
        .into_iter()
        .filter_map(Object::into_view)
        .try_for_each(|view| views::require_readable(context, &view))
}

fn rename_column(context: &Context, mut object: Object, column: &Name, to: &str) -> Result<()> {
    let position = position_in(&object, column)?;
    require_no_column(&object, to)?;
    let renaming = Renaming::Column { relation: object.id(), position, name: to };
    let mut changed = ById::new();
    let transaction = context.transaction()?;
    for reader in
        context.catalog(|it| it.referrers(object.id())).into_iter().filter_map(Object::into_view)
    {
        let locked = transaction.lock_object(reader.id, LockMode::AccessExclusive)?;
        changed.extend(
            locked
                .map(|it| restated(context, it, Spelling::after(renaming)))
                .transpose()?
                .map(|it| (reader.id, it)),
        );
    }
    match &mut object {
        Object::Table(table) => {
            let table = Arc::make_mut(table);
            table.keep_not_null_names(|place| place == position);
            to.clone_into(&mut table.columns[position].name);
        }
        Object::View(view) => {
            to.clone_into(&mut Arc::make_mut(view).columns[position].name);
            object = restated(context, object, Spelling::STORED)?;
        }
        _ => {}
    }
    changed.insert(object.id(), object);
    store(context, changed)
}

fn rename_schema(context: &Context, from: &str, to: &str) -> Result<()> {
    let id = schemas::lock_owned(context, from)?.ok_or_else(|| undefined_schema(from))?;
    context.require_on_database(context.current_user(), Privileges::CREATE)?;
    schemas::require_free(context, to)??;
    let transaction = context.transaction()?;
    let mut contents = Vec::new();
    for object in schemas::contents(context, from) {
        contents.extend(transaction.lock_object(object.id(), LockMode::AccessExclusive)?);
    }
    let protection = Secured::schema(context, from)?.protection;
    let schema = |id| {
        let (database, name) = (transaction.database(), to.to_owned());
        Object::Schema(Arc::new(Schema {
            id,
            database,
            name,
            owner: protection.owner,
            acl: protection.acl.clone(),
        }))
    };
    rename_all(context, &contents, Renaming::Schema { from, to }, || {
        if id != PUBLIC_ID {
            return transaction.alter(schema(id));
        }
        let publications = crate::dictionary::Dictionary::of(context)?.publications();
        if publications.iter().flat_map(|it| &it.schemas).any(|it| it.schema == PUBLIC_ID) {
            return Err(Error::unsupported(
                "renaming the schema public while a publication lists it",
            ));
        }
        schemas::remove_first_public(context)?;
        transaction.create(schema(transaction.new_id()?))
    })?;
    edit_default_privileges(context, |all| {
        let of_schema = all.iter_mut().filter_map(|it| it.schema.as_mut()).filter(|it| *it == from);
        of_schema.for_each(|name| to.clone_into(name));
        Ok(())
    })
}

/// Locks the objects whose definitions use any of `ids`, directly or through a domain.
pub fn users_of(context: &Context, ids: &[Oid], mode: LockMode) -> Result<ById> {
    let transaction = context.transaction()?;
    let (mut users, mut waiting) = (ById::new(), ids.to_vec());
    while let Some(id) = waiting.pop() {
        for user in context.catalog(|catalog| catalog.referrers(id)) {
            if users.contains_key(&user.id()) || !names(&user, id) {
                continue;
            }
            waiting.extend(matches!(user, Object::Type(_)).then_some(user.id()));
            users.extend(
                transaction.lock_object(user.id(), mode)?.map(|locked| (locked.id(), locked)),
            );
        }
    }
    Ok(users)
}

/// Whether the definition of `user` may hold the name of the object `id`. A foreign key does not.
fn names(user: &Object, id: Oid) -> bool {
    let is_key = |part| match (user, part) {
        (Object::Table(table), Part::Constraint(key)) => {
            table.foreign_keys.iter().any(|it| it.id == key)
        }
        _ => false,
    };
    user.dependencies()
        .iter()
        .any(|edge| edge.referenced.object == id && !is_key(edge.dependent.part))
}

/// The [users](users_of) of `ids`, with their stored text in the given spelling.
pub fn restated_users(context: &Context, ids: &[Oid], spelling: Spelling) -> Result<ById> {
    let users = users_of(context, ids, LockMode::AccessExclusive)?.into_iter();
    users.map(|(id, user)| Ok((id, restated(context, user, spelling)?))).collect()
}

fn restated(context: &Context, mut object: Object, spelling: Spelling) -> Result<Object> {
    let restate_checks = |shape: &Table, checks: &mut [Check]| {
        checks.iter_mut().try_for_each(|Check { condition, .. }| {
            RowExpression::check(shape)
                .respelt(context, condition, spelling)
                .map(|new| *condition = new)
        })
    };
    match &mut object {
        Object::View(view) => {
            let names: Vec<_> = view.columns.iter().map(|column| column.name.clone()).collect();
            let query = syntax::parse_query(&view.query)?;
            Arc::make_mut(view).query = spell_query(context, &query, &names, spelling)?.text;
        }
        Object::Type(ty) => {
            if let TypeKind::Domain(domain) = &mut Arc::make_mut(ty).kind {
                restate_checks(&domain_table(&domain.value), &mut domain.checks)?;
                restate_default(context, &mut domain.value, spelling)?;
            }
        }
        Object::Table(shared) => {
            let (shape, table) = (shared.clone(), Arc::make_mut(shared));
            restate_checks(&shape, &mut table.checks)?;
            for column in &mut table.columns {
                restate_default(context, column, spelling)?;
                let reader = RowExpression::value_of(&shape, column);
                if let Some(generated) = &mut column.generated {
                    generated.formula = reader.respelt(context, &generated.formula, spelling)?;
                }
            }
            for computed in table.indexes.iter_mut().flat_map(|index| index.computed_mut()) {
                let reader = RowExpression {
                    wanted: computed.compiled.ty(),
                    ..RowExpression::index_key(&shape)
                };
                computed.formula = reader.respelt(context, &computed.formula, spelling)?;
            }
        }
        _ => {}
    }
    Ok(object)
}

fn restate_default(context: &Context, column: &mut Column, spelling: Spelling) -> Result<()> {
    if let Some(ColumnDefault::Expression(text)) =
        column.default.as_ref().filter(|_| !column.default_uses.is_empty())
    {
        let (text, _) = spell_default(context, column, &syntax::parse_expression(text)?, spelling)?;
        column.default = Some(ColumnDefault::Expression(text));
    }
    Ok(())
}
