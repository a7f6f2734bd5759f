//! Evenly spaced keys, such as the addresses of classes of one size, do not cluster in the table that
//! a peek searches. The table is read as the manual's page on interpreters describes.
#![cfg(target_pointer_width = "64")]

use picache::{Action, Engine, Key, Site, SiteOptions};

#[repr(C)]
struct Cached {
    key: u64,
    second_key: u64,
    kind: u32,
    offset: i32,
    code: *const *const Table,
}

#[repr(C)]
struct View {
    count: usize,
    first: Cached,
}

#[repr(C)]
struct Table {
    multiplier: u64,
    second_multiplier: u64,
    shift: u32,
    mask: u32,
    buckets: *const *const Cached,
}

/// The site's table. It lasts until the next reclaim.
fn table_of(site: &Site) -> &Table {
    // SAFETY: the site is megamorphic, so its view leads to a table.
    unsafe { &**(**site.as_ptr().cast::<*const View>()).first.code }
}

/// How many buckets a peek reads for each key that is in the table, and the longest stretch with no
/// null bucket, which a peek for an absent key may read.
fn probes(table: &Table) -> (Vec<usize>, usize) {
    let mask = table.mask as usize;
    let mut for_hits = Vec::new();
    let (mut run, mut longest_run) = (0, 0);
    for index in 0..=mask {
        // SAFETY: the table has that bucket, which is null or points to a case.
        let bucket = unsafe { (*table.buckets.add(index)).as_ref() };
        run = if bucket.is_some() { run + 1 } else { 0 };
        longest_run = longest_run.max(run);
        if let Some(case) = bucket.filter(|case| case.kind != 0) {
            let first = case.key.wrapping_mul(table.multiplier);
            let hash = first.wrapping_add(case.second_key.wrapping_mul(table.second_multiplier));
            for_hits.push(1 + (index.wrapping_sub((hash >> table.shift) as usize) & mask));
        }
    }
    (for_hits, longest_run)
}

#[track_caller]
fn assert_spread(site: &Site, stride: u64) {
    let (for_hits, longest_run) = probes(table_of(site));
    let (keys, total) = (for_hits.len(), for_hits.iter().sum::<usize>());
    assert!(keys > 50, "the table has only {keys} keys");
    assert!(total <= 2 * keys, "stride {stride:#x}: {total} probes for {keys} keys");
    assert!(longest_run <= 40, "stride {stride:#x}: a run of {longest_run} among {keys} keys");
}

fn megamorphic_site() -> Site {
    let family = Engine::for_lookups().unwrap().family(Key::arg(0), |_| Action::constant(1));
    let family = family.second_selector(Key::arg(1)).build().unwrap();
    family.site_with(1, SiteOptions::new().limit(1)).unwrap()
}

/// Adds evenly spaced words, as keys or as second words, and checks the table as it grows.
fn fill(site: &Site, stride: u64, count: u64, is_second: bool) {
    for index in 1..=count {
        let word = index.wrapping_mul(stride).wrapping_add(0x5555_0000_0000);
        let (key, second_key) = if is_second { (7, word) } else { (word, 7) };
        site.lookup2(key, second_key);
        if index % 100 == 0 {
            assert_spread(site, stride);
        }
    }
}

#[test]
fn keys_at_the_usual_strides_are_spread() {
    let sizes = (1..=64).map(|words| 8 * words);
    for stride in sizes.chain((0..54).map(|power| 1 << power)) {
        fill(&megamorphic_site(), stride, 600, stride % 3 == 0);
    }
}

/// The stride that `multiplier` turns into `step`.
fn stride_giving(step: u64, multiplier: u64) -> u64 {
    // Newton's method finds the inverse of an odd number, doubling the right bits each time.
    let mut inverse = multiplier;
    for _ in 0..5 {
        inverse = inverse.wrapping_mul(2_u64.wrapping_sub(multiplier.wrapping_mul(inverse)));
    }
    step.wrapping_mul(inverse)
}

#[test]
fn keys_at_the_worst_strides_for_the_tables_own_hash_are_spread() {
    // All in one bucket, in three buckets, and side by side in a table of 2,048.
    for step in [1, u64::MAX / 3 + 2, 1 << 53] {
        for is_second in [false, true] {
            let site = megamorphic_site();
            fill(&site, 16, 300, is_second);
            let table = table_of(&site);
            let multiplier = if is_second { table.second_multiplier } else { table.multiplier };
            fill(&site, stride_giving(step, multiplier), 600, is_second);
        }
    }
}
