//! Simplifies the tests that recognise immediates, which is the same on every ISA.
//!
//! A stub often treats several kinds of immediate alike: most often, all of them miss. Their tests
//! can then be *fused*, that is, replaced by fewer tests that accept the same receivers:
//!
//! ```text
//! x & 1 == 1,  x & 3 == 2,  x & 7 == 4          become   x & 7 != 0
//! x < 0xfff9 << 48,  x >> 48 == 0xfff9          become   x < 0xfffa << 48
//! ```
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;

use crate::stubs::key::{Immediate, Test};

/// The most bits that [`fuse_bits`] looks at, since it tries every pattern of them.
const MOST_TAG_BITS: u32 = 8;

/// Splits `tests` into those of the receiver's own bits, and the one of its kind that may follow.
pub fn split_off_kind(tests: &[Immediate]) -> (&[Immediate], Option<Immediate>) {
    match *tests {
        [ref of_bits @ .., last @ Immediate { test: Test::Kind { .. }, .. }] => {
            (of_bits, Some(last))
        }
        _ => (tests, None),
    }
}

/// Returns tests that lead each receiver to the same outcome as `immediates` do, and may be fewer.
/// `outcome` gives the outcome for an immediate's key. Only neighbours are fused, since order
/// matters. None may be a test of the kind.
pub fn fuse<O: PartialEq>(immediates: &[Immediate], outcome: impl Fn(u64) -> O) -> Vec<Immediate> {
    let mut fused = Vec::new();
    for alike in immediates.chunk_by(|a, b| outcome(a.key) == outcome(b.key)) {
        let tests = alike.iter().map(|immediate| immediate.test).collect();
        for test in fuse_bits(fuse_ranges(tests)) {
            fused.push(Immediate { test, key: alike[0].key });
        }
    }
    fused
}

/// The tests for a guard that admits only the immediates with `key`, or `None` if none has it.
///
/// The guard admits a receiver if the first test that accepts it has `key`, or if no test accepts
/// it. The last test for `key` is turned around, so that those immediates fall through into the
/// action.
pub fn admitting_only(immediates: &[Immediate], key: u64) -> Option<Vec<Immediate>> {
    let last = immediates.iter().rposition(|immediate| immediate.key == key)?;
    let mut tests = immediates[..last].to_vec();
    for test in complement(immediates[last].test) {
        // These receivers are turned away, for which any key but `key` will do.
        tests.push(Immediate { test, key: !key });
    }
    Some(tests)
}

/// Tests that together accept the receivers which `test` does not.
fn complement(test: Test) -> Vec<Test> {
    match test {
        Test::Equal { mask, value } => vec![Test::NotEqual { mask, value }],
        Test::NotEqual { mask, value } => vec![Test::Equal { mask, value }],
        Test::Kind { kind, is_equal } => vec![Test::Kind { kind, is_equal: !is_equal }],
        Test::Range { low, high } => {
            let below = low.checked_sub(1).map(|high| Test::Range { low: 0, high });
            let above = high.checked_add(1).map(|low| Test::Range { low, high: u64::MAX });
            below.into_iter().chain(above).collect()
        }
    }
}

/// The receivers that `test` accepts, if they form at most two ranges. They do for a test of a tag
/// in the top bits.
pub fn ranges(test: Test) -> Option<Vec<RangeInclusive<u64>>> {
    let is_top_tag =
        |mask: u64, value: u64| mask.leading_ones() == mask.count_ones() && value & !mask == 0;
    match test {
        Test::Range { low, high } => Some(vec![low..=high]),
        Test::Equal { mask, value } if is_top_tag(mask, value) => Some(vec![value..=value | !mask]),
        Test::NotEqual { mask, value } if is_top_tag(mask, value) => {
            let below = value.checked_sub(1).map(|high| 0..=high);
            let above = (value | !mask).checked_add(1).map(|low| low..=u64::MAX);
            Some(below.into_iter().chain(above).collect())
        }
        Test::Equal { .. } | Test::NotEqual { .. } | Test::Kind { .. } => None,
    }
}

/// Joins the tests that accept ranges which touch. Returns `tests` if that makes them no fewer.
fn fuse_ranges(tests: Vec<Test>) -> Vec<Test> {
    let mut fused = Vec::new();
    let mut spans = Vec::new();
    for &test in &tests {
        match ranges(test) {
            Some(accepted) => spans.extend(accepted),
            None => fused.push(test),
        }
    }
    join_touching(&mut spans);
    if let Some(test) = all_but_one_tag(&spans) {
        fused.push(test);
    } else {
        for span in spans {
            fused.push(Test::Range { low: *span.start(), high: *span.end() });
        }
    }
    if fused.len() < tests.len() { fused } else { tests }
}

/// Sorts `spans`, and joins those that overlap or are adjacent.
fn join_touching(spans: &mut Vec<RangeInclusive<u64>>) {
    spans.sort_by_key(|span| *span.start());
    spans.dedup_by(|next, kept| {
        let touches = *next.start() <= kept.end().saturating_add(1);
        if touches {
            *kept = *kept.start()..=*kept.end().max(next.end());
        }
        touches
    });
}

/// One test for the sorted `spans`, if all that they leave out is one tag in the top bits.
fn all_but_one_tag(spans: &[RangeInclusive<u64>]) -> Option<Test> {
    let [below, above] = spans else { return None };
    if *below.start() != 0 || *above.end() != u64::MAX {
        return None;
    }
    let gap_start = below.end() + 1;
    let gap_len = above.start() - gap_start;
    let is_tag = gap_len.is_power_of_two() && gap_start.is_multiple_of(gap_len);
    is_tag.then_some(Test::NotEqual { mask: gap_len.wrapping_neg(), value: gap_start })
}

/// Replaces the tests of a few bits by one, if the receivers that none of them accepts are exactly
/// those with one tag. Otherwise returns `tests`.
fn fuse_bits(tests: Vec<Test>) -> Vec<Test> {
    let mut of_tags = Vec::new();
    let mut others = Vec::new();
    let mut bits = 0;
    for &test in &tests {
        match test {
            Test::Equal { mask, .. } | Test::NotEqual { mask, .. }
                if mask.count_ones() <= MOST_TAG_BITS =>
            {
                of_tags.push(test);
                bits |= mask;
            }
            _ => others.push(test),
        }
    }
    if of_tags.len() < 2 || bits.count_ones() > MOST_TAG_BITS {
        return tests;
    }
    let rejected: Vec<_> = patterns_of(bits)
        .filter(|&pattern| !of_tags.iter().any(|test| test.accepts_bits(pattern)))
        .collect();
    let Some(&first) = rejected.first() else { return tests };

    // The rejected patterns are one tag if they have every combination of the bits in which they
    // differ. The bits in which they agree are then that tag.
    let differing = rejected.iter().fold(0, |differing, pattern| differing | (pattern ^ first));
    if rejected.len() != 1 << differing.count_ones() || differing == bits {
        return tests;
    }
    others.insert(0, Test::NotEqual { mask: bits & !differing, value: first & !differing });
    others
}

/// Every word that has no bit outside `bits`, from the highest down.
fn patterns_of(bits: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(bits), move |pattern| Some(pattern.checked_sub(1)? & bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fused(tests: &[Test]) -> Vec<Test> {
        let immediates: Vec<_> = tests.iter().map(|&test| Immediate { test, key: 0 }).collect();
        fuse(&immediates, |_| ()).iter().map(|immediate| immediate.test).collect()
    }

    #[test]
    fn common_taggings_take_one_test() {
        let tag = |tag: u64| Test::Equal { mask: 0xffff << 48, value: tag << 48 };
        let doubles = Test::Range { low: 0, high: (0xfff9 << 48) - 1 };
        let below = Test::Range { low: 0, high: (0xfffb << 48) - 1 };
        assert_eq!(fused(&[tag(0xfffa), doubles, tag(0xfff9)]), [below]);
        let but_one = Test::NotEqual { mask: 0xffff << 48, value: 0xfffb << 48 };
        assert_eq!(
            fused(&[below, Test::Equal { mask: 0xfffc << 48, value: 0xfffc << 48 }]),
            [but_one]
        );
        let low_bits = [(1, 1), (3, 2), (7, 4)].map(|(mask, value)| Test::Equal { mask, value });
        assert_eq!(fused(&low_bits), [Test::NotEqual { mask: 7, value: 0 }]);
    }

    #[test]
    fn fusing_changes_no_receivers_outcome() {
        let mut random = fastrand::Rng::with_seed(3);
        // Tags of three bits at either end, so that every receiver can be tried.
        let between_tags = u64::MAX >> 3 & !7;
        let mut receivers = Vec::new();
        for top in 0..8 {
            for bottom in 0..8 {
                receivers.push(top << 61 | bottom);
                receivers.push(top << 61 | between_tags | bottom);
            }
        }
        let mut shortened = 0;
        for _ in 0..3000 {
            let immediate = |_| {
                let mut mask = random.u64(1..8);
                let mut value = random.u64(..8) & mask;
                if !random.bool() {
                    mask <<= 61;
                    value <<= 61;
                }
                let test = match random.u8(..6) {
                    0 => Test::NotEqual { mask, value },
                    1 => Test::Range { low: value, high: value | (!0 >> random.u8(1..4)) },
                    _ => Test::Equal { mask, value },
                };
                Immediate { test, key: random.u64(..5) }
            };
            let immediates: Vec<_> = (0..5).map(immediate).collect();
            let fused = fuse(&immediates, |key| key == 0);
            shortened += usize::from(fused.len() < immediates.len());
            for &receiver in &receivers {
                let outcome = |all: &[Immediate]| {
                    let accepting =
                        all.iter().find(|immediate| immediate.test.accepts_bits(receiver));
                    accepting.map(|immediate| immediate.key == 0)
                };
                assert_eq!(
                    outcome(&fused),
                    outcome(&immediates),
                    "{receiver:#x} in {immediates:x?}"
                );
            }
        }
        assert!(shortened > 500, "{shortened}");
    }
}
