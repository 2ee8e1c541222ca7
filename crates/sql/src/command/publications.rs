//! Creating and dropping publications.

use std::sync::Arc;

use wakeline_catalog::{Handle, Object, Publication, PublishedTable, SUPERUSER_ID};
use wakeline_engine::LockMode;
use wakeline_types::Result;

use super::define::skip_or_fail;
use crate::ast::QualifiedName;
use crate::bind::existing_table;
use crate::context::Context;
use crate::dictionary::undefined_object;

pub fn create(context: &Context, name: &str, tables: Option<&[QualifiedName]>) -> Result<()> {
    let transaction = context.transaction()?;
    let member = |name| {
        let table = existing_table(context, name, LockMode::ShareUpdateExclusive)?.id;
        Ok(Arc::new(PublishedTable {
            id: transaction.new_id()?,
            table,
            columns: None,
            filter: None,
        }))
    };
    let mut tables: Option<Vec<_>> =
        tables.map(|names| names.iter().map(member).collect::<Result<_>>()).transpose()?;
    tables.iter_mut().for_each(|tables| tables.sort_by_key(|member| member.table));
    let (id, database) = (transaction.new_id()?, transaction.database());
    let publication = Publication { tables, ..Publication::new(id, database, name, SUPERUSER_ID) };
    transaction.create(Object::Publication(Arc::new(publication)))
}

pub fn drop(context: &mut Context, names: &[String], if_exists: bool) -> Result<()> {
    let transaction = context.transaction()?;
    for name in names {
        let handle = Handle::Publication { database: transaction.database(), name: name.clone() };
        match transaction.lock_named(&handle, LockMode::AccessExclusive)? {
            Some(publication) => transaction.remove(&publication)?,
            None => skip_or_fail(context, if_exists, undefined_object("publication", name))?,
        }
    }
    Ok(())
}
