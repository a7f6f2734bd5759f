//! Fuses the tests for immediates that a stub treats alike: most often, all of them miss.
#![forbid(unsafe_code)]

use std::ops::RangeInclusive;

use crate::stubs::key::{Immediate, Test};

/// Tests of more bits than this are not tried against every value.
const MOST_TAG_BITS: u32 = 8;

/// Tests that send each receiver to the same `outcome` as `immediates` do. There may be fewer.
pub fn fuse<O: PartialEq>(immediates: &[Immediate], outcome: impl Fn(u64) -> O) -> Vec<Immediate> {
    let fuse_run = |run: &[Immediate]| {
        let (tests, key) = (Vec::from_iter(run.iter().map(|it| it.test)), run[0].key);
        fuse_bits(fuse_ranges(tests)).into_iter().map(move |test| Immediate { test, key })
    };
    immediates.chunk_by(|a, b| outcome(a.key) == outcome(b.key)).flat_map(fuse_run).collect()
}

/// The tests of a guard that admits only the immediates with `key`, if any have it. A receiver that
/// passes none of the tests is such an immediate, and so is one that first passes a test with `key`.
pub fn admitting_only(immediates: &[Immediate], key: u64) -> Option<Vec<Immediate>> {
    let last = immediates.iter().rposition(|immediate| immediate.key == key)?;
    let mut tests = immediates[..last].to_vec();
    for test in complement(immediates[last].test) {
        // Any other key will do.
        tests.push(Immediate { test, key: !key });
    }
    Some(tests)
}

/// Tests that together accept the receivers which `test` does not.
fn complement(test: Test) -> Vec<Test> {
    match test {
        Test::Equal { mask, value } => vec![Test::NotEqual { mask, value }],
        Test::NotEqual { mask, value } => vec![Test::Equal { mask, value }],
        Test::Range { low, high } => {
            let below = low.checked_sub(1).map(|high| Test::Range { low: 0, high });
            let above = high.checked_add(1).map(|low| Test::Range { low, high: u64::MAX });
            below.into_iter().chain(above).collect()
        }
    }
}

/// The receivers that a test accepts, if they are one range or two. A tag in the top bits is one.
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
        Test::Equal { .. } | Test::NotEqual { .. } => None,
    }
}

fn fuse_ranges(tests: Vec<Test>) -> Vec<Test> {
    let mut spans: Vec<_> = tests.iter().filter_map(|&test| ranges(test)).flatten().collect();
    spans.sort_by_key(|span| *span.start());
    spans.dedup_by(|next, span| {
        let touches = *next.start() <= span.end().saturating_add(1);
        if touches {
            *span = *span.start()..=*span.end().max(next.end());
        }
        touches
    });
    let mut fused: Vec<_> = tests.iter().copied().filter(|&test| ranges(test).is_none()).collect();
    // All but one tag.
    if let [below, above] = &spans[..]
        && (*below.start(), *above.end()) == (0, u64::MAX)
        && let (value, len) = (below.end() + 1, above.start() - below.end() - 1)
        && len.is_power_of_two()
        && value % len == 0
    {
        fused.push(Test::NotEqual { mask: len.wrapping_neg(), value });
    } else {
        fused
            .extend(spans.iter().map(|span| Test::Range { low: *span.start(), high: *span.end() }));
    }
    if fused.len() < tests.len() { fused } else { tests }
}

/// One test for all those of a few bits, if together they leave exactly one pattern of them.
fn fuse_bits(tests: Vec<Test>) -> Vec<Test> {
    let tag_mask = |test: &Test| match *test {
        Test::Equal { mask, .. } | Test::NotEqual { mask, .. } => {
            (mask.count_ones() <= MOST_TAG_BITS).then_some(mask)
        }
        Test::Range { .. } => None,
    };
    let (of_tags, mut fused): (Vec<Test>, Vec<Test>) =
        tests.iter().partition(|it| tag_mask(it).is_some());
    let bits = of_tags.iter().filter_map(tag_mask).fold(0, |bits, mask| bits | mask);
    if of_tags.len() < 2 || bits.count_ones() > MOST_TAG_BITS {
        return tests;
    }
    let patterns =
        std::iter::successors(Some(bits), |&it| it.checked_sub(1).map(|less| less & bits));
    let left: Vec<_> =
        patterns.filter(|&it| !of_tags.iter().any(|test| test.accepts(it))).collect();
    let Some(&first) = left.first() else { return tests };
    let free = left.iter().fold(0, |free, pattern| free | pattern ^ first);
    if left.len() != 1 << free.count_ones() || free == bits {
        return tests;
    }
    fused.insert(0, Test::NotEqual { mask: bits & !free, value: first & !free });
    fused
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fused(tests: &[Test]) -> Vec<Test> {
        let immediates: Vec<_> = tests.iter().map(|&test| Immediate { test, key: 0 }).collect();
        fuse(&immediates, |_| ()).iter().map(|it| it.test).collect()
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
        let receivers = Vec::from_iter(
            (0..128).map(|n: u64| (n & 7) << 61 | ((n >> 6) * (!7 >> 3 & !7)) | n >> 3 & 7),
        );
        let mut shortened = 0;
        for _ in 0..3000 {
            let immediate = |_| {
                let (mask, value) = (random.u64(1..8), random.u64(..8));
                let (mask, value) = if random.bool() {
                    (mask, value & mask)
                } else {
                    (mask << 61, (value & mask) << 61)
                };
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
                    all.iter().find(|it| it.test.accepts(receiver)).map(|it| it.key == 0)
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
