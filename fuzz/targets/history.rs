//! A history file that is read must be written back as the same history, and be safe to ask.

#![no_main]

use wakeline_timeline::{History, LogMatch, SegmentSize};
use wakeline_types::TimelineId;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (timeline, size) = (TimelineId(200), SegmentSize::from_megabytes(1).unwrap());
    let _ = (History::timeline_of_file(text), size.parse_file_name(text));
    let Ok(history) = History::parse(timeline, text) else { return };
    assert_eq!(History::parse(timeline, &history.to_string()).as_ref(), Ok(&history));
    let _ = history.branch_id();
    for fork in history.forks() {
        let ancestor = history.ancestor(fork.parent).unwrap();
        assert_eq!(ancestor.compare(fork.position, &history), LogMatch::Follows);
        assert!(history.timeline_at(fork.position) > fork.parent);
        size.file_name(history.file_of(size.segment_of(fork.position), size));
    }
});
