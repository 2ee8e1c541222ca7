//! Printing expressions and queries as PostgreSQL prints stored ones, with their casts spelt out.
//!
//! The printer walks a syntax tree, and takes types and names from the notes of binding it. The same
//! text, with every name qualified, is what the catalog stores.

mod calls;
mod expr;
mod query;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use wakeline_catalog::{Address, Column, Object, Table};
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Style, Type, Typmod, UserType, Value, quote_identifier};

use crate::bind::{ColumnReference, Notes};
use crate::context::Context;
use crate::dictionary::Dictionary;

/// The longest text of one definition. `BETWEEN` and `IN` repeat an operand, so nesting multiplies it.
const TEXT_BYTES_MAX: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Every operation is in parentheses.
    Plain,
    /// Parentheses appear only where precedence requires them.
    Pretty,
}

/// The precedence of a printed expression, from the loosest to the tightest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    /// `ANY` and `ALL`, which PostgreSQL encloses wherever they are an operand.
    Quantified,
    Or,
    And,
    Not,
    Operator,
    Sum,
    Product,
    Atom,
}

#[derive(Clone, Copy)]
pub struct Spelling<'a> {
    layout: Layout,
    /// Whether the text must mean the same whatever a reader's settings are.
    is_stored: bool,
    renaming: Option<Renaming<'a>>,
}

/// A change of name that is about to be made, and that the printed text must already have.
#[derive(Clone, Copy)]
pub enum Renaming<'a> {
    Object { id: Oid, schema: &'a str, name: &'a str },
    Schema { from: &'a str, to: &'a str },
    Column { relation: Oid, position: usize, name: &'a str },
    Label { ty: Oid, from: &'a str, to: &'a str },
}

impl<'a> Spelling<'a> {
    pub const STORED: Spelling<'a> =
        Spelling { layout: Layout::Plain, is_stored: true, renaming: None };

    /// For this session to read, with its search path and its styles.
    pub fn shown(layout: Layout) -> Self {
        Spelling { layout, is_stored: false, renaming: None }
    }

    pub fn after(renaming: Renaming<'a>) -> Self {
        Spelling { renaming: Some(renaming), ..Spelling::STORED }
    }
}

impl<'a> Renaming<'a> {
    /// The schema and the name that the object `id` will have.
    pub fn apply(self, id: Oid, names: [&'a str; 2]) -> [&'a str; 2] {
        match self {
            Renaming::Object { id: renamed, schema, name } if renamed == id => [schema, name],
            Renaming::Schema { from, to } if from == names[0] => [to, names[1]],
            _ => names,
        }
    }
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub struct Printer<'a> {
    context: &'a Context,
    dictionary: Dictionary<'a>,
    notes: Notes,
    spelling: Spelling<'a>,
    /// The style in which the tree's literals were written.
    written_style: &'a Style,
    /// The table whose row the expression reads. It need not be in the catalog.
    table: Option<&'a Table>,
    qualifies_columns: Cell<bool>,
    indent: Cell<usize>,
    uses: RefCell<BTreeSet<Address>>,
}

impl<'a> Printer<'a> {
    pub fn new(
        context: &'a Context,
        mut notes: Notes,
        spelling: Spelling<'a>,
        written_style: &'a Style,
    ) -> Result<Self> {
        Ok(Printer {
            context,
            dictionary: Dictionary::of(context)?,
            uses: RefCell::new(std::mem::take(&mut notes.uses)),
            notes,
            spelling,
            written_style,
            table: None,
            qualifies_columns: Cell::new(false),
            indent: Cell::new(0),
        })
    }

    pub fn over(self, table: &'a Table) -> Self {
        Printer { table: Some(table), ..self }
    }

    /// The objects, and the parts of objects, that the printed text names.
    pub fn into_uses(self) -> impl Iterator<Item = Address> + use<> {
        self.uses.into_inner().into_iter()
    }

    fn is_pretty(&self) -> bool {
        self.spelling.layout == Layout::Pretty
    }

    /// A line break, followed by the current indentation and `more`.
    fn line(&self, more: isize) -> String {
        format!("\n{}", " ".repeat(self.indent.get().saturating_add_signed(more)))
    }

    fn indented<T>(&self, more: usize, print: impl FnOnce() -> T) -> T {
        let outer = self.indent.replace(self.indent.get() + more);
        let printed = print();
        self.indent.set(outer);
        printed
    }

    /// The schema and the name that an object has, or is about to have. The text then uses it.
    fn names_of(&self, id: Oid) -> Result<[String; 2]> {
        let object = self.context.catalog(|catalog| catalog.object(id));
        let object: Object = object.ok_or_else(|| {
            Error::new(SqlState::UNDEFINED_OBJECT, format!("object {id} has been dropped"))
        })?;
        self.uses.borrow_mut().insert(Address::whole(id));
        let names = [object.schema().unwrap_or_default(), object.name()];
        Ok(self.spelling.renaming.map_or(names, |it| it.apply(id, names)).map(str::to_owned))
    }

    fn qualified(&self, [schema, name]: &[String; 2], is_visible: impl FnOnce() -> bool) -> String {
        match !self.spelling.is_stored && is_visible() {
            true => quote_identifier(name).into_owned(),
            false => format!("{}.{}", quote_identifier(schema), quote_identifier(name)),
        }
    }

    fn relation_name(&self, id: Oid) -> Result<String> {
        let is_visible =
            || self.dictionary.relation(id).is_some_and(|it| self.dictionary.is_visible(&it));
        Ok(self.qualified(&self.names_of(id)?, is_visible))
    }

    fn user_type_name(&self, ty: UserType) -> Result<String> {
        Ok(self.qualified(&self.names_of(ty.id)?, || self.dictionary.is_type_visible(ty)))
    }

    fn type_name(&self, ty: Type, typmod: Typmod) -> Result<String> {
        match ty {
            Type::Enum(labelled) => self.user_type_name(labelled),
            Type::EnumArray(labelled) => Ok(self.user_type_name(labelled)? + "[]"),
            _ => Ok(typmod.format(ty)),
        }
    }

    fn declared_type_name(&self, declared: &Column) -> Result<String> {
        let base = || self.type_name(declared.ty, declared.typmod);
        declared.domain.map_or_else(base, |domain| self.user_type_name(domain))
    }

    /// The name that a column has, or is about to have.
    fn column_name(&self, column: &ColumnReference) -> String {
        let Some((id, place)) = column.origin else { return column.name.clone() };
        match (self.spelling.renaming, self.table) {
            (Some(Renaming::Column { relation, position, name }), _)
                if (relation, position) == (id, place) =>
            {
                name.to_owned()
            }
            (_, Some(table)) if table.id == id => table.columns[place].name.clone(),
            _ => column.name.clone(),
        }
    }

    fn column(&self, column: &ColumnReference) -> String {
        let name = self.column_name(column);
        match column.table.as_deref() {
            // The table of a domain's value has no name.
            Some("") => "VALUE".to_owned(),
            Some(table) if self.qualifies_columns.get() => {
                format!("{}.{}", quote_identifier(table), quote_identifier(&name))
            }
            _ => quote_identifier(&name).into_owned(),
        }
    }

    /// The text of the value that the literal `text` has as a `ty`.
    fn literal_text(&self, text: &str, ty: Type) -> Result<String> {
        if ty == Type::Regclass && !text.starts_with(|first: char| first.is_ascii_digit()) {
            let relation = self.dictionary.existing_relation(text)?;
            return match self.context.catalog(|catalog| catalog.object(relation.id())) {
                Some(object) => self.relation_name(object.id()),
                None => Ok(relation.qualified_name()),
            };
        }
        if ty.is_oid_alias() {
            return Ok(text.to_owned());
        }
        let value = match (Value::parse(ty, text, self.written_style)?, self.spelling.renaming) {
            (value, Some(Renaming::Label { ty: id, from, to }))
                if ty.user_type().is_some_and(|it| it.id == id) =>
            {
                relabelled(&value, from, to)?
            }
            (value, _) => value,
        };
        Ok(match self.spelling.is_stored {
            true => value.to_text(&Style::default()),
            false => value.to_text(&self.context.style),
        })
    }
}

fn relabelled(parsed: &Value, from: &str, to: &str) -> Result<Value> {
    match parsed {
        Value::Array(all) => all.map(|each| relabelled(each, from, to)).map(Value::Array),
        Value::Text(text) if **text == *from => Ok(to.into()),
        other => Ok(other.clone()),
    }
}

fn check_length(text: &str) -> Result<()> {
    if text.len() <= TEXT_BYTES_MAX {
        return Ok(());
    }
    let message = format!("a definition can have at most {} MB of text", TEXT_BYTES_MAX >> 20);
    Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message))
}

fn joined<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    print: impl FnMut(T) -> Result<String>,
) -> Result<String> {
    Ok(items.into_iter().map(print).collect::<Result<Vec<_>>>()?.join(separator))
}
