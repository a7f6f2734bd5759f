use crate::address::CodePtr;
use std::collections::HashMap;

use super::*;
use crate::host_memory::HostMemory;
use crate::os::{Host, Os};
use crate::stubs::arrange::KeyKind;
use crate::stubs::key::{Step, Width};
use crate::sync::Garbage;

/// Shifted, strided and clustered keys.
const PATTERNS: [fn(u64) -> u64; 11] = [
    |id| id,
    |id| id << 8,
    |id| id << 16,
    |id| id << 32,
    |id| id << 44,
    |id| id << 48,
    |id| id.reverse_bits(),
    |id| 0x7f12_3456_7000 + id * 0x208,
    |id| 0x1000 + id * 48,
    |id| (id / 16) << 40 | (id % 16) << 4,
    |id| (id % 50) << 24 | (id / 50),
];

fn garbage() -> TableGarbage {
    TableGarbage::new(Arc::new(Garbage::new(0)))
}

/// A writer for a family whose keys are of this kind.
fn writer(kind: KeyKind) -> StubTableWriter {
    let mut layout = Layout::bare(Host::ABI.registers());
    match kind {
        KeyKind::Narrow => layout.key.path.steps.push(Step::And(u32::MAX.into())),
        KeyKind::Wide => {}
        KeyKind::Paired => layout.second_key = Some(layout.key.clone()),
    }
    StubTableWriter::new(Arc::new(layout))
}

fn lookup(table: &StubTableWriter, key: impl Into<Keys>) -> Option<Action> {
    // SAFETY: the table is alive, and nothing edits it meanwhile.
    table.generation()?.probe().find(key.into(), &unsafe { HostMemory::new() })
}

#[test]
fn agrees_with_a_map_under_random_edits() {
    let actions: [fn(u64) -> Action; 7] = [
        |_| Action::call(CodePtr(0x5000)),
        |word| Action::call(CodePtr(0x7f00_0000_0000 + (word & 0xffff))),
        |word| Action::call(CodePtr(word)),
        |data| Action::call_with(CodePtr(0x5000), data),
        |word| Action::constant(word % 3),
        |word| Action::field(Width::Bits32, word as i32),
        |word| Action::call_with(CodePtr(word), 0),
    ];
    for seed in 0..120 {
        let mut random = fastrand::Rng::with_seed(seed);
        let pattern = PATTERNS[seed as usize % PATTERNS.len()];
        let ids = 4 << random.u8(..8);
        let kind = [KeyKind::Narrow, KeyKind::Wide, KeyKind::Paired][random.usize(..3)];
        let seconds = PATTERNS[random.usize(..PATTERNS.len())];
        let mut table = writer(kind);
        let mut garbage = garbage();
        let mut model = HashMap::new();
        let mut action = actions[random.usize(..actions.len())];
        let mut held: Vec<Arc<StubTable>> = Vec::new();
        for _ in 0..1500 {
            // The keys of tombstones must be neither found in them nor refused.
            let tombstone = table
                .generation()
                .map(|table| table.probe().tombstone(random.usize(..2) * table.len()));
            let key =
                tombstone.filter(|_| random.u8(..10) == 0).unwrap_or(pattern(random.u64(..ids)));
            let second = if kind == KeyKind::Paired { seconds(random.u64(..4)) } else { 0 };
            let key = Keys { first: key, second };
            assert_eq!(lookup(&table, key), model.get(&key).copied(), "seed {seed}, {key:x?}");
            // As a stub would.
            if let Some(current) = table.generation().cloned().filter(|_| random.u8(..20) == 0) {
                if random.bool() {
                    table.note_stub_for(&current, &mut garbage);
                    assert!(held.iter().all(|old| Arc::ptr_eq(old, &current)
                        || !(0..old.len()).any(|bucket| old.has_answer(bucket))));
                }
                held.truncate(2);
                held.insert(0, current);
            }
            if model.remove(&key).is_some() {
                table.remove(key, &mut garbage);
            } else {
                let action = *model.entry(key).or_insert(action(random.u64(..)));
                table.insert(key, action, &mut garbage);
            }
            // SAFETY: the generation is held, and a record goes only after its key.
            let in_held =
                |old: &Arc<StubTable>| old.probe().find(key, &unsafe { HostMemory::new() });
            assert!(held.iter().filter_map(in_held).all(|found| model.get(&key) == Some(&found)));
            match random.u16(..1000) {
                0 => action = actions[random.usize(..actions.len())],
                1..20 => garbage.reclaim(garbage.engine.clock.end_tick(|| Ok(())).unwrap()),
                _ => {}
            }
        }
        assert!(
            model.iter().all(|(&key, &action)| lookup(&table, key) == Some(action)),
            "seed {seed}"
        );
    }
}

#[test]
fn any_keys_get_short_probes_from_few_generations() {
    for (index, pattern) in PATTERNS.into_iter().enumerate() {
        for (count, most_steps) in [(16, 0.13), (64, 0.1), (1000, 1.0), (16_000, 1.0)] {
            let mut table = writer(KeyKind::Narrow);
            let mut garbage = garbage();
            let mut generations = 0;
            let mut buckets_made = 0;
            for id in 0..count {
                let before = table.generation().cloned();
                table.insert(pattern(id).into(), Action::constant(id), &mut garbage);
                if let Some(new) = table
                    .generation()
                    .filter(|&new| !before.as_ref().is_some_and(|old| Arc::ptr_eq(old, new)))
                {
                    generations += 1;
                    buckets_made += new.len() as u64;
                }
            }
            let probe = table.generation().unwrap().probe();
            // SAFETY: the table is alive.
            let bucket =
                |key: u64| probe.locate(key.into(), &unsafe { HostMemory::new() }).unwrap().0;
            let steps: usize =
                (0..count).map(pattern).map(|key| bucket(key) - probe.home(key).unwrap()).sum();
            let figures = format!(
                "pattern {index}, {count} keys: {steps} steps, {generations} generations, {buckets_made} buckets"
            );
            assert!(steps as f64 <= most_steps * count as f64, "{figures}");
            assert!(generations <= 3 * count.ilog2() && buckets_made <= 64 * count, "{figures}");
        }
    }
}

#[test]
fn a_bucket_goes_to_another_key_only_after_a_grace_period() {
    for has_waited in [false, true] {
        let mut table = writer(KeyKind::Wide);
        let mut garbage = garbage();
        table.insert((1 << 40).into(), Action::constant(1), &mut garbage);
        let first = Arc::clone(table.generation().unwrap());
        let home = first.probe().home(1 << 40).unwrap();
        let rival = (1_u64 << 41..).find(|&key| first.probe().home(key) == Some(home)).unwrap();
        table.remove((1 << 40).into(), &mut garbage);
        if has_waited {
            garbage.reclaim(garbage.engine.clock.end_tick(|| Ok(())).unwrap());
        }
        table.insert(rival.into(), Action::constant(2), &mut garbage);
        assert_eq!(first.has_answer(home), has_waited);
        assert_eq!(lookup(&table, rival), Some(Action::constant(2)));
    }
}

#[test]
fn any_two_words_are_told_apart() {
    for (firsts, seconds) in
        PATTERNS.into_iter().flat_map(|first| PATTERNS.map(|second| (first, second)))
    {
        let mut table = writer(KeyKind::Paired);
        let mut garbage = garbage();
        let key = |id: u64| Keys { first: firsts(id / 24), second: seconds(id % 24) };
        for id in 0..600 {
            table.insert(key(id), Action::constant(id), &mut garbage);
        }
        assert!((0..600).all(|id| lookup(&table, key(id)) == Some(Action::constant(id))));
    }
}

#[test]
fn a_key_that_folds_like_another_is_not_taken_for_it() {
    let mut table = writer(KeyKind::Paired);
    let mut garbage = garbage();
    let mut keys = vec![Keys { first: 5, second: 0 }];
    table.insert(keys[0], Action::constant(0), &mut garbage);
    // Each is made to collide under the pairing of the moment, until there is none left to try.
    for id in 1..40 {
        let mixed = table.generation().unwrap().probe().fold(Keys { first: 0, second: id });
        let rival = Keys { first: 5_u64.wrapping_sub(mixed), second: id };
        assert_eq!(lookup(&table, rival), None);
        table.insert(rival, Action::constant(id), &mut garbage);
        keys.push(rival);
    }
    let found = Vec::from_iter(keys.iter().map_while(|&key| lookup(&table, key)));
    assert_eq!(found, Vec::from_iter((0..32).map(Action::constant)));
    for key in keys {
        table.remove(key, &mut garbage);
    }
    assert!(table.len == 0);
}
