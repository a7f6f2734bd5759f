//! Random cold tables, in the memory of a [`Space`].

use fastrand::Rng;

use super::coverage::Way;
use super::random::pick;
use super::scenario::Scenario;
use super::space::Space;
use super::tables::RandomTables;
use crate::stubs::action::Action;
use crate::stubs::cold::{
    CASE_CALLS, CASE_KEY, CASE_NEXT, CASE_ORIGIN, CASE_SECOND, CASE_VALUE, COLD_CALLS, ColdProbe,
};
use crate::stubs::eval::displace;
use crate::stubs::key::Keys;
use crate::stubs::plan::{Counter, Otherwise};
use crate::stubs::table::Payload;

/// The words in a cold case.
const CASE_WORDS: usize = CASE_VALUE as usize / 8 + 1;

/// A cold table, with the cases of the patch point under test and of others.
#[derive(Debug)]
pub struct RandomColdTable {
    pub probe: ColdProbe,
    /// The origin of the patch point under test.
    pub origin: u64,
    /// The table and its action records are at this address and above.
    pub start: u64,
    /// The cases of all the chains. Each chain starts at the last of its cases here.
    cases: Vec<ColdCase>,
}

/// One key of one patch point.
#[derive(Debug)]
struct ColdCase {
    address: u64,
    origin: u64,
    key: Keys,
    action: Action,
}

impl ColdCase {
    fn counter(&self) -> Counter {
        Counter::new(displace(self.address, CASE_CALLS)).unwrap()
    }

    /// The number of calls that the case will still serve.
    fn calls_left(&self, space: &Space) -> u64 {
        COLD_CALLS.saturating_sub(space.read(self.counter().get()).unwrap())
    }
}

/// Replaces the scenario's plan with a cold table, for a patch point with this `origin`.
pub fn put_in_cold_table(
    scenario: &mut Scenario,
    origin: u64,
    rng: &mut Rng,
    space: &Space,
) -> ColdProbe {
    scenario.cases.clear();
    scenario.otherwise = Otherwise::Miss;
    scenario.remainder = None;
    scenario.tables = RandomTables::default();

    let start = space.allocate(0, 0);
    let bits = pick(rng, &[1, 1, 2, 5, 9]);
    let probe = ColdProbe { buckets: space.words(&vec![0; 1 << bits], rng.bool()), bits };
    let mut table = RandomColdTable { probe, origin, start, cases: Vec::new() };
    for (origin, key) in origins_and_keys(origin, &scenario.keys, rng) {
        let action = pick(rng, &scenario.answers);
        let by_record = || {
            let record = scenario.tables.record(space, &scenario.layout, action);
            Payload::Mixed.value_of_record(record)
        };
        let value = Payload::Mixed.value(action).unwrap_or_else(by_record);
        let case =
            ColdCase { address: space.words(&[0; CASE_WORDS], rng.bool()), origin, key, action };
        // A site's receivers often have one key, so the nearly spent cases run out during the test.
        let calls =
            pick(rng, &[0, 0, 0, COLD_CALLS - 2, COLD_CALLS - 1, COLD_CALLS, COLD_CALLS + 1]);
        table.link(space, case, calls, value);
    }
    scenario.cold = Some(table);
    probe
}

/// The origin and the key of each case of a table, in any order. No two have both the same.
fn origins_and_keys(own_origin: u64, keys: &[Keys], rng: &mut Rng) -> Vec<(u64, Keys)> {
    // Only the low half of an origin is hashed, so the second of these is always in the same chain.
    let origins = [
        own_origin,
        own_origin ^ 1 << rng.u8(32..64),
        own_origin ^ 1 << rng.u8(..32),
        own_origin ^ 3 << rng.u8(..31),
    ];
    let mut pairs = Vec::new();
    for origin in origins {
        let count = pick(rng, &[0, 2, 8, 24, 24]);
        pairs.extend(rng.choose_multiple(keys, count).into_iter().map(|&key| (origin, key)));
    }
    rng.shuffle(&mut pairs);
    pairs
}

impl RandomColdTable {
    /// Fills in the words of `case`, and puts it at the start of its chain.
    fn link(&mut self, space: &Space, case: ColdCase, calls: u64, value: u64) {
        let bucket = self.probe.buckets + 8 * self.probe.bucket(case.origin) as u64;
        for (offset, word) in [
            (CASE_CALLS, calls),
            (CASE_ORIGIN, case.origin),
            (CASE_KEY, case.key.first),
            (CASE_SECOND, case.key.second),
            (CASE_NEXT, space.read(bucket).unwrap()),
            (CASE_VALUE, value),
        ] {
            space.write(displace(case.address, offset), word);
        }
        space.write(bucket, case.address);
        self.cases.push(case);
    }

    /// The counter of each case.
    pub fn counters(&self) -> impl Iterator<Item = Counter> {
        self.cases.iter().map(ColdCase::counter)
    }

    /// The action for a call with `key`, from the plain list of cases. It is `None` for a miss.
    pub fn answer(&self, space: &Space, key: Keys) -> Option<Action> {
        let case = self.case_for(key)?;
        (case.calls_left(space) > 0).then_some(case.action)
    }

    /// How the search for `key` ends, and then what it meets on its way.
    pub fn ways(&self, space: &Space, key: Keys) -> Vec<Way> {
        let bucket = self.probe.bucket(self.origin);
        let chain = self.cases.iter().rev().filter(|case| self.probe.bucket(case.origin) == bucket);
        let passed =
            Vec::from_iter(chain.take_while(|case| (case.origin, case.key) != (self.origin, key)));

        let mut ways = match self.case_for(key) {
            None if passed.is_empty() => vec!["empty chain"],
            None => vec!["no cold case"],
            Some(case) => match case.calls_left(space) {
                0 => vec!["spent case"],
                1 => vec!["cold case", "last call"],
                _ => vec!["cold case"],
            },
        };
        if passed.iter().any(|case| case.key == key) {
            ways.push("past another origin");
        }
        if passed.iter().any(|case| case.origin == self.origin) {
            ways.push("past another key");
        }
        ways
    }

    fn case_for(&self, key: Keys) -> Option<&ColdCase> {
        self.cases.iter().find(|case| case.origin == self.origin && case.key == key)
    }
}
