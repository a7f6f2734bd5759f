//! What the tour prints, and how it takes its times.

use std::time::Instant;

use picache::Site;

const CALLS: usize = 1 << 14;
const ROUNDS: usize = 25;
/// In instructions.
const LONGEST_EXCERPT: usize = 12;

pub struct Page {
    text: String,
    is_full: bool,
}

impl Page {
    pub fn new(is_full: bool) -> Page {
        Page { text: String::new(), is_full }
    }

    pub fn say(&mut self, line: impl AsRef<str>) {
        self.text.extend([line.as_ref(), "\n"]);
    }

    /// A heading with the site's state, and then its dump: all of it in the full tour, and otherwise
    /// only the start of the part whose title starts with `excerpt`.
    pub fn show(&mut self, site: &Site, story: &str, excerpt: Option<&str>) {
        self.say(format!("== {}: {story}", site.profile().state));
        let dump = site.dump();
        if self.is_full {
            self.say(dump);
        } else if let Some(title) = excerpt {
            let mut lines = dump.lines().skip_while(|line| !line.trim_start().starts_with(title));
            let title = lines.next();
            let mut code = lines.take_while(|line| line.starts_with("    ")).fuse();
            let shown = code.by_ref().take(LONGEST_EXCERPT);
            for line in title.into_iter().chain(shown) {
                self.say(line);
            }
            if code.next().is_some() {
                self.say("    ...");
            }
        }
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

/// Has `sum` go through many of `receivers` in turn, and returns the best time for one. Each must
/// give its own index.
pub fn nanoseconds_each(receivers: &[u64], sum: impl Fn(&[u64]) -> u64) -> f64 {
    let indices = (0..CALLS).map(|call| call % receivers.len());
    let many = Vec::from_iter(indices.clone().map(|index| receivers[index]));
    let expected = indices.sum::<usize>() as u64;
    let round = |_| {
        let start = Instant::now();
        assert_eq!(sum(&many), expected, "a receiver got the wrong answer");
        start.elapsed().as_secs_f64() * 1e9 / CALLS as f64
    };
    (0..ROUNDS).map(round).fold(f64::INFINITY, f64::min)
}

pub fn addresses<T>(objects: &[T]) -> Vec<u64> {
    objects.iter().map(|object| std::ptr::from_ref(object) as u64).collect()
}
