//! A plan as the lines of `EXPLAIN`: its operators, with their tables, keys and conditions.
//!
//! The description is made before the plan runs. It shares the plan's gauges, which it reads when it is
//! printed.

use std::rc::Rc;

use wakeline_expr::{Bindings, Expr, ExprKind, Nested};
use wakeline_value::Style;

use super::show::Names;
use super::{
    Access, Action, Change, CommonTable, Gauge, NextKey, Plan, Prefix, Producer, Scan, Search,
    SortKey, Subquery, Target,
};
use crate::ast::ExplainOptions;

/// Operators that are nested deeper than this are not shown.
const DEPTH_MAX: usize = 200;

/// The line of one operator, with the lines below it.
pub struct Explanation {
    title: String,
    estimated_rows: Option<f64>,
    gauge: Option<Rc<Gauge>>,
    /// The gauge of the rows that come to the operator's filter.
    unfiltered: Option<Rc<Gauge>>,
    index_conditions: Vec<String>,
    details: Vec<String>,
    inputs: Vec<Explanation>,
    /// The names of the columns of the operator's rows.
    columns: Vec<String>,
}

impl Explanation {
    pub fn of_query(plan: &Plan, style: &Style) -> Explanation {
        Explainer::new(style).plan(plan)
    }

    pub fn of_change(change: &Change, style: &Style) -> Explanation {
        Explainer::new(style).change(change)
    }

    fn new(title: impl Into<String>, inputs: Vec<Explanation>) -> Explanation {
        Explanation {
            title: title.into(),
            estimated_rows: None,
            gauge: None,
            unfiltered: None,
            index_conditions: Vec::new(),
            details: Vec::new(),
            columns: inputs.first().map(|it| it.columns.clone()).unwrap_or_default(),
            inputs,
        }
    }

    pub fn lines(&self, options: ExplainOptions) -> Vec<String> {
        let mut lines = Vec::new();
        self.print(options, 0, &mut lines);
        lines
    }

    fn print(&self, options: ExplainOptions, depth: usize, lines: &mut Vec<String>) {
        let mut line = match depth {
            0 => self.title.clone(),
            _ => format!("{}  ->  {}", "      ".repeat(depth - 1), self.title),
        };
        if let Some(rows) = self.estimated_rows.filter(|_| options.costs) {
            line += &format!("  (rows={:.0})", rows.max(1.0));
        }
        match self.gauge.as_deref() {
            Some(gauge) if gauge.loops.get() == 0 => line += " (never executed)",
            Some(Gauge { loops, rows, elapsed }) => {
                let milliseconds = elapsed.get().as_secs_f64() * 1000.0;
                let time =
                    if options.timing { format!("time={milliseconds:.3} ") } else { String::new() };
                line += &format!(" (actual {time}rows={} loops={})", rows.get(), loops.get());
            }
            None => {}
        }
        lines.push(line);
        let indent = "      ".repeat(depth);
        if !self.index_conditions.is_empty() {
            lines.push(format!("{indent}  Index Cond: {}", self.index_conditions.join(" AND ")));
        }
        lines.extend(self.details.iter().map(|detail| format!("{indent}  {detail}")));
        if let Some((before, after)) = self.unfiltered.as_ref().zip(self.gauge.as_ref())
            && let removed @ 1.. = before.rows.get().saturating_sub(after.rows.get())
        {
            lines.push(format!("{indent}  Rows Removed by Filter: {removed}"));
        }
        self.inputs.iter().for_each(|input| input.print(options, depth + 1, lines));
    }
}

struct Explainer<'a> {
    style: &'a Style,
    depth: usize,
    outer_rows: Vec<(Bindings, Vec<String>)>,
    /// The `WITH` queries that have been described, with their columns. Each is described once, however
    /// many operators read it.
    common_tables: Vec<(Rc<CommonTable>, Vec<String>)>,
    /// The same for subqueries.
    subqueries: Vec<Nested>,
}

impl<'a> Explainer<'a> {
    fn new(style: &'a Style) -> Explainer<'a> {
        Explainer {
            style,
            depth: 0,
            outer_rows: Vec::new(),
            common_tables: Vec::new(),
            subqueries: Vec::new(),
        }
    }

    fn names<'b>(&'b self, columns: &'b [String]) -> Names<'b> {
        Names { columns, outer_rows: &self.outer_rows, style: self.style }
    }

    fn over<const N: usize>(&mut self, title: &str, inputs: [&Plan; N]) -> Explanation {
        Explanation::new(title, inputs.map(|input| self.plan(input)).into())
    }

    fn plan(&mut self, plan: &Plan) -> Explanation {
        if self.depth == DEPTH_MAX {
            return Explanation::new("Nested too deeply to be shown", Vec::new());
        }
        self.depth += 1;
        let mut node = self.operator(plan);
        self.depth -= 1;
        node.estimated_rows = Some(plan.estimate().rows);
        node
    }

    fn operator(&mut self, plan: &Plan) -> Explanation {
        let leaf =
            |title: String, columns| Explanation { columns, ..Explanation::new(title, Vec::new()) };
        match plan {
            Plan::Select(_) | Plan::WrittenJoin(_) => self.over("Unplanned", []),
            Plan::Measured(input, gauge) => {
                let mut node = self.operator(input);
                let inner = node.gauge.replace(gauge.clone());
                if matches!(**input, Plan::Filter(..)) {
                    node.unfiltered = node.unfiltered.or(inner);
                }
                node
            }
            Plan::Values(rows) => {
                let title = if rows.len() == 1 { "Result" } else { "Values Scan" };
                let mut node =
                    leaf(title.into(), numbered("column", rows.first().map_or(0, Vec::len)));
                self.subqueries(&mut node, rows.iter().flatten());
                node
            }
            Plan::Scan(scan) => self.scan(scan),
            Plan::View(scan) => {
                let name = scan.view.name;
                let columns =
                    scan.view.columns.iter().map(|(column, _)| format!("{name}.{column}"));
                let kind = if scan.key.is_some() { "Lookup" } else { "Scan" };
                leaf(format!("View {kind} on {name}"), columns.collect())
            }
            Plan::Sequence(sequence) => {
                let columns = crate::views::SEQUENCE_COLUMNS.map(|(name, _)| name.to_owned());
                leaf(format!("Seq Scan on {}", sequence.name), columns.into())
            }
            Plan::Lock(lock) => {
                let mut node = self.over("LockRows", [&lock.input]);
                self.sort_keys(&mut node, &lock.order, |names, by| names.show(by));
                node
            }
            Plan::Join(join) => {
                let mut outer = self.plan(&join.outer);
                outer.columns.resize(join.outer_width, "?".into());
                self.join(outer, join.keeps_outer, &join.search)
            }
            Plan::CteScan(table) => {
                let (query, columns) = self.common_table(table);
                Explanation { columns, ..Explanation::new("CTE Scan", Vec::from_iter(query)) }
            }
            Plan::Hashed(rows) => self.over("Hash Lookup", [&rows.hashing.plan]),
            Plan::Recursion(both) => self.over("Recursive Union", [&both.first, &both.step]),
            Plan::Working(_) => self.over("WorkTable Scan", []),
            Plan::Complete(input, changes) => {
                let mut node = self.operator(input);
                node.inputs.extend(changes.iter().filter_map(|table| self.common_table(table).0));
                node
            }
            Plan::Append(sides) => self.over("Append", sides.each_ref()),
            Plan::Merge(sides, _) => self.over("Merge Append", sides.each_ref()),
            Plan::SetOp { sides, keeps_common: true, .. } => {
                self.over("Intersect", sides.each_ref())
            }
            Plan::SetOp { sides, .. } => self.over("Except", sides.each_ref()),
            Plan::Ordinality(input) => {
                let mut node = self.operator(input);
                node.columns.push("ordinality".into());
                node
            }
            Plan::Unique(input, _) => self.over("Unique", [&**input]),
            Plan::Distinct { input, .. } => self.over("HashAggregate", [&**input]),
            Plan::Filter(input, condition) => {
                let mut node = self.operator(input);
                self.condition(&mut node, "Filter", Some(condition));
                node
            }
            Plan::Guarded(input, guard) => {
                let mut node = self.over("Result", [&**input]);
                self.condition(&mut node, "One-Time Filter", Some(guard));
                node
            }
            Plan::Project(input, outputs) => {
                let mut node = self.operator(input);
                self.subqueries(&mut node, outputs);
                node.columns =
                    outputs.iter().map(|it| self.names(&node.columns).show(it)).collect();
                node
            }
            Plan::ProjectSet(input, calls) => {
                let mut node = self.over("ProjectSet", [&**input]);
                node.columns
                    .splice(..0, calls.iter().map(|it| it.function.signature.name.to_owned()));
                node
            }
            Plan::Windows { input, calls, .. } => {
                let mut node = self.over("WindowAgg", [&**input]);
                node.columns.splice(..0, numbered("window", calls.len()));
                node
            }
            Plan::Group { input, keys, aggregates, sorted_by } => {
                let title = match (keys.is_empty(), sorted_by.is_empty()) {
                    (true, _) => "Aggregate",
                    (false, true) => "HashAggregate",
                    (false, false) => "GroupAggregate",
                };
                let mut node = self.over(title, [&**input]);
                self.subqueries(
                    &mut node,
                    aggregates.iter().flat_map(|it| it.inputs()).chain(keys),
                );
                let names = self.names(&node.columns);
                node.details.extend(
                    (!keys.is_empty()).then(|| format!("Group Key: {}", names.list(keys, ", "))),
                );
                let results = aggregates.iter().map(|call| {
                    format!(
                        "{}({})",
                        call.function.signature.name,
                        names.list(&call.arguments, ", ")
                    )
                });
                node.columns = results.chain(keys.iter().map(|key| names.show(key))).collect();
                node
            }
            Plan::SortLimit { input, keys, presorted, limit_clause } => {
                let mut node = self.plan(input);
                if !keys.is_empty() {
                    let title = if *presorted > 0 { "Incremental Sort" } else { "Sort" };
                    node = Explanation::new(title, vec![node]);
                    let name = |names: Names, by: &usize| {
                        names.columns.get(*by).cloned().unwrap_or_default()
                    };
                    self.sort_keys(&mut node, keys, name);
                }
                if limit_clause.is_empty() { node } else { Explanation::new("Limit", vec![node]) }
            }
        }
    }

    fn sort_keys<By>(
        &self,
        node: &mut Explanation,
        keys: &[SortKey<By>],
        show: impl Fn(Names, &By) -> String,
    ) {
        let key = |key: &SortKey<By>| {
            show(self.names(&node.columns), &key.by) + if key.descending { " DESC" } else { "" }
        };
        let keys: Vec<_> = keys.iter().map(key).collect();
        node.details.extend((!keys.is_empty()).then(|| format!("Sort Key: {}", keys.join(", "))));
    }

    fn change(&mut self, change: &Change) -> Explanation {
        let (verb, input) = match &change.action {
            Action::Insert(source) => ("Insert", self.plan(source)),
            Action::Upsert(upsert) => ("Insert", self.plan(&upsert.source)),
            Action::Update { target, .. } => ("Update", self.target(target)),
            Action::Delete(target) => ("Delete", self.target(target)),
        };
        let mut node = Explanation::new(format!("{verb} on {}", change.table.name), vec![input]);
        if let Action::Update { assignments, .. } = &change.action {
            self.subqueries(&mut node, assignments.iter().map(|(_, value)| value));
        }
        node.inputs.extend(change.nested.iter().filter_map(|table| self.common_table(table).0));
        let returned = change.returning.iter().flat_map(|(columns, _)| columns);
        Explanation { columns: returned.map(|column| column.name.clone()).collect(), ..node }
    }

    fn target(&mut self, Target { scan, guard, filter, others, gauge }: &Target) -> Explanation {
        let mut node = Explanation { estimated_rows: Some(scan.passing_rows), ..self.scan(scan) };
        self.condition(&mut node, "One-Time Filter", guard.as_ref());
        self.condition(&mut node, "Filter", filter.as_ref());
        if let Some(search) = others {
            node = self.join(node, false, search);
        }
        Explanation { gauge: gauge.clone(), ..node }
    }

    fn scan(&mut self, scan: &Scan) -> Explanation {
        let table = &scan.table;
        let columns = table.columns.iter().map(|column| format!("{}.{}", table.name, column.name));
        let row_id = scan.has_row_ids.then(|| "ctid".to_owned());
        let columns: Vec<_> = columns.chain(row_id).collect();
        let describe = |access| self.access(scan, access, &columns);
        let node = match &scan.branches[..] {
            [] => describe(&scan.access),
            branches => {
                let inputs = branches.iter().map(|branch| describe(&branch.access)).collect();
                Explanation::new(format!("Index Union on {}", table.name), inputs)
            }
        };
        Explanation { columns, ..node }
    }

    fn access(&self, scan: &Scan, access: &Access, columns: &[String]) -> Explanation {
        let table = &scan.table;
        let key = match access.index {
            Some(place) => Some(&table.indexes[place].name),
            None if access.is_limited() || scan.order.backward => {
                table.primary_key.as_ref().map(|key| &key.name)
            }
            None => None,
        };
        let direction = if scan.order.backward { " Backward" } else { "" };
        let kind = if access.skip.is_some() { "Skip Scan" } else { "Scan" };
        let title = match key {
            Some(key) => format!("Index {kind}{direction} using {key} on {}", table.name),
            None => format!("Seq Scan on {}", table.name),
        };
        let index_conditions = self.key_conditions(access, &scan.keys(access.index), columns);
        Explanation { index_conditions, ..Explanation::new(title, Vec::new()) }
    }

    fn key_conditions(&self, access: &Access, keys: &[Expr], columns: &[String]) -> Vec<String> {
        let names = self.names(columns);
        let equality = |(key, prefix): (&Expr, &Prefix)| {
            let test = match prefix {
                Prefix::OneOf(values) | Prefix::Paired(values) => match &values[..] {
                    [value] => format!("= {}", names.show(value)),
                    _ => format!("IN ({})", names.list(values, ", ")),
                },
                Prefix::ElementOf(array) => format!("= ANY ({})", names.show(array)),
                Prefix::Null => "IS NULL".to_owned(),
            };
            format!("({} {test})", names.show(key))
        };
        let mut conditions: Vec<_> = keys.iter().zip(&access.prefixes).map(equality).collect();
        let rest = &keys[access.prefixes.len()..];
        match &access.next_key {
            NextKey::Any => {}
            NextKey::NotNull => conditions.push(format!("({} IS NOT NULL)", names.show(&rest[0]))),
            NextKey::Like(pattern) => {
                conditions.push(format!("({} ~~ {})", names.show(&rest[0]), names.show(pattern)));
            }
            NextKey::Among(_, columns) => {
                conditions.extend(
                    rest[..columns.len()]
                        .iter()
                        .map(|it| format!("({} IN SubPlan)", names.show(it))),
                );
            }
            NextKey::Within(bounds) => conditions.extend(bounds.iter().map(|it| {
                format!(
                    "({} {} {})",
                    names.show(&rest[0]),
                    it.comparison.symbol(),
                    names.show(&it.value)
                )
            })),
            NextKey::Beyond(comparison, values) => {
                let [keys, values] = [&rest[..values.len()], values].map(|it| names.list(it, ", "));
                conditions.push(format!("(({keys}) {} ({values}))", comparison.symbol()));
            }
        }
        if let Some(skip) = &access.skip {
            conditions.extend(self.key_conditions(&skip.tail, &keys[skip.head_columns..], columns));
        }
        conditions
    }

    fn join(&mut self, outer: Explanation, keeps_outer: bool, search: &Search) -> Explanation {
        let is_hashed = search.hashing.as_ref().is_some_and(|it| !it.inner_keys.is_empty());
        let method = match (is_hashed, &search.lookup) {
            (true, Some(_)) => "Adaptive",
            (true, None) => "Hash",
            (false, _) => "Nested Loop",
        };
        let kind = match (keeps_outer, search.keeps_inner) {
            (true, true) => " Full Join",
            (true, false) => " Left Join",
            _ if is_hashed => " Join",
            _ => "",
        };
        let mut node = Explanation::new(format!("{method}{kind}"), vec![outer]);
        if let Some(lookup) = &search.lookup {
            self.enter(&lookup.correlation.bindings, &lookup.correlation.values, &node.columns);
            node.inputs.push(self.plan(&lookup.plan));
        }
        if let Some(hashing) = &search.hashing {
            let mut inner = self.plan(&hashing.plan);
            if let Some(lookup) = &search.lookup {
                inner = Explanation::new(
                    format!("Hash, after {} lookups", lookup.runs_max),
                    vec![inner],
                );
            }
            node.inputs.push(inner);
        }
        node.columns.extend_from_slice(&node.inputs[1].columns);
        self.condition(&mut node, "Join Cond", search.condition.as_ref());
        node
    }

    /// Names the values that the plans below take from the current row.
    fn enter(&mut self, bindings: &Bindings, values: &[Expr], columns: &[String]) {
        let names = values.iter().map(|value| self.names(columns).show(value)).collect();
        self.outer_rows.push((bindings.clone(), names));
    }

    /// The description of a `WITH` query, unless it has been given already, and its columns.
    fn common_table(&mut self, table: &Rc<CommonTable>) -> (Option<Explanation>, Vec<String>) {
        if let Some((_, columns)) = self.common_tables.iter().find(|it| Rc::ptr_eq(&it.0, table)) {
            return (None, columns.clone());
        }
        let node = match &table.producer {
            Producer::Query(query) => Some(self.plan(query.plan())),
            Producer::Change(change) => change.borrow().as_deref().map(|it| self.change(it)),
        };
        let columns = node.as_ref().map(|it| it.columns.clone()).unwrap_or_default();
        self.common_tables.push((table.clone(), columns.clone()));
        (node, columns)
    }

    /// What an index condition says already is not repeated, though it is tested again.
    fn condition(&mut self, node: &mut Explanation, label: &str, condition: Option<&Expr>) {
        let parts = super::conjuncts(condition.cloned());
        let parts = parts.iter().map(|part| self.names(&node.columns).show(part));
        let parts: Vec<_> = parts.filter(|part| !node.index_conditions.contains(part)).collect();
        if !parts.is_empty() {
            node.details.push(format!("{label}: {}", parts.join(" AND ")));
        }
        self.subqueries(node, condition);
    }

    fn subqueries<'e>(
        &mut self,
        node: &mut Explanation,
        exprs: impl IntoIterator<Item = &'e Expr>,
    ) {
        for expr in exprs {
            expr.any(&mut |kind| {
                if let ExprKind::Subquery(nested, operands) = kind
                    && let Some(subquery) = nested.0.downcast_ref::<Subquery>()
                    && !self.subqueries.contains(nested)
                {
                    self.subqueries.push(nested.clone());
                    let captured = &operands[subquery.compared..];
                    self.enter(&subquery.bindings, captured, &node.columns);
                    if subquery.key_set.is_none() || !captured.is_empty() {
                        node.inputs.push(self.over("SubPlan", [&subquery.plan]));
                    }
                    if let Some(probe) =
                        subquery.probe.as_ref().filter(|_| subquery.null_is_false.get())
                    {
                        self.enter(&probe.operands, &operands[..subquery.compared], &node.columns);
                        node.inputs.push(self.over("Probing SubPlan", [&probe.plan]));
                    }
                    if let Some(hashed) = &subquery.hashed {
                        node.inputs.push(self.over("Hashed SubPlan", [&hashed.plan]));
                    }
                    if let Some(set) = &subquery.key_set {
                        node.inputs.push(self.over("Hashed SubPlan", [&set.plan]));
                    }
                }
                false
            });
        }
    }
}

fn numbered(name: &str, count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("{name}{number}")).collect()
}
