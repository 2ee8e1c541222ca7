//! Prints a result set in the layouts that psql's users know.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;
use wakeline_pgclient::Column;
use wakeline_value::Type;

/// The types whose columns are aligned to the right: integers, floats, numeric, oid and xids.
const NUMERIC_TYPE_OIDS: &[u32] = &[20, 21, 23, 26, 28, 700, 701, 1700, 5069];
const TAB_WIDTH: usize = 8;

#[derive(Clone, Copy)]
pub struct Layout {
    pub aligned: bool,
    /// Whether to print column names and the row count.
    pub headings: bool,
}

pub struct Table {
    layout: Layout,
    columns: Vec<Column>,
    /// Alignment needs every row before it can print one.
    held: Vec<Vec<Cell>>,
    row_count: u64,
}

/// The printable lines of one value.
type Cell = Vec<String>;

#[derive(Clone, Copy, PartialEq)]
enum Alignment {
    Left,
    Centre,
    Right,
}

/// A column that is aligned to the left, for a table that a command makes itself.
pub fn text_column(name: &str) -> Column {
    Column { name: name.to_owned(), type_oid: Type::Text.oid().0 }
}

/// A column that is aligned to the right.
pub fn number_column(name: &str) -> Column {
    Column { name: name.to_owned(), type_oid: Type::Numeric.oid().0 }
}

impl Table {
    pub fn begin(columns: Vec<Column>, layout: Layout, out: &mut impl Write) -> io::Result<Table> {
        if layout.headings && !layout.aligned {
            let names: Vec<_> = columns.iter().map(|column| column.name.as_str()).collect();
            writeln!(out, "{}", names.join("|"))?;
        }
        Ok(Table { layout, columns, held: Vec::new(), row_count: 0 })
    }

    pub fn add(&mut self, row: Vec<Option<String>>, out: &mut impl Write) -> io::Result<()> {
        self.row_count += 1;
        let values = row.iter().map(|value| value.as_deref().unwrap_or_default());
        if !self.layout.aligned {
            return writeln!(out, "{}", values.collect::<Vec<_>>().join("|"));
        }
        self.held.push(values.map(cell).collect());
        Ok(())
    }

    pub fn end(self, out: &mut impl Write) -> io::Result<()> {
        if self.layout.aligned {
            self.print_aligned(out)?;
        }
        if self.layout.headings {
            let plural = if self.row_count == 1 { "" } else { "s" };
            writeln!(out, "({} row{plural})", self.row_count)?;
        }
        if self.layout.aligned { writeln!(out) } else { Ok(()) }
    }

    fn print_aligned(&self, out: &mut impl Write) -> io::Result<()> {
        let names: Vec<Cell> = self.columns.iter().map(|column| cell(&column.name)).collect();
        let mut widths = vec![0; names.len()];
        for row in self.held.iter().chain([&names]) {
            for (widest, cell) in widths.iter_mut().zip(row) {
                *widest = cell.iter().map(|line| width(line)).fold(*widest, usize::max);
            }
        }
        if self.layout.headings {
            let centred: Vec<_> = widths.iter().map(|width| (*width, Alignment::Centre)).collect();
            print_row(&names, &centred, out)?;
            let rules: Vec<_> = widths.iter().map(|width| "-".repeat(*width)).collect();
            writeln!(out, "-{}-", rules.join("-+-"))?;
        }
        let alignments = self.columns.iter().map(|column| {
            let numeric = NUMERIC_TYPE_OIDS.contains(&column.type_oid);
            if numeric { Alignment::Right } else { Alignment::Left }
        });
        let formats: Vec<_> = widths.into_iter().zip(alignments).collect();
        self.held.iter().try_for_each(|row| print_row(row, &formats, out))
    }
}

/// A `+` after a line says that its value goes on below.
fn print_row(row: &[Cell], formats: &[(usize, Alignment)], out: &mut impl Write) -> io::Result<()> {
    for line in 0..row.iter().map(Vec::len).max().unwrap_or(0) {
        for (index, (cell, &(column_width, alignment))) in row.iter().zip(formats).enumerate() {
            let text = cell.get(line).map_or("", String::as_str);
            let is_last = index + 1 == row.len();
            let goes_on = line + 1 < cell.len();
            let slack = column_width - width(text);
            let before = match alignment {
                Alignment::Left => 0,
                Alignment::Centre => slack / 2,
                Alignment::Right => slack,
            };
            write!(out, " {}{text}", " ".repeat(before))?;
            if !is_last || goes_on || alignment == Alignment::Centre {
                write!(out, "{}{}", " ".repeat(slack - before), if goes_on { '+' } else { ' ' })?;
            }
            out.write_all(if is_last { b"\n" } else { b"|" })?;
        }
    }
    Ok(())
}

/// Spells out control characters, so that stored text cannot command the terminal.
fn cell(value: &str) -> Cell {
    let printable = |line: &str| {
        let mut shown = String::new();
        for character in line.chars() {
            match character {
                '\t' => shown.push_str(&" ".repeat(TAB_WIDTH - width(&shown) % TAB_WIDTH)),
                '\r' => shown.push_str("\\r"),
                _ if character.is_control() => shown += &format!("\\x{:02X}", character as u32),
                _ => shown.push(character),
            }
        }
        shown
    };
    value.split('\n').map(printable).collect()
}

/// The columns that `text` takes on a terminal.
pub fn width(text: &str) -> usize {
    text.width()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(aligned: bool, headings: bool) -> String {
        let columns = [("id", 23), ("text", 25), ("z", 25)]
            .map(|(name, type_oid)| Column { name: name.into(), type_oid });
        let mut out = Vec::new();
        let mut table =
            Table::begin(columns.into(), Layout { aligned, headings }, &mut out).unwrap();
        for row in [[Some("1"), Some("two\nlines"), None], [Some("22"), Some("日本"), Some("\x1b")]]
        {
            table.add(row.map(|value| value.map(str::to_owned)).into(), &mut out).unwrap();
        }
        table.end(&mut out).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn columns_line_up_whatever_they_hold() {
        let expected = [
            " id | text  |  z   ",
            "----+-------+------",
            "  1 | two  +| ",
            "    | lines | ",
            " 22 | 日本  | \\x1B",
            "(2 rows)",
            "",
        ];
        assert_eq!(printed(true, true).lines().collect::<Vec<_>>(), expected);
    }

    #[test]
    fn unaligned_values_are_untouched() {
        assert_eq!(printed(false, false), "1|two\nlines|\n22|日本|\x1b\n");
    }
}
