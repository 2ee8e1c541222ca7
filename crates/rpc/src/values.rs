//! Stored rows and their tables as typed messages.

use wakeline_catalog::{Column, ColumnDefault, Table};
use wakeline_proto as proto;
use wakeline_proto::value::Kind;
use wakeline_types::Result;
use wakeline_value::row::Positions;
use wakeline_value::{Style, Type, Value, row};

pub(crate) fn shape_of(table: &Table, style: &Style) -> Result<proto::Table> {
    let describe = |(position, column): (usize, &Column)| {
        let backfill = column.missing.as_deref().map(|bytes| typed(column.ty, bytes, style));
        // As for a table of our own, a domain goes by its base type.
        let foreign = column.foreign.as_deref().map(|foreign| (foreign, foreign.base().0));
        let (type_oid, type_name, declared_type) = match foreign {
            Some((it, base)) if base.id == it.own.id => {
                (base.id, &*base.sql_name, it.declared.clone())
            }
            Some((_, base)) if base.id != column.ty.oid() => {
                (base.id, &*base.sql_name, base.sql_name.clone())
            }
            _ => (column.ty.oid(), column.ty.sql_name(), column.typmod.format(column.ty)),
        };
        Ok(proto::Column {
            name: column.name.clone(),
            type_oid: type_oid.0,
            type_name: type_name.to_owned(),
            identity: table.identifies(position),
            number: position as u32 + 1,
            declared_type,
            not_null: column.not_null,
            default_expression: match &column.default {
                Some(ColumnDefault::Expression(text) | ColumnDefault::Foreign(text)) => {
                    text.clone()
                }
                _ => String::new(),
            },
            serial: matches!(column.default, Some(ColumnDefault::Sequence(_))),
            backfill: backfill.transpose()?.map(|kind| proto::Value { kind: Some(kind) }),
        })
    };
    Ok(proto::Table {
        id: table.id.0,
        schema: table.schema.clone(),
        name: table.name.clone(),
        columns: table.live_columns().map(describe).collect::<Result<_>>()?,
        primary_key: table.key_columns().iter().map(|at| table.columns[*at].name.clone()).collect(),
    })
}

pub(crate) fn row_of(
    table: &Table,
    stored: &[u8],
    unchanged: Positions<'_>,
    style: &Style,
) -> Result<proto::Row> {
    let mut values = Vec::with_capacity(table.columns.len());
    for (position, field) in table.fields(stored)?.enumerate() {
        let (column, bytes) = field?;
        if !column.dropped {
            let kind = bytes.map(|bytes| typed(column.ty, bytes, style)).transpose()?;
            let kind = kind.or(unchanged.contains(position).then_some(Kind::Unchanged(true)));
            values.push(proto::Value { kind });
        }
    }
    Ok(proto::Row { values })
}

fn typed(ty: Type, bytes: &[u8], style: &Style) -> Result<Kind> {
    let text = || {
        let mut text = Vec::with_capacity(bytes.len());
        row::write_field_text(ty, bytes, style, &mut text)?;
        String::from_utf8(text)
            .map_err(|_| wakeline_types::Error::corrupt("a stored text is not UTF-8"))
    };
    Ok(match ty {
        Type::Bytea => Kind::Bytes(bytes.to_vec()),
        Type::Numeric | Type::Float4 | Type::Float8 => Kind::Numeric(text()?),
        Type::Bool | Type::Int2 | Type::Int4 | Type::Int8 => match row::decode_field(ty, bytes)? {
            Value::Int(integer) => Kind::Integer(integer),
            other => Kind::Bool(other == Value::Bool(true)),
        },
        _ => Kind::Text(text()?),
    })
}
