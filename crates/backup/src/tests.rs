use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tar::{EntryType, Header};
use wakeline_engine::control;
use wakeline_engine::testing::TestEngine;
use wakeline_types::disk::list_directory;
use wakeline_types::{BackendKind, Result, SqlState};
use wakeline_value::Type;

use crate::{Backup, BackupOptions, ChecksumKind, PIECE_BYTES, finish, unpack};

/// Builds an archive of empty entries with any names and kinds, including ones that a server would
/// never write.
fn archive_of(entries: &[(&str, EntryType)]) -> Vec<u8> {
    let mut archive = Vec::new();
    for (name, kind) in entries {
        let mut header = Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(*kind);
        header.set_size(0);
        header.set_cksum();
        archive.extend(header.as_bytes());
    }
    archive.extend([0; 1024]);
    archive
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_restored_backup_has_the_data_and_the_configuration_and_nothing_else() -> Result<()> {
    let root = tempfile::tempdir().unwrap();
    let source = root.path().join("source");
    let copy = root.path().join("copy");
    let engine = TestEngine::primary(&source);
    fs::create_dir(source.join("conf.d")).unwrap();
    for name in ["conf.d/memory.conf", "standby.signal", "postmaster.pid"] {
        fs::write(source.join(name), "#").unwrap();
    }
    let before = engine.client().create_table("before", &[("id", Type::Int4)])?;

    let backend = engine.backends().register(BackendKind::Walsender)?;
    let options = BackupOptions {
        include_log: true,
        manifest: Some(ChecksumKind::Crc32c),
        ..BackupOptions::default()
    };
    let mut backup = Backup::start(&engine, &backend, options)?;
    let during = engine.client().create_table("during", &[("id", Type::Int4)])?;
    let mut archive = Vec::new();
    let end = backup.write_archive(&mut |piece| {
        assert!(piece.len() <= PIECE_BYTES);
        archive.extend_from_slice(piece);
        Ok(())
    })?;
    assert!(end > backup.start_position());
    assert!(backup.manifest().unwrap().contains("conf.d/memory.conf"));

    unpack(&archive[..], &copy)?;
    assert!(!copy.join(control::FILE).exists());
    finish(&copy)?;
    let names = list_directory(&copy)?;
    assert!(!names.iter().any(|name| name.ends_with(".signal") || name.ends_with(".pid")));
    assert_eq!(
        (mode(&copy.join("conf.d")), mode(&copy.join("conf.d/memory.conf"))),
        (0o700, 0o600)
    );
    assert_eq!(unpack(&archive[..], &copy).unwrap_err().code, SqlState::OBJECT_IN_USE);

    let restored = TestEngine::primary(&copy);
    assert!(
        [before, during].iter().all(|table| restored.current_catalog().object(table.id).is_some())
    );
    Ok(())
}

#[test]
fn an_archive_cut_short_anywhere_is_refused() {
    let archive =
        archive_of(&[("base/", EntryType::Directory), (control::FILE, EntryType::Regular)]);
    let root = tempfile::tempdir().unwrap();
    for length in (0..archive.len()).step_by(256) {
        assert!(unpack(&archive[..length], root.path()).unwrap_err().message.contains("cut short"));
    }
    assert!(unpack(&archive[..], root.path()).is_ok());
}

#[test]
fn only_files_and_directories_inside_the_directory_are_unpacked() {
    let root = tempfile::tempdir().unwrap();
    let absolute = root.path().join("absolute");
    for (name, kind, complaint) in [
        ("../above", EntryType::Regular, "outside"),
        (absolute.to_str().unwrap(), EntryType::Regular, "outside"),
        ("link", EntryType::Symlink, "neither"),
        ("long", EntryType::GNULongName, "neither"),
        ("alone", EntryType::Regular, "has no"),
    ] {
        let error =
            unpack(&archive_of(&[(name, kind)])[..], &root.path().join("copy")).unwrap_err();
        assert!(error.message.contains(complaint), "{error}");
    }
    assert_eq!(list_directory(root.path()).unwrap(), ["copy"]);
}
