//! The messages of the extended query protocol. Their answers wait in the queue for a Sync or a
//! Flush, so a pipeline costs one system call each way.

use std::borrow::Cow;

use wakeline_sql::{Format, Progress, Session};
use wakeline_types::{Error, Oid, Result};
use wakeline_value::{TextEncoding, Type};

use crate::port::{Fields, violation};
use crate::results::Results;

/// What a Describe or a Close is about.
enum Subject<'a> {
    Statement(Cow<'a, str>),
    Portal(Cow<'a, str>),
}

pub(crate) fn parse(session: &mut Session, results: &mut Results, body: &[u8]) -> Result<()> {
    let mut fields = Fields::new(body);
    let encoding = results.port.encoding();
    let name = fields.text(encoding)?;
    let text = fields.text(encoding)?;
    let types = fields.list(|fields| parameter_type(session, Oid(fields.u32()?)))?;
    fields.end()?;
    session.prepare(&name, &text, &types)?;
    results.port.outbox.parse_complete();
    Ok(())
}

pub(crate) fn bind(session: &mut Session, results: &mut Results, body: &[u8]) -> Result<()> {
    let mut fields = Fields::new(body);
    let encoding = results.port.encoding();
    let portal = fields.text(encoding)?;
    let statement = fields.text(encoding)?;
    let format = |fields: &mut Fields| Format::from_code(fields.u16()?);
    let formats = fields.list(format)?;
    let values = fields.list(Fields::value)?;
    let result_formats = fields.list(format)?;
    fields.end()?;
    let formats = Format::spread(&formats, values.len(), "parameter")?;
    let arguments: Vec<_> = formats.into_iter().zip(values).collect();
    session.bind(&portal, &statement, &arguments, &result_formats)?;
    results.port.outbox.bind_complete();
    Ok(())
}

pub(crate) fn describe(session: &mut Session, results: &mut Results, body: &[u8]) -> Result<()> {
    let subject = subject(body, results.port.encoding())?;
    let outbox = &mut results.port.outbox;
    match subject {
        Subject::Statement(name) => {
            let prepared = session.prepared(&name)?;
            outbox.parameter_description(&prepared.parameter_types);
            outbox.result_description(prepared.columns.as_deref(), &[])
        }
        Subject::Portal(name) => {
            let portal = session.portal(&name)?;
            outbox.result_description(portal.columns.as_deref(), &portal.formats)
        }
    }
}

pub(crate) fn execute(session: &mut Session, results: &mut Results, body: &[u8]) -> Result<()> {
    let mut fields = Fields::new(body);
    let name = fields.text(results.port.encoding())?;
    let limit = fields.u32()? as i32;
    fields.end()?;
    let portal = session.portal(&name)?;
    let columns = portal.columns.iter().flatten().zip(&portal.formats);
    columns.clone().try_for_each(|(column, format)| column.require_format(*format))?;
    results.binary =
        columns.map(|(column, format)| (*format == Format::Binary).then_some(column.ty)).collect();
    let limit = u64::try_from(limit).ok().filter(|limit| *limit > 0);
    if session.execute(&portal, limit, results)? == Progress::Suspended {
        results.port.outbox.portal_suspended();
    }
    Ok(())
}

/// Closing a statement or a portal that does not exist is not an error.
pub(crate) fn close(session: &mut Session, results: &mut Results, body: &[u8]) -> Result<()> {
    match subject(body, results.port.encoding())? {
        Subject::Statement(name) => session.close_prepared(&name),
        Subject::Portal(name) => session.close_portal(&name),
    }
    results.port.outbox.close_complete();
    Ok(())
}

fn subject(body: &[u8], encoding: TextEncoding) -> Result<Subject<'_>> {
    let mut fields = Fields::new(body);
    let kind = fields.u8()?;
    let name = fields.text(encoding)?;
    fields.end()?;
    match kind {
        b'S' => Ok(Subject::Statement(name)),
        b'P' => Ok(Subject::Portal(name)),
        _ => Err(violation(format!("invalid message subtype {kind}"))),
    }
}

fn parameter_type(session: &Session, oid: Oid) -> Result<Type> {
    match oid {
        Oid(0) => Ok(Type::Unknown),
        _ => {
            session.value_type(oid).filter(|ty| !matches!(ty, Type::Any | Type::Record)).ok_or_else(
                || Error::unsupported(format_args!("a parameter of the type with OID {oid}")),
            )
        }
    }
}
