//! Progress through many bytes: a bar on a terminal, and elsewhere a line now and then.

use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::failure::note;

/// Progress is looked at once in this many bytes.
const STEP_BYTES: u64 = 1 << 20;
/// How often it is told in words, where no bar can be drawn.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub struct Progress {
    quiet: bool,
    /// Completed by the name of a part, as in "checking the" and "log".
    activity: &'static str,
    bar: Option<ProgressBar>,
    /// The part and the step that were last shown, and when they were last told in words.
    shown: (&'static str, u64),
    told: Instant,
}

impl Progress {
    pub fn new(activity: &'static str, quiet: bool) -> Progress {
        Progress { quiet, activity, bar: None, shown: ("", 0), told: Instant::now() }
    }

    /// It is cheap enough to call for each record. The bar goes once a part is done.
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
        if bar.is_hidden() && self.told.elapsed() >= LINE_INTERVAL {
            self.told = Instant::now();
            let (done, total) = (HumanBytes(done_bytes), HumanBytes(total_bytes));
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
