//! Walks several sorted sources at once, one key at a time.

use wakeline_types::Result;

use crate::Direction;
use crate::version::Entry;

/// Entries in key order. The entries of one key are adjacent, in any order.
pub(crate) type Source<'a> = Box<dyn Iterator<Item = Result<Entry<'a>>> + 'a>;

pub(crate) fn directed<'a>(
    entries: impl DoubleEndedIterator<Item = Result<Entry<'a>>> + 'a,
    direction: Direction,
) -> Source<'a> {
    match direction {
        Direction::Forward => Box::new(entries),
        Direction::Backward => Box::new(entries.rev()),
    }
}

pub(crate) struct Merge<'a> {
    /// Each unfinished source with its next entry, sorted so that the entry to return next is last.
    heads: Vec<(Entry<'a>, Source<'a>)>,
    direction: Direction,
    group: Vec<Entry<'a>>,
}

impl<'a> Merge<'a> {
    pub fn new(sources: Vec<Source<'a>>, direction: Direction) -> Result<Merge<'a>> {
        let mut merge =
            Merge { heads: Vec::with_capacity(sources.len()), direction, group: Vec::new() };
        for source in sources {
            merge.advance(source)?;
        }
        Ok(merge)
    }

    /// Takes the next entry from `source`, and puts both into `heads`. The search starts from the
    /// end, because one source usually supplies many consecutive keys.
    pub fn advance(&mut self, mut source: Source<'a>) -> Result<()> {
        if let Some(entry) = source.next().transpose()? {
            let later = self
                .heads
                .iter()
                .rposition(|(head, _)| !self.direction.before(head.key, entry.key));
            self.heads.insert(later.map_or(0, |index| index + 1), (entry, source));
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    /// Returns all the entries of the next key.
    pub fn next_key(&mut self) -> Result<Option<&mut [Entry<'a>]>> {
        self.group.clear();
        while let Some((entry, source)) = self
            .heads
            .pop_if(|(head, _)| self.group.first().is_none_or(|first| first.key == head.key))
        {
            self.group.push(entry);
            self.advance(source)?;
        }
        Ok(Some(&mut self.group[..]).filter(|group| !group.is_empty()))
    }
}
