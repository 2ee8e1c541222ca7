//! The queries of a survey, for PostgreSQL 15 to 18 and for Wakeline.
//!
//! Names and defaults are printed with `public` on the search path, as a consumer's own session would
//! print them. Those queries give every operator and function its exact types, so that nothing in
//! that schema can stand in for one.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;

use wakeline_catalog::{Actions, MAX_COLUMNS, SourceLabel, SourceType, shown_type_id};
use wakeline_pgclient::{Row, malformed};
use wakeline_types::checksum::crc32c;
use wakeline_types::{Lsn, Oid, Result};
use wakeline_value::Typmod;

use super::publishing::{Class, Classes, ListedTable, Listings};
use super::{Slot, SourceColumn, SourceKey, SourcePublication, SourceTable, SourceTypes};
use crate::client::{Client, quote_literal};
use crate::message::IdentityKind;
use crate::publisher::{FIRST_WITH_GENERATED_COLUMNS, FirstValue, elements, list};

/// PostgreSQL never publishes a table with a lower id than this.
const FIRST_USER_ID: u32 = 16_384;

pub(super) struct Queries<'a> {
    client: &'a mut Client,
    is_wakeline: bool,
    sends_generated: bool,
}

fn id_in(row: &Row, column: usize) -> Result<Oid> {
    row.parse(column).map(Oid)
}

/// The id in a column where zero or null stands for none.
fn optional_id(row: &Row, column: usize) -> Option<Oid> {
    id_in(row, column).ok().filter(|id| id.0 != 0)
}

fn id_array(ids: impl IntoIterator<Item = impl Display>) -> String {
    let ids: Vec<_> = ids.into_iter().map(|id| id.to_string()).collect();
    format!("ANY ('{{{}}}'::oid[])", ids.join(","))
}

/// Reads an `int2vector` of column numbers.
fn numbers(text: &str) -> Result<Vec<usize>> {
    let each = text.trim_matches(['{', '}']).split([' ', ',']).filter(|it| !it.is_empty());
    each.map(|it| it.parse().map_err(|_| malformed("an invalid list of columns"))).collect()
}

impl Queries<'_> {
    pub fn new(client: &mut Client) -> Queries<'_> {
        let sends_generated = client.major_version() >= FIRST_WITH_GENERATED_COLUMNS;
        Queries { is_wakeline: client.is_wakeline(), sends_generated, client }
    }

    /// Wakeline's catalog rows have no `xmin`.
    fn xmin(&self, table: &str) -> String {
        if self.is_wakeline { "0".to_owned() } else { format!("{table}.xmin") }
    }

    fn printing(&mut self, query: &str) -> Result<Vec<Row>> {
        self.client.query(&format!(
            "SET LOCAL search_path = public; {query}; SET LOCAL search_path = pg_catalog"
        ))
    }

    pub fn snapshot(&mut self) -> Result<String> {
        self.client.value("SELECT pg_current_snapshot()")
    }

    /// The end of the log, and the oldest that `slot` keeps.
    pub fn positions(&mut self, slot: Option<&str>) -> Result<(Lsn, Option<Lsn>)> {
        let row = self.client.query_row(&format!(
            "SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() \
               ELSE pg_current_wal_flush_lsn() END, \
             (SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = {})",
            quote_literal(slot.unwrap_or_default())
        ))?;
        Ok((row.parse(0)?, row.parse(1).ok()))
    }

    pub fn publications(&mut self, names: &[String]) -> Result<Vec<SourcePublication>> {
        let generated = if self.sends_generated { "pubgencols = 's'" } else { "false" };
        let xmin = self.xmin("p");
        let rows = self.client.query(&format!(
            "SELECT oid, pubname, {xmin}, puballtables, pubinsert, pubupdate, pubdelete, pubtruncate, \
               pubviaroot, {generated} \
             FROM pg_publication p WHERE pubname IN ({}) ORDER BY oid",
            list(names, quote_literal)
        ))?;
        let publication = |row: &Row| {
            let [insert, update, delete, truncate] = [4, 5, 6, 7].map(|column| row.is_true(column));
            Ok(SourcePublication {
                id: id_in(row, 0)?,
                name: row.parse(1)?,
                xmin: row.parse(2)?,
                is_for_all_tables: row.is_true(3),
                actions: Actions { insert, update, delete, truncate },
                via_partition_root: row.is_true(8),
                generated_columns: row.is_true(9),
            })
        };
        rows.iter().map(publication).collect()
    }

    pub fn listings(&mut self, publications: &[SourcePublication]) -> Result<Listings> {
        let mut listings = Listings { is_complete: self.is_wakeline, ..Listings::default() };
        let ids = id_array(publications.iter().map(|publication| publication.id));
        let of_tables = match self.is_wakeline {
            // Its function takes no lock, and only that knows the tables of a relay's publication.
            true => format!(
                "SELECT t.pubid, t.relid, coalesce(r.oid, 0), 0, r.prattrs, t.qual \
                 FROM pg_publication p, pg_get_publication_tables(p.pubname::text) t \
                   LEFT JOIN pg_publication_rel r ON r.prpubid = t.pubid AND r.prrelid = t.relid \
                 WHERE p.oid = {ids}"
            ),
            false => format!(
                "SELECT prpubid, prrelid, oid, xmin, prattrs, pg_get_expr(prqual, prrelid) \
                 FROM pg_publication_rel WHERE prpubid = {ids}"
            ),
        };
        for row in self.client.query(&of_tables)? {
            let filter = row.get(5).map(str::to_owned);
            let (id, columns) = (row.parse(2)?, row.get(4).map(numbers).transpose()?);
            // With no `xmin`, the filter's text must reveal a change to it.
            let of_filter = || crc32c(filter.as_deref().unwrap_or_default().as_bytes());
            let xmin = if self.is_wakeline { of_filter() } else { row.parse(3)? };
            let listed = ListedTable { id, xmin, columns, filter };
            listings.tables.insert((id_in(&row, 0)?, id_in(&row, 1)?), listed);
        }
        let of_schemas = format!(
            "SELECT pnpubid, pnnspid, oid FROM pg_publication_namespace WHERE pnpubid = {ids}"
        );
        for row in self.client.query(&of_schemas)? {
            listings.schemas.insert((id_in(&row, 0)?, id_in(&row, 1)?), row.parse(2)?);
        }
        Ok(listings)
    }

    pub fn classes(&mut self) -> Result<Classes> {
        let moved_by = match self.is_wakeline {
            true => "0",
            false => {
                "(SELECT d.xmin FROM pg_depend d WHERE d.classid = 'pg_class'::regclass \
                  AND d.objid = c.oid AND d.refclassid = 'pg_namespace'::regclass LIMIT 1)"
            }
        };
        let attached_by = self.xmin("i");
        let rows = self.client.query(&format!(
            "SELECT c.oid, n.oid, n.nspname, c.relname, c.relkind = 'p', c.relreplident, \
               c.relfilenode, c.relnatts, c.reltuples, i.inhparent, {attached_by}, {moved_by} \
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
               LEFT JOIN pg_inherits i ON i.inhrelid = c.oid AND c.relispartition \
             WHERE c.relkind IN ('r', 'p') AND c.relpersistence = 'p' AND c.oid >= {FIRST_USER_ID}"
        ))?;
        let class = |row: &Row| {
            let class = Class {
                schema_id: id_in(row, 1)?,
                schema: row.parse(2)?,
                name: row.parse(3)?,
                is_partitioned: row.is_true(4),
                identity: IdentityKind::from_letter(row.parse(5)?),
                file: row.parse(6)?,
                column_count: row.parse::<usize>(7)?.min(MAX_COLUMNS),
                expected_rows: row
                    .parse(8)
                    .ok()
                    .filter(|rows| *rows > 0.0)
                    .map(|rows: f64| rows as u64),
                parent: optional_id(row, 9).zip(row.parse(10).ok()),
                moved_by: row.parse(11).unwrap_or_default(),
            };
            Ok((id_in(row, 0)?, class))
        };
        rows.iter().map(class).collect()
    }

    /// Gives the tables their columns and keys. Returns where publications disagree on the columns.
    pub fn add_details(&mut self, tables: &mut BTreeMap<Oid, SourceTable>) -> Result<Vec<String>> {
        let ids = id_array(tables.keys());
        let first_values = self.first_values(tables)?;
        // With no table named, a default is printed without a lock.
        let of_default = if self.is_wakeline { "d.adrelid" } else { "0::oid" };
        let rows = self.printing(&format!(
            "SELECT a.attrelid, a.attnum, a.attname, a.atttypid, a.atttypmod, \
               format_type(a.atttypid, a.atttypmod), a.attnotnull, a.attgenerated, \
               CASE WHEN a.attgenerated = ''::\"char\" THEN pg_get_expr(d.adbin, {of_default}) END, \
               a.attcollation \
             FROM pg_attribute a \
               LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum \
             WHERE a.attrelid = {ids} AND a.attnum > 0::int2 AND NOT a.attisdropped"
        ))?;
        let byte_collations = self.byte_collations()?;
        let mut disagreeing = BTreeMap::new();
        for row in &rows {
            let (id, number, name): (_, usize, String) =
                (id_in(row, 0)?, row.parse(1)?, row.parse(2)?);
            let Some(table) = tables.get_mut(&id) else { continue };
            let generated = row.get(7).unwrap_or_default();
            let mut is_sent = table.places.iter().map(|place| match &place.listed {
                Some(listed) => {
                    listed.contains(&number) && (generated.is_empty() || self.sends_generated)
                }
                None => generated.is_empty() || generated == "s" && place.generated_columns,
            });
            let is_published = is_sent.next().unwrap_or(generated.is_empty());
            if is_sent.any(|other| other != is_published) {
                disagreeing.insert(id, table.name.clone());
            }
            let mut values = table.leaves.iter().map(|leaf| {
                first_values.get(&(*leaf, name.clone())).unwrap_or(&FirstValue::Known(None))
            });
            let first = values.next().unwrap_or(&FirstValue::Known(None));
            let column = SourceColumn {
                ty: id_in(row, 3)?,
                typmod: Typmod(row.parse(4)?),
                declared: row.parse(5)?,
                not_null: row.is_true(6),
                default: row.get(8).map(str::to_owned),
                first_value: if values.all(|other| other == first) {
                    first.clone()
                } else {
                    FirstValue::Unknown
                },
                sorts_by_bytes: optional_id(row, 9).is_none_or(|id| byte_collations.contains(&id)),
                name,
            };
            if let Some(slot) = table.columns.get_mut(number.wrapping_sub(1)) {
                *slot = if is_published { Slot::Published(column) } else { Slot::Unpublished };
            }
        }
        self.add_keys(tables, &ids)?;
        let explain = |name| {
            format!(
                "The publications send different columns of \"{name}\". Give them the same list."
            )
        };
        Ok(disagreeing.into_values().map(explain).collect())
    }

    /// The ids of the collations under which text compares, and has a case, as it does here.
    fn byte_collations(&mut self) -> Result<Vec<Oid>> {
        let rows = self.client.query(
            "SELECT oid FROM pg_collation WHERE collname IN ('C', 'POSIX', 'ucs_basic') \
               OR collname = 'default' AND EXISTS (SELECT FROM pg_database \
                 WHERE datname = current_database() AND datlocprovider <> 'i' \
                   AND datcollate IN ('C', 'POSIX', 'C.UTF-8', 'C.utf8'))",
        )?;
        rows.iter().map(|row| id_in(row, 0)).collect()
    }

    /// By table and column, the value in the rows that are older than the column. A partitioned table
    /// keeps those with its partitions.
    fn first_values(
        &mut self,
        tables: &BTreeMap<Oid, SourceTable>,
    ) -> Result<HashMap<(Oid, String), FirstValue>> {
        let rows = self.client.query(&format!(
            "SELECT attrelid, attname, attmissingval FROM pg_attribute \
             WHERE attrelid = {} AND atthasmissing AND NOT attisdropped",
            id_array(tables.values().flat_map(|table| &table.leaves))
        ))?;
        let entry = |row: &Row| {
            // A type whose arrays have another delimiter does not read as one element.
            let value = match elements(row.get(2).unwrap_or_default()).as_deref() {
                Ok([only]) => FirstValue::Known(only.clone()),
                _ => FirstValue::Unknown,
            };
            Ok(((id_in(row, 0)?, row.parse(1)?), value))
        };
        rows.iter().map(entry).collect()
    }

    fn add_keys(&mut self, tables: &mut BTreeMap<Oid, SourceTable>, ids: &str) -> Result<()> {
        let rows = self.client.query(&format!(
            "SELECT i.indrelid, c.relname, i.indkey, i.indnkeyatts, i.indisprimary, \
               i.indisreplident, i.indimmediate \
             FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid \
             WHERE i.indrelid = {ids} AND (i.indisprimary OR i.indisreplident) AND i.indisvalid \
             ORDER BY c.oid"
        ))?;
        for row in &rows {
            let columns = numbers(row.get(2).unwrap_or_default())?.into_iter().take(row.parse(3)?);
            let key = SourceKey {
                name: row.parse(1)?,
                positions: columns.map(|number| number.wrapping_sub(1)).collect(),
                is_primary: row.is_true(4),
                is_identity: row.is_true(5),
                is_deferrable: !row.is_true(6),
            };
            tables.entry(id_in(row, 0)?).and_modify(|table| table.keys.push(key));
        }
        Ok(())
    }

    /// The built-in types, and all that the columns of `tables` are made of.
    pub fn types(&mut self, tables: &BTreeMap<Oid, SourceTable>) -> Result<SourceTypes> {
        let mut found = SourceTypes::default();
        let columns = tables.values().flat_map(SourceTable::published_columns);
        let mut wanted = found.lacking(columns.map(|(_, column)| shown_type_id(column.ty)));
        let mut built_in = "t.oid < 10000::oid OR";
        loop {
            let condition = format!(
                "{built_in} t.oid = {}",
                id_array(wanted.iter().map(|id| shown_type_id(*id)))
            );
            built_in = "";
            let level = self.type_rows(&condition)?;
            let parts: Vec<_> = level.iter().flat_map(SourceTypes::parts_of).collect();
            found.extend(level);
            let asked = std::mem::replace(&mut wanted, found.lacking(parts));
            if wanted.is_empty() || wanted == asked {
                return Ok(found);
            }
        }
    }

    fn type_rows(&mut self, condition: &str) -> Result<Vec<SourceType>> {
        let rows = self.printing(&format!(
            "SELECT t.oid, n.nspname, t.typname, format_type(t.oid, NULL::int4), t.typtype, \
               t.typcategory, t.typlen, t.typdelim, t.typnotnull, t.typelem, t.typarray, \
               t.typbasetype, t.typtypmod, t.typrelid \
             FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace WHERE {condition}"
        ))?;
        let mut types = BTreeMap::new();
        let mut composites = HashMap::new();
        for row in &rows {
            let other = |column| optional_id(row, column).map(shown_type_id);
            let ty = SourceType {
                id: shown_type_id(id_in(row, 0)?),
                schema: row.parse(1)?,
                name: row.parse(2)?,
                sql_name: row.parse(3)?,
                kind: row.parse(4)?,
                category: row.parse(5)?,
                length: row.parse(6)?,
                delimiter: row.parse(7)?,
                not_null: row.is_true(8),
                element: other(9),
                array: other(10),
                base: other(11).zip(row.parse(12).ok().map(Typmod)),
                labels: Vec::new(),
                fields: Vec::new(),
            };
            let id = id_in(row, 0)?;
            composites.extend(
                optional_id(row, 13).filter(|_| !ty.is_built_in()).map(|class| (class, id)),
            );
            types.insert(id, ty);
        }
        self.add_labels(&mut types)?;
        self.add_subtypes(&mut types)?;
        if !composites.is_empty() {
            let query = format!(
                "SELECT attrelid, attnum, atttypid FROM pg_attribute \
                 WHERE attrelid = {} AND attnum > 0 AND NOT attisdropped ORDER BY attnum",
                id_array(composites.keys())
            );
            for row in self.client.query(&query)? {
                let field = (row.parse(1)?, shown_type_id(id_in(&row, 2)?));
                let owner = composites.get(&id_in(&row, 0)?).and_then(|id| types.get_mut(id));
                owner.into_iter().for_each(|ty| ty.fields.push(field));
            }
        }
        Ok(types.into_values().collect())
    }

    /// Gives users' ranges and multiranges their subtypes, whose labels or fields may change.
    fn add_subtypes(&mut self, types: &mut BTreeMap<Oid, SourceType>) -> Result<()> {
        let is_range = |ty: &SourceType| matches!(ty.kind, 'r' | 'm') && !ty.is_built_in();
        if self.is_wakeline || !types.values().any(is_range) {
            return Ok(());
        }
        for row in self.client.query("SELECT rngsubtype, rngtypid, rngmultitypid FROM pg_range")? {
            let field = (0, shown_type_id(id_in(&row, 0)?));
            for id in [id_in(&row, 1)?, id_in(&row, 2)?] {
                let range = types.get_mut(&id).filter(|ty| is_range(ty));
                range.into_iter().for_each(|ty| ty.fields.push(field));
            }
        }
        Ok(())
    }

    fn add_labels(&mut self, types: &mut BTreeMap<Oid, SourceType>) -> Result<()> {
        let enums: Vec<_> =
            types.iter().filter(|(_, ty)| ty.kind == SourceType::ENUM).map(|(id, _)| *id).collect();
        if enums.is_empty() {
            return Ok(());
        }
        let query = format!(
            "SELECT enumtypid, oid, enumlabel, enumsortorder, {} FROM pg_enum e \
             WHERE enumtypid = {}",
            self.xmin("e"),
            id_array(enums)
        );
        let mut rows = self.client.query(&query)?;
        // A new label may have a lower id than an old one, but was written by a later transaction.
        rows.sort_by_key(|row| (row.parse::<u32>(4).ok(), row.parse::<u32>(1).ok()));
        for row in &rows {
            let id = shown_type_id(id_in(row, 1)?);
            let label =
                SourceLabel { id, text: row.parse(2)?, order: row.parse(3)?, xmin: row.parse(4)? };
            types.entry(id_in(row, 0)?).and_modify(|ty| ty.labels.push(label));
        }
        Ok(())
    }
}
