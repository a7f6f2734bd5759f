//! An index from the words that an invalidation can name to the records that may have such an
//! answer.
//!
//! The records are called *holders*: they are case sets, a table's answers, or a watch's
//! conditions. A *posting* says that one holder has one [`Term`].
//!
//! Every miss adds to an index, so adding must be cheap. It appends postings to a log, and links
//! each into the chain of its hash bucket. Removing a holder touches none of its postings, and only
//! marks them *dead*. Dead postings are unlinked as searches pass them, and dropped when the log is
//! rebuilt.

use super::Selection;
use crate::id::Id;
use crate::stubs::action::{Action, MIXER};
use crate::stubs::key::{Keys, SecondWord};
use crate::util::digest::Digest;
use crate::util::shrink::trim;

/// The end of a chain of postings.
const END: u32 = u32::MAX;
const FEWEST_BUCKETS: usize = 64;

/// A word that can be searched for, hashed together with what it is used as. Two terms may collide,
/// so a search gives candidates, which the caller must test.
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
    /// The position of the next posting in the same bucket, or `END`.
    next: u32,
}

/// An index of holders whose ids have the type `H`.
pub struct AnswerIndex<H> {
    /// The position of each bucket's newest posting, or `END`.
    buckets: Vec<u32>,
    /// All postings, in the order that they were added. Those of one holder are together.
    log: Vec<Posting<H>>,
    /// For each holder, the position at which its postings start. Earlier postings with its id
    /// belonged to an earlier holder, and are dead. `END` if the holder is not in the index.
    starts: Vec<u32>,
    /// The number of holders in the index.
    live: usize,
    /// The number of holders that have been removed since the log was rebuilt.
    dead: usize,
}

impl<H> Default for AnswerIndex<H> {
    fn default() -> Self {
        AnswerIndex { buckets: Vec::new(), log: Vec::new(), starts: Vec::new(), live: 0, dead: 0 }
    }
}

impl<H: Id + Ord> AnswerIndex<H> {
    /// Starts on a holder that is not in the index. Its terms, at least one, are [added](Self::add)
    /// next.
    #[inline]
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

    /// Adds a term to the holder that was opened last.
    #[inline]
    pub fn add(&mut self, holder: H, term: Term) {
        if self.log.len() == self.log.capacity() {
            self.reserve();
        }
        let bucket = term.0.bucket(self.buckets.len());
        let next = std::mem::replace(&mut self.buckets[bucket], self.log.len() as u32);
        self.log.push(Posting { term, holder, next });
    }

    /// Adds the terms of one answer's key and action, to the holder that was opened last.
    #[inline]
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
        // Growing by doubling would make the log the largest part of a site's memory.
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

    /// Drops the dead postings, if more holders are dead than live.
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
                return self.fewer_holders(Term::key(key), Term::selector(selector));
            }
            Selection::Target(code) => {
                let mut holders = self.all_with(Term::call(code));
                holders.append(&mut self.all_with(Term::code_operand(code)));
                // A case set may have both terms.
                holders.sort_unstable();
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

    /// The holders of whichever term has fewer. Both are searched with a limit that doubles, so
    /// this takes about as long as the shorter search alone.
    fn fewer_holders(&mut self, first: Term, second: Term) -> Vec<H> {
        let mut limit = 8;
        loop {
            if let Some(holders) = self.search(first, limit).or_else(|| self.search(second, limit))
            {
                return holders;
            }
            limit *= 2;
        }
    }

    fn all_with(&mut self, term: Term) -> Vec<H> {
        self.search(term, usize::MAX).unwrap_or_default()
    }

    /// The holders of `term`, unless there are more than about `limit`.
    fn search(&mut self, term: Term, limit: usize) -> Option<Vec<H>> {
        let mut found = Vec::new();
        let bucket = term.0.bucket(self.buckets.len());
        let mut previous = END;
        let mut position = self.buckets[bucket];
        while position != END {
            let Posting { term: own, holder, next } = self.log[position as usize];
            let is_dead = position < self.starts[holder.index()];
            if is_dead {
                // Unlink it, so that no later search passes it.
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

    /// Every holder, in the order that they were added.
    fn all(&mut self) -> Vec<H> {
        self.shrink();
        let mut holders = Vec::new();
        for (position, posting) in (0..).zip(&self.log) {
            if position == self.starts[posting.holder.index()] {
                holders.push(posting.holder);
            }
        }
        holders
    }

    /// Drops dead postings, and makes a bucket for each live one.
    #[cold]
    fn rebuild(&mut self) {
        if std::mem::take(&mut self.dead) > 0 {
            let mut position = 0;
            let mut kept = 0;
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
        let mut index = AnswerIndex::default();
        let mut model = BTreeMap::new();
        for _ in 0..20_000 {
            let holder = CaseSetId::at(random.usize(..200));
            if model.remove(&holder).is_some() {
                index.remove(holder);
            } else {
                let selector = random.u64(..9);
                let keys = [(); 2].map(|()| random.u64(..30) << 48);
                index.open(holder);
                index.add(holder, Term::selector(selector));
                for key in keys {
                    index.add(holder, Term::key(key));
                }
                model.insert(holder, (selector, keys));
            }
            let selector = random.u64(..9);
            let key = random.u64(..30) << 48;
            let mut found = |selection| {
                let mut holders = index.holders(&selection);
                holders.sort_unstable();
                holders
            };
            let those = |is_wanted: &dyn Fn(u64, &[u64; 2]) -> bool| -> Vec<_> {
                let wanted =
                    model.iter().filter(|(_, (selector, keys))| is_wanted(*selector, keys));
                wanted.map(|(&holder, _)| holder).collect()
            };
            let of_key = those(&|_, keys| keys.contains(&key));
            let of_selector = those(&|own, _| own == selector);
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
