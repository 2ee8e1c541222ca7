//! Choosing the key or index by which a table's rows are found.

use wakeline_catalog::Table;

/// The key or index by whose first `columns` a row is looked up.
#[derive(Default)]
pub(crate) struct Lookup {
    /// A position in the table's list of indexes, or `None` for the primary key.
    pub index: Option<usize>,
    pub columns: Vec<usize>,
    pub fit: Fit,
}

/// How well a key or an index suits the columns that the publisher identifies rows by, worst first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    /// A look-up may find several rows.
    #[default]
    Partial,
    /// The publisher sends all the columns of this unique index.
    UniqueIndex,
    /// The publisher sends the whole primary key.
    PrimaryKey,
    /// The publisher sends all the columns of the index that is the replica identity here.
    IdentityIndex,
}

impl Lookup {
    /// `sent` has the positions of the columns in the publisher's replica identity.
    pub fn best(table: &Table, sent: &[usize]) -> Lookup {
        let candidate = |index, all: Vec<usize>, fit_if_whole| {
            let columns: Vec<_> = all.iter().copied().take_while(|at| sent.contains(at)).collect();
            let is_whole = !all.is_empty() && columns.len() == all.len();
            Lookup { index, columns, fit: if is_whole { fit_if_whole } else { Fit::Partial } }
        };
        let indexes = table.indexes.iter().enumerate().filter(|(_, it)| it.is_plain()).map(
            |(place, index)| {
                let fit = if table.identity_index() == Some(index.id) {
                    Fit::IdentityIndex
                } else if index.unique {
                    Fit::UniqueIndex
                } else {
                    Fit::Partial
                };
                candidate(Some(place), index.positions().collect(), fit)
            },
        );
        let key = candidate(None, table.key_columns().to_vec(), Fit::PrimaryKey);
        let best = indexes.chain([key]).max_by_key(|each| (each.fit, each.columns.len()));
        best.unwrap_or_default()
    }

    /// Whether these columns alone identify the row, so that its other values need no comparing.
    pub fn identifies(&self) -> bool {
        self.fit >= Fit::PrimaryKey
    }
}
