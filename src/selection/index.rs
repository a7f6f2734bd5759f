//! From what an invalidation names to the case sets, or table answers, that may hold it.
//!
//! A miss adds to an index, so adding is cheap: it appends postings to a log, and chains each from
//! a bucket. Removing touches no posting. Dead ones are dropped as searches pass them, and when the
//! log is rebuilt.

use super::Selection;
use crate::id::Id;
use crate::stubs::action::{Action, MIXER};
use crate::stubs::key::{Keys, SecondWord};
use crate::util::interner::Digest;
use crate::util::shrink::trim;
use crate::util::slab::sort_downwards;

const END: u32 = u32::MAX;
const FEWEST_BUCKETS: usize = 64;

/// A hash of a word that can be searched for, and of its role.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Term(Digest);

impl Term {
    #[inline]
    fn new(role: u64, word: u64) -> Term {
        Term(Digest::default().with(word ^ role.wrapping_mul(MIXER)))
    }

    fn key(key: u64) -> Term {
        Term::new(1, key)
    }

    pub fn selector(selector: u64) -> Term {
        Term::new(2, selector)
    }

    pub fn token(token: u64) -> Term {
        Term::new(3, token)
    }

    /// A plain call of `code`.
    fn call(code: u64) -> Term {
        Term::new(4, code)
    }

    /// Any other action with `code` among its operands.
    fn code_operand(code: u64) -> Term {
        Term::new(5, code)
    }

    /// Exactly this action. For a plain call, the same posting serves a search for its target.
    #[inline]
    fn action(action: Action) -> Term {
        action.callee().map_or_else(|| Term::new(6, action.digest()), Term::call)
    }
}

struct Posting<H> {
    term: Term,
    holder: H,
    next: u32,
}

pub struct Index<H> {
    buckets: Vec<u32>,
    log: Vec<Posting<H>>,
    /// By holder, where its postings start. Earlier ones with its id are dead, and at `END` all are.
    starts: Vec<u32>,
    live: usize,
    dead: usize,
}

impl<H> Default for Index<H> {
    fn default() -> Self {
        Index { buckets: Vec::new(), log: Vec::new(), starts: Vec::new(), live: 0, dead: 0 }
    }
}

impl<H: Id + Ord> Index<H> {
    /// Starts on a holder that is not in the index. Its terms, at least one, are [added](Self::add) next.
    #[inline(always)]
    pub fn open(&mut self, holder: H) {
        if self.log.len() >= 2 * self.buckets.len() {
            self.rebuild();
        }
        if self.starts.len() <= holder.index() {
            self.starts.resize((holder.index() + 1).next_multiple_of(64), END);
        }
        self.starts[holder.index()] = self.log.len() as u32;
        self.live += 1;
    }

    #[inline(always)]
    pub fn add(&mut self, holder: H, term: Term) {
        if self.log.len() == self.log.capacity() {
            self.reserve();
        }
        let bucket = term.0.bucket(self.buckets.len());
        let next = std::mem::replace(&mut self.buckets[bucket], self.log.len() as u32);
        self.log.push(Posting { term, holder, next });
    }

    #[inline(always)]
    pub fn add_answer(&mut self, holder: H, key: Keys, second_word: SecondWord, action: Action) {
        self.add(holder, Term::key(key.first));
        match second_word {
            SecondWord::Absent => {}
            SecondWord::Key => self.add(holder, Term::key(key.second)),
            SecondWord::Selector => self.add(holder, Term::selector(key.second)),
        }
        self.add(holder, Term::action(action));
        if action.callee().is_none() {
            for code in action.codes() {
                self.add(holder, Term::code_operand(code));
            }
        }
    }

    #[cold]
    fn reserve(&mut self) {
        assert!(self.log.len() < END as usize / 2, "picache indexes at most 2^31 words");
        // Doubling would make this the largest part of a site's memory.
        self.log.reserve_exact(self.log.len() / 4 + 64);
    }

    #[inline]
    pub fn has(&self, holder: H) -> bool {
        self.starts.get(holder.index()).is_some_and(|&start| start != END)
    }

    pub fn remove(&mut self, holder: H) {
        self.starts[holder.index()] = END;
        self.live -= 1;
        self.dead += 1;
    }

    /// Drops the dead postings, if they are most.
    pub fn shrink(&mut self) {
        if self.dead > self.live {
            self.rebuild();
        }
    }

    /// Gives back the room of ids that are not in use. It may go through all of them, so it is for
    /// when the holders' slab has shrunk.
    pub fn trim_ids(&mut self) {
        // No posting may be left with an id that is trimmed.
        if self.dead > 0 {
            self.rebuild();
        }
        trim(&mut self.starts, |&start| start == END);
    }

    /// Each holder that may have an answer in `selection`, once.
    #[inline]
    pub fn holders(&mut self, selection: &Selection) -> Vec<H> {
        if self.live == 0 { Vec::new() } else { self.find_holders(selection) }
    }

    fn find_holders(&mut self, selection: &Selection) -> Vec<H> {
        let term = match *selection {
            Selection::All | Selection::Pairs(_) => return self.all(),
            Selection::Pair { selector, key } => {
                // Whichever has fewer holders, found in about the time that those take.
                let either = |limit| {
                    let by_key = self.search(Term::key(key), limit);
                    by_key.or_else(|| self.search(Term::selector(selector), limit))
                };
                return (3..).map(|power| 1 << power).find_map(either).unwrap_or_default();
            }
            Selection::Target(code) => {
                let mut holders = self.all_with(Term::call(code));
                holders.append(&mut self.all_with(Term::code_operand(code)));
                // A case set may have both terms.
                sort_downwards(&mut holders);
                holders.dedup();
                return holders;
            }
            Selection::Key(key) => Term::key(key),
            Selection::Selector(selector) => Term::selector(selector),
            Selection::Action(action) => Term::action(action),
            Selection::Token(token) => Term::token(token),
        };
        self.all_with(term)
    }

    fn all_with(&mut self, term: Term) -> Vec<H> {
        self.search(term, usize::MAX).unwrap_or_default()
    }

    /// The holders of `term`, unless there are more than about `limit`.
    fn search(&mut self, term: Term, limit: usize) -> Option<Vec<H>> {
        let mut found = Vec::new();
        let bucket = term.0.bucket(self.buckets.len());
        let (mut previous, mut position) = (END, self.buckets[bucket]);
        while position != END {
            let Posting { term: own, holder, next } = self.log[position as usize];
            if position < self.starts[holder.index()] {
                match previous {
                    END => self.buckets[bucket] = next,
                    _ => self.log[previous as usize].next = next,
                }
            } else {
                // A holder's postings are together in the log, and so in a chain.
                if own == term && found.last() != Some(&holder) {
                    found.push(holder);
                }
                previous = position;
            }
            if found.len() > limit {
                return None;
            }
            position = next;
        }
        Some(found)
    }

    fn all(&mut self) -> Vec<H> {
        self.shrink();
        let is_first =
            |&(position, it): &(u32, &Posting<H>)| position == self.starts[it.holder.index()];
        (0..).zip(&self.log).filter(is_first).map(|(_, posting)| posting.holder).collect()
    }

    /// Drops dead postings, and makes a bucket for each live one.
    #[cold]
    fn rebuild(&mut self) {
        if std::mem::take(&mut self.dead) > 0 {
            let (mut position, mut kept) = (0, 0);
            self.log.retain(|posting| {
                let start = &mut self.starts[posting.holder.index()];
                let is_live = position >= *start;
                if position == *start {
                    *start = kept;
                }
                position += 1;
                kept += u32::from(is_live);
                is_live
            });
            self.log.shrink_to(4 * self.log.len().max(FEWEST_BUCKETS));
        }
        self.buckets = vec![END; self.log.len().max(FEWEST_BUCKETS)];
        let buckets = &mut self.buckets[..];
        for (position, posting) in (0..).zip(&mut self.log) {
            posting.next =
                std::mem::replace(&mut buckets[posting.term.0.bucket(buckets.len())], position);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::id::CaseSetId;

    #[test]
    fn agrees_with_a_map_while_ids_are_reused() {
        let mut random = fastrand::Rng::with_seed(5);
        let (mut index, mut model) = (Index::default(), BTreeMap::new());
        for _ in 0..20_000 {
            let holder = CaseSetId::at(random.usize(..200));
            if model.remove(&holder).is_some() {
                index.remove(holder);
            } else {
                let (selector, keys) = (random.u64(..9), [(); 2].map(|()| random.u64(..30) << 48));
                index.open(holder);
                index.add(holder, Term::selector(selector));
                keys.iter().for_each(|&key| index.add(holder, Term::key(key)));
                model.insert(holder, (selector, keys));
            }
            let (selector, key) = (random.u64(..9), random.u64(..30) << 48);
            let mut found = |selection| {
                let mut holders = index.holders(&selection);
                holders.sort_unstable();
                holders
            };
            let those = |is_wanted: &dyn Fn(u64, &[u64; 2]) -> bool| -> Vec<_> {
                model.iter().filter(|(_, it)| is_wanted(it.0, &it.1)).map(|it| *it.0).collect()
            };
            let (of_key, of_selector) =
                (those(&|_, keys| keys.contains(&key)), those(&|own, _| own == selector));
            match random.u8(..8) {
                0 => assert_eq!(found(Selection::All), those(&|_, _| true)),
                1 => {
                    assert!(
                        [of_key, of_selector].contains(&found(Selection::Pair { selector, key }))
                    )
                }
                _ => assert_eq!(found(Selection::Key(key)), of_key),
            }
        }
        assert!(index.log.len() < 2000, "dead postings stay: {}", index.log.len());
    }
}
