//! A plan as the lines of `EXPLAIN`: its operators, with the tables and keys that they read.

use std::rc::Rc;

use wakeline_expr::{Expr, ExprKind};

use super::{Action, Change, CommonTable, Method, Plan, Producer, Scan, Search, Subquery, Target};

#[derive(Default)]
pub struct Explanation {
    pub lines: Vec<String>,
    depth: usize,
    /// The `WITH` queries that have been printed. Each is printed once, however many nodes read it.
    described: Vec<Rc<CommonTable>>,
}

impl Explanation {
    pub fn plan(&mut self, plan: &Plan) {
        match plan {
            Plan::Values(rows) => {
                let title = if rows.len() == 1 { "Result" } else { "Values Scan" };
                self.node(title, |it| it.subqueries(rows.iter().flatten()));
            }
            Plan::Scan(scan) => self.scan(scan, None),
            Plan::Lock(lock) => self.over("LockRows", [&lock.input]),
            Plan::View(view, _) => self.over(&format!("View Scan on {}", view.name), []),
            Plan::Sequence(sequence) => self.over(&format!("Seq Scan on {}", sequence.name), []),
            Plan::Join(join) => {
                self.join(join.outer.preserved, &join.search, |it| it.plan(&join.outer.plan))
            }
            Plan::CteScan(table) => self.node("CTE Scan", |it| it.common(table)),
            Plan::Recursion(both) => self.over("Recursive Union", [&both.first, &both.step]),
            Plan::Working(_) => self.over("WorkTable Scan", []),
            Plan::Complete(input, changes) => {
                self.plan(input);
                self.below(|it| changes.iter().for_each(|table| it.common(table)));
            }
            Plan::Append(sides) => self.over("Append", sides.each_ref()),
            Plan::SetOp { sides, keeps_common: true, .. } => {
                self.over("Intersect", sides.each_ref())
            }
            Plan::SetOp { sides, .. } => self.over("Except", sides.each_ref()),
            Plan::Ordinality(input) => self.plan(input),
            Plan::Unique(input, _) => self.over("Unique", [&**input]),
            Plan::Filter(input, condition) => {
                self.computing(input, std::slice::from_ref(condition))
            }
            Plan::Project(input, outputs) => self.computing(input, outputs),
            Plan::ProjectSet(input, _) => self.over("ProjectSet", [&**input]),
            Plan::Group { input, keys, .. } if keys.is_empty() => {
                self.over("Aggregate", [&**input])
            }
            Plan::Group { input, .. } | Plan::Distinct(input) => {
                self.over("HashAggregate", [&**input])
            }
            Plan::Windows(input, _) => self.over("WindowAgg", [&**input]),
            Plan::SortLimit { input, keys, .. } if keys.is_empty() => {
                self.over("Limit", [&**input])
            }
            Plan::SortLimit { input, limit_clause, .. } if limit_clause.limit.is_some() => {
                self.node("Limit", |it| it.over("Sort", [&**input]))
            }
            Plan::SortLimit { input, .. } => self.over("Sort", [&**input]),
        }
    }

    pub fn change(&mut self, change: &Change) {
        let verb = match change.action {
            Action::Insert(_) | Action::Upsert(_) => "Insert",
            Action::Update { .. } => "Update",
            Action::Delete(_) => "Delete",
        };
        self.node(&format!("{verb} on {}", change.table.name), |it| {
            match &change.action {
                Action::Insert(source) => it.plan(source),
                Action::Upsert(upsert) => it.plan(&upsert.source),
                Action::Update { target, assignments } => {
                    it.target(target);
                    it.subqueries(assignments.iter().map(|(_, value)| value));
                }
                Action::Delete(target) => it.target(target),
            }
            change.nested.iter().for_each(|table| it.common(table));
        });
    }

    fn target(&mut self, Target { scan, filter, others }: &Target) {
        match others {
            Some(search) => self.join(false, search, |it| it.scan(scan, filter.as_ref())),
            None => self.scan(scan, filter.as_ref()),
        }
    }

    fn scan(&mut self, scan: &Scan, filter: Option<&Expr>) {
        let table = &scan.table;
        let narrowed = scan.prefixes.len() + usize::from(!scan.bounds.is_empty());
        let key = match scan.index {
            Some(place) => Some(&table.indexes[place].name),
            None if narrowed > 0 || scan.backward => {
                table.primary_key.as_ref().map(|key| &key.name)
            }
            None => None,
        };
        let direction = if scan.backward { " Backward" } else { "" };
        let title = match key {
            Some(key) => format!("Index Scan{direction} using {key} on {}", table.name),
            None => format!("Seq Scan on {}", table.name),
        };
        self.node(&title, |it| it.subqueries(filter));
    }

    fn join(&mut self, keeps_outer: bool, search: &Search, outer: impl FnOnce(&mut Self)) {
        let is_hashed =
            matches!(&search.method, Method::Hash { inner_keys, .. } if !inner_keys.is_empty());
        let method = if is_hashed { "Hash" } else { "Nested Loop" };
        let kind = match (keeps_outer, search.inner.preserved) {
            (true, true) => " Full Join",
            (true, false) => " Left Join",
            _ if is_hashed => " Join",
            _ => "",
        };
        self.node(&format!("{method}{kind}"), |it| {
            outer(it);
            it.plan(&search.inner.plan);
            it.subqueries(&search.condition);
        });
    }

    fn common(&mut self, table: &Rc<CommonTable>) {
        if self.described.iter().any(|earlier| Rc::ptr_eq(earlier, table)) {
            return;
        }
        self.described.push(table.clone());
        match &table.producer {
            Producer::Query(plan) => self.plan(plan),
            Producer::Change(change) => change.borrow().iter().for_each(|it| self.change(it)),
        }
    }

    /// Prints a filter or a projection. It has no line of its own, but its subqueries do.
    fn computing(&mut self, input: &Plan, exprs: &[Expr]) {
        self.plan(input);
        self.below(|it| it.subqueries(exprs));
    }

    fn subqueries<'a>(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) {
        for expr in exprs {
            expr.any(&mut |kind| {
                if let ExprKind::Subquery(nested, _) = kind
                    && let Some(subquery) = nested.0.downcast_ref::<Subquery>()
                {
                    self.over("SubPlan", [&subquery.plan]);
                }
                false
            });
        }
    }

    fn over<const N: usize>(&mut self, title: &str, inputs: [&Plan; N]) {
        self.node(title, |it| inputs.into_iter().for_each(|input| it.plan(input)));
    }

    fn node(&mut self, title: &str, inputs: impl FnOnce(&mut Self)) {
        self.lines.push(match self.depth {
            0 => title.to_owned(),
            depth => format!("{}  ->  {title}", "      ".repeat(depth - 1)),
        });
        self.below(inputs);
    }

    fn below(&mut self, describe: impl FnOnce(&mut Self)) {
        self.depth += 1;
        describe(self);
        self.depth -= 1;
    }
}
