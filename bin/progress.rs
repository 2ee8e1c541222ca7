//! Shows the progress of long work, as a bar on a terminal and as an occasional line elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::failure::note;

/// The display is updated once for this many bytes.
const STEP_BYTES: u64 = 1 << 20;
/// How often a line is printed, where no bar can be drawn.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub struct Progress {
    quiet: bool,
    /// The start of the label, such as "checking the". The name of a part follows it.
    activity: &'static str,
    bar: Option<ProgressBar>,
    /// The part and the step that were last shown.
    shown: (&'static str, u64),
    last_line_at: Instant,
}

impl Progress {
    pub fn new(activity: &'static str, quiet: bool) -> Progress {
        Progress { quiet, activity, bar: None, shown: ("", 0), last_line_at: Instant::now() }
    }

    /// This is cheap enough to call for each record. The bar is removed once a part is done.
    pub fn show(&mut self, part: &'static str, done_bytes: u64, total_bytes: u64) {
        if done_bytes >= total_bytes {
            return self.clear();
        }
        let step = (part, done_bytes / STEP_BYTES);
        if self.quiet || std::mem::replace(&mut self.shown, step) == step {
            return;
        }
        let activity = format!("{} {part}", self.activity);
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
            ProgressBar::new(total_bytes).with_style(style)
        });
        if bar.is_hidden() && self.last_line_at.elapsed() >= LINE_INTERVAL {
            self.last_line_at = Instant::now();
            let done = HumanBytes(done_bytes);
            let total = HumanBytes(total_bytes);
            note(format_args!("{activity}: {done} of {total}"));
        }
        if done_bytes < bar.position() {
            bar.reset();
        }
        bar.set_message(activity);
        bar.set_length(total_bytes);
        bar.set_position(done_bytes);
    }

    /// Leaves a clean line for other output.
    pub fn clear(&mut self) {
        self.bar.take().inspect(|bar| bar.finish_and_clear());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
