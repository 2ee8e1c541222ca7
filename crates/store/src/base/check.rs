//! Verifies every byte of the base, for `wakeline check`.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use wakeline_types::{Inspection, Result};

use super::Base;
use super::copy::FileCopy;
use super::cursor::RunMerge;
use super::extent::{Extent, Run};
use super::files::Caching;
use super::manifest::Manifest;
use crate::{Direction, KeyRange, Space, StoredState};

const PART_BYTES: u64 = 1 << 20;

/// Reports the first damage in each file.
pub(crate) fn check(data_directory: &Path, inspection: &mut dyn Inspection) -> Result<StoredState> {
    let Some(read) = inspection.attempt(Manifest::read(data_directory))? else {
        return Ok(StoredState::default());
    };
    let base = Base::new(data_directory, read, 0);
    let manifest = base.manifest();
    let mut extents = BTreeMap::<_, Vec<_>>::new();
    for extent in manifest.extents() {
        extents.entry(extent.file.number).or_default().push(extent);
    }
    let files = manifest.files();
    let total_bytes = files.values().map(|file| file.sum().bytes).sum();
    let mut done_bytes = 0;
    for (number, file) in &files {
        // The blocks come first, because their damage can be placed. The file's own checksum also
        // covers the extents in it that are no longer used.
        let verified = (base.files.require_whole(file))
            .and_then(|()| extents[number].iter().try_for_each(|it| verify_extent(&base, it)))
            .and_then(|()| verify_file(FileCopy::of(&base.files, file.clone())));
        inspection.attempt(verified)?;
        done_bytes += file.sum().bytes;
        inspection.progress("store", done_bytes, total_bytes);
    }
    let versions: u64 = manifest.extents().map(|extent| extent.summary.versions).sum();
    inspection.remark(format!("store: {versions} row versions in {} files", files.len()));
    Ok(StoredState {
        checkpoint: Some(manifest.checkpoint.to_vec()),
        high_water: manifest.high_water,
    })
}

fn verify_extent(base: &Base, extent: &Arc<Extent>) -> Result<()> {
    let space = Space::of(&extent.summary.first_key);
    let count = || {
        let (run, all) = (Run::from([extent.clone()]), KeyRange::with_prefix(space, &[]));
        let mut merge =
            RunMerge::new(&base.files, &[run], all, Direction::Forward, Caching::Discard)?;
        let mut versions = 0;
        while merge.current().is_some() {
            versions += 1;
            merge.advance(&base.files)?;
        }
        match extent.summary.versions {
            wanted if wanted == versions => Ok(()),
            wanted => {
                let why = format!("an extent has {versions} row versions instead of {wanted}");
                Err(extent.file.number.damaged(why))
            }
        }
    };
    count().map_err(|damage| {
        damage.detail(format!("It holds rows of database {}, space {}.", space.database, space.id))
    })
}

fn verify_file(mut file: FileCopy) -> Result<()> {
    let mut part = Vec::new();
    for offset in (0..file.size).step_by(PART_BYTES as usize) {
        part.resize(PART_BYTES.min(file.size - offset) as usize, 0);
        file.read(&mut part)?;
    }
    Ok(())
}
