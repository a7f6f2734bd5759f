//! Counts the kinds of call that a random test has checked, so that it can fail if one never came
//! up.

use std::collections::BTreeMap;

/// One thing that is true of a call, such as "guard", "set test" or "two words".
pub type Way = &'static str;

/// How many calls have gone each two ways together. A way paired with itself counts all its calls.
#[derive(Default)]
pub struct Coverage {
    calls: BTreeMap<(Way, Way), usize>,
}

impl Coverage {
    /// Counts one call that went all these `ways`.
    pub fn add(&mut self, ways: &[Way]) {
        for &way in ways {
            for &with in ways {
                *self.calls.entry((way, with)).or_default() += 1;
            }
        }
    }

    /// Checks that more than `count` calls went both ways.
    #[track_caller]
    pub fn assert_more_than(&self, count: usize, way: Way, with: Way) {
        let calls = self.calls.get(&(way, with)).copied().unwrap_or(0);
        assert!(calls > count, "{way:?} with {with:?} in {:?}", self.calls);
    }
}
