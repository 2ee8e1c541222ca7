//! `COPY` to and from the client, as text, CSV or binary. One row is in memory at a time.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod input;
mod options;
mod read;
mod write;

use wakeline_catalog::{Privileges, Table};
use wakeline_engine::LockMode;
use wakeline_expr::{Expr, ExprKind};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::set_width;

use self::input::Input;
use self::options::Options;
use self::read::Reader;
use self::write::Writer;
use crate::ast::{CopyDirection, CopyStatement, Name, OptionValue, QualifiedName};
use crate::bind;
use crate::command::{self, Outcome, with_snapshot};
use crate::context::Context;
use crate::execute::{self, Row, Rows};
use crate::output::{CopyLink, Format, ResultColumn};
use crate::plan::{Plan, Planner, Scan, Select};

/// The limit on one row of input. The largest storable row fits, even in hexadecimal.
const RECORD_BYTES_MAX: usize = 512 << 20;

const BINARY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";

/// A line that ends the data in the text format.
const END_MARKER: &[u8] = b"\\.";

/// The letters that stand for control characters after a backslash.
const CONTROL_ESCAPES: [(u8, u8); 6] =
    [(b'b', 8), (b't', b'\t'), (b'n', b'\n'), (b'v', 11), (b'f', 12), (b'r', b'\r')];

type OptionList = [(Name, OptionValue)];

/// Runs the `COPY`, and returns its command tag.
pub fn run(context: &mut Context, copy: &CopyStatement, link: &mut dyn CopyLink) -> Result<String> {
    let count = match &copy.direction {
        CopyDirection::IntoTable(table, names) => {
            copy_in(context, table, names, &copy.options, link)?
        }
        CopyDirection::OutOfTable(table, names) => {
            let table = with_snapshot(context, |context| bind::readable_table(context, table))?;
            let (places, columns) = columns_of(&table, names)?;
            let values = places.iter().map(|place| Expr::column(*place, table.columns[*place].ty));
            let values = values.collect();
            let scan = match table.mirror {
                Some(_) => bind::scan_mirror(context, table)?,
                None => Plan::Scan(Scan::whole(table).into()),
            };
            let query = Plan::Select(Select::projection(scan, values).into());
            let plan = Planner::new(context).query(query, columns.len())?;
            let rows = execute::start(context, plan)?;
            copy_out(context, rows, &columns, &copy.options, link)?
        }
        CopyDirection::OutOfQuery(query) => match command::start(context, query)? {
            Outcome { columns: Some(columns), rows: Some(rows), .. } => {
                copy_out(context, rows, &columns, &copy.options, link)?
            }
            _ => {
                let message = "COPY query must have a RETURNING clause";
                return Err(Error::new(SqlState::FEATURE_NOT_SUPPORTED, message));
            }
        },
    };
    Ok(format!("COPY {count}"))
}

/// The positions and descriptions of the named columns, or of all columns if `names` is empty.
fn columns_of(table: &Table, names: &[Name]) -> Result<(Vec<usize>, Vec<ResultColumn>)> {
    let mut places = Vec::new();
    for name in names {
        match table.column_named(&name.text) {
            None => return Err(bind::undefined_column(table, name)),
            Some((place, _)) if places.contains(&place) => {
                return Err(bind::duplicate_column(name));
            }
            Some((_, column)) if column.generated.is_some() => {
                let message = format!("column \"{}\" is a generated column", column.name);
                return Err(Error::new(SqlState::INVALID_COLUMN_REFERENCE, message)
                    .detail("Generated columns cannot be used in COPY."));
            }
            Some((place, _)) => places.push(place),
        }
    }
    if names.is_empty() {
        let given = table.live_columns().filter(|(_, column)| column.generated.is_none());
        places.extend(given.map(|(place, _)| place));
    }
    let columns = places.iter().map(|place| ResultColumn::stored(table, *place)).collect();
    Ok((places, columns))
}

fn copy_out(
    context: &mut Context,
    mut rows: Rows,
    columns: &[ResultColumn],
    written: &OptionList,
    link: &mut dyn CopyLink,
) -> Result<u64> {
    let options = Options::new(written, columns, false, context.style.encoding)?;
    columns.iter().try_for_each(|column| column.require_format(options.format()))?;
    let mut writer = Writer::begin(link, &options, columns)?;
    let mut row = Row::new();
    let mut count = 0;
    while rows.next(context, &mut row)? {
        writer.row(link, &row, &context.style)?;
        count += 1;
    }
    writer.end(link).map(|()| count)
}

fn copy_in(
    context: &mut Context,
    name: &QualifiedName,
    names: &[Name],
    written: &OptionList,
    link: &mut dyn CopyLink,
) -> Result<u64> {
    let table = with_snapshot(context, |context| {
        bind::usable_table(context, name, LockMode::RowExclusive, Privileges::INSERT)
    })?;
    context.transaction()?.require_writable("COPY FROM")?;
    let (places, columns) = columns_of(&table, names)?;
    let options = Options::new(written, &columns, true, context.style.encoding)?;
    let whole_row = bind::copied_row(context, &table, &places)?;
    let is_as_given = |(place, expr): (usize, &Expr)| expr.kind == ExprKind::Column(place);
    let is_as_given = whole_row.iter().enumerate().all(is_as_given);
    let writer = context.table_writer(table.clone())?;
    let transaction = context.transaction()?;

    link.begin_in(options.format(), columns.len())?;
    let mut reader = Reader::new(Input::new(link), &options, &columns);
    let mut given = Row::new();
    let mut row = Row::new();
    let mut count = 0;
    let (format, field_encoding) = (options.format(), reader.field_encoding());
    let mut faulty_column = None;
    let mut load_all = || {
        reader.begin()?;
        while reader.next()? {
            context.backend.check()?;
            set_width(&mut given, columns.len());
            for ((bytes, column), value) in reader.fields().zip(&columns).zip(&mut given) {
                let text = bytes.filter(|_| format == Format::Text);
                if !text.is_some_and(|text| value.set_plain(column.ty, text)) {
                    let read = context.read_value(column.ty, format, field_encoding, bytes);
                    *value = read.inspect_err(|_| faulty_column = Some(&column.name))?;
                }
            }
            match is_as_given {
                true => std::mem::swap(&mut given, &mut row),
                false => Expr::eval_all(&whole_row, &given, context, &mut row)?,
            }
            writer.insert(&transaction, context, &mut row)?;
            count += 1;
        }
        Ok(count)
    };
    load_all().map_err(|error: Error| {
        let column = faulty_column.map(|name| format!(", column {name}")).unwrap_or_default();
        error.context(format!("COPY {}, line {}{column}", table.name, reader.line_number))
    })
}
