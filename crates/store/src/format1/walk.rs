//! Visits every entry of LMDB's trees, and checks that none is missing or out of order.

use wakeline_types::Error;

use super::pages::{self, FIRST_DATA_PAGE, Fault, LARGE_VALUE, PageNo, Pages, TABLE_VALUE, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Table {
    FreeList,
    /// LMDB's main table, which lists the three named tables below.
    Tables,
    Garbage,
    State,
    Versions,
}

impl Table {
    pub fn name(self) -> &'static str {
        match self {
            Table::FreeList => "free pages",
            Table::Tables => "tables",
            Table::Garbage => "garbage",
            Table::State => "state",
            Table::Versions => "versions",
        }
    }
}

/// One entry of a table, and the page on which its value begins.
pub(super) struct Found<'a> {
    pub page: PageNo,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

/// What a walk tells its caller.
pub(super) enum Event<'a> {
    Entry(Found<'a>),
    /// A page is damaged. The walk skips everything below that page.
    BadPage(Error),
    /// This many bytes of the file are accounted for.
    Progress(u64),
}

/// The keys that a page may hold: an inclusive lower bound and an exclusive upper bound.
type Bounds<'a> = (Option<&'a [u8]>, Option<&'a [u8]>);

pub(super) struct Walk<'a> {
    pages: &'a Pages,
    /// A bitmap of the pages seen so far. A page may be claimed only
    /// once, which also stops the walk from following a cycle.
    claimed: Vec<u64>,
    claimed_pages: u64,
}

impl<'a> Walk<'a> {
    /// The walk refuses the `free` pages. They are intact but out of date, so a damaged page number
    /// that led to one would otherwise bring back old rows.
    pub fn new(pages: &'a Pages, free: &[PageNo]) -> Walk<'a> {
        let mut claimed = vec![0; (pages.meta.last_page / 64 + 1) as usize];
        for page in free.iter().filter(|page| **page <= pages.meta.last_page) {
            claimed[(page / 64) as usize] |= 1 << (page % 64);
        }
        Walk { pages, claimed, claimed_pages: FIRST_DATA_PAGE + free.len() as u64 }
    }

    fn is_claimed(&self, page: PageNo) -> bool {
        self.claimed[(page / 64) as usize] & 1 << (page % 64) != 0
    }

    fn claim(&mut self, page: PageNo) -> Result<(), Fault> {
        if !(FIRST_DATA_PAGE..=self.pages.meta.last_page).contains(&page) {
            return Err("is referred to, but is not a page of the store".into());
        }
        if self.is_claimed(page) {
            return Err("is used twice".into());
        }
        self.claimed[(page / 64) as usize] |= 1 << (page % 64);
        self.claimed_pages += 1;
        Ok(())
    }

    /// Visits the entries in order.
    pub fn tree(&mut self, table: Table, tree: Tree, report: &mut dyn FnMut(Event<'_>)) {
        let visit = |root| self.subtree(table, root, tree.depth, (None, None), report);
        if let Some(found) = tree.root.map_or(Some(0), visit).filter(|it| *it != tree.entries) {
            let name = table.name();
            let wanted = tree.entries;
            let why = format!("table \"{name}\" has {found} entries instead of {wanted}");
            report(Event::BadPage(pages::damaged(why)));
        }
    }

    /// Visits the subtree whose root is page `number`. Returns its number of entries, or `None` if
    /// a page is damaged.
    fn subtree(
        &mut self,
        table: Table,
        number: PageNo,
        height: u16,
        bounds: Bounds<'_>,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Option<u64> {
        let visited = self.page(table, number, height, bounds, report);
        report(Event::Progress(self.pages.offset_of(self.claimed_pages)));
        visited.unwrap_or_else(|fault| {
            report(Event::BadPage(self.pages.damage_at(number, table.name(), &fault)));
            None
        })
    }

    fn page(
        &mut self,
        table: Table,
        number: PageNo,
        height: u16,
        (low, high): Bounds<'_>,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<u64>, Fault> {
        self.claim(number)?;
        let is_leaf = height == 1;
        let page = self.pages.read_tree_page(number, is_leaf)?;
        let nodes = page.nodes()?;
        // A branch's first key is not used.
        let keys = nodes.iter().skip(usize::from(!is_leaf)).map(|node| node.key);
        let too_low = low.zip(keys.clone().next()).is_some_and(|(low, first)| first < low);
        let is_sorted = !too_low && keys.chain(high).is_sorted_by(|a, b| a < b);
        // The free list's keys are numbers in native byte order.
        if !is_sorted && table != Table::FreeList {
            return Err("has keys out of order".into());
        }
        let mut total = Some(0);
        for (index, node) in nodes.iter().enumerate() {
            let count = if is_leaf {
                self.entry(table, number, node, report)?
            } else {
                let low = if index == 0 { low } else { Some(node.key) };
                let high = nodes.get(index + 1).map(|next| next.key).or(high);
                self.subtree(table, node.child(), height - 1, (low, high), report)
            };
            total = total.zip(count).map(|(total, count)| total + count);
        }
        Ok(total)
    }

    fn entry(
        &mut self,
        table: Table,
        page: PageNo,
        node: &pages::Node<'_>,
        report: &mut dyn FnMut(Event<'_>),
    ) -> Result<Option<u64>, Fault> {
        let key = node.key;
        let inline_flags = if table == Table::Tables { TABLE_VALUE } else { 0 };
        if node.flags == inline_flags {
            report(Event::Entry(Found { page, key, value: node.data }));
            return Ok(Some(1));
        }
        if node.flags != LARGE_VALUE {
            return Err("has an entry of an unknown kind".into());
        }
        let page = node.overflow_page();
        let read = self.pages.read_large_value(page, node.size as usize);
        let claimed = read.and_then(|(value, pages)| {
            (page..page + pages).try_for_each(|each| self.claim(each)).map(|()| value)
        });
        match &claimed {
            Ok(value) => report(Event::Entry(Found { page, key, value })),
            Err(fault) => report(Event::BadPage(self.pages.damage_at(page, table.name(), fault))),
        }
        Ok(claimed.ok().map(|_| 1))
    }
}
