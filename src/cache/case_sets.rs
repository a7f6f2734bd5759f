//! One shard's case sets, interned by content, each with the list of its sites.

use super::case_set::{CaseSet, Cases};
use super::draft::Draft;
use super::sites::SiteRecord;
use crate::id::{CaseSetId, SiteIndex};
use crate::selection::{Index, Selection, Term};
use crate::stubs::key::SecondWord;
use crate::sync::{Garbage, Idle, Tick};
use crate::util::interner::{Digest, Interned, Interner};
use crate::util::slab::Slab;
use crate::words::Words;

struct Record {
    set: CaseSet,
    first_site: Option<SiteIndex>,
    next: Option<CaseSetId>,
}

impl Interned<CaseSetId> for Record {
    #[inline]
    fn digest(&self) -> Digest {
        self.set.digest()
    }

    fn next(&self) -> Option<CaseSetId> {
        self.next
    }

    fn set_next(&mut self, next: Option<CaseSetId>) {
        self.next = next;
    }
}

pub struct CaseSets {
    /// Has no id and is in no index, since nothing can be removed from it.
    unlinked: CaseSet,
    all: Interner<CaseSetId, Record>,
    /// The sets that some site has, and some idle ones that a site may come back to.
    index: Index<CaseSetId>,
    idle: Idle<CaseSetId>,
}

impl CaseSets {
    pub fn new() -> CaseSets {
        let (all, index, idle, digests) = Default::default();
        CaseSets { unlinked: CaseSet::new(Cases::UNLINKED, digests), all, index, idle }
    }

    #[inline]
    pub fn get(&self, id: Option<CaseSetId>) -> &CaseSet {
        id.map_or(&self.unlinked, |id| &self.all[id].set)
    }

    /// The set with these cases, which are some. A site must [join](Self::join) it next.
    #[inline(always)]
    pub fn intern(
        &mut self,
        cases: Cases<'_>,
        second_word: SecondWord,
        garbage: &Garbage,
    ) -> CaseSetId {
        let digests = cases.digests();
        let id = match self.all.find(digests[1], |record| record.set.cases() == cases) {
            Some(id) if self.all[id].first_site.is_some() => return id,
            Some(id) => {
                self.idle.revive(id, garbage);
                if self.index.has(id) {
                    return id;
                }
                id
            }
            None => self.all.insert(Record {
                set: CaseSet::new(cases, digests),
                first_site: None,
                next: None,
            }),
        };
        add_to_index(&mut self.index, id, cases, second_word);
        id
    }

    /// Replaces each set in use whose words have moved, under the same id. Its sites must be
    /// published again before the next lookup. Returns whether there were any.
    pub fn relocate(&mut self, words: &mut Words, draft: &mut Draft) -> bool {
        let index = &mut self.index;
        self.all.edit_all(|id, Record { set, first_site, .. }| {
            let has_moved = first_site.is_some() && draft.relocate(set.cases(), words);
            if has_moved {
                *set = CaseSet::new(draft.cases(), draft.cases().digests());
                index.remove(id);
                add_to_index(index, id, draft.cases(), words.second_word());
            }
            has_moved
        })
    }

    #[inline(always)]
    pub(super) fn join(
        &mut self,
        id: CaseSetId,
        sites: &mut Slab<SiteIndex, SiteRecord>,
        site: SiteIndex,
    ) {
        sites.push_front(&mut self.all[id].first_site, site);
    }

    /// The site's cell already points elsewhere. One that has gained a case `may_return`, as when it
    /// has met a class that will not live long.
    pub(super) fn leave(
        &mut self,
        id: CaseSetId,
        sites: &mut Slab<SiteIndex, SiteRecord>,
        site: SiteIndex,
        may_return: bool,
        garbage: &Garbage,
    ) {
        let Record { set, first_site, .. } = &mut self.all[id];
        sites.unlist(first_site, site);
        if first_site.is_none() {
            if mutant!("case-set-freed-at-once") {
                self.index.remove(id);
                self.all.remove(id);
                return;
            }
            if !may_return {
                self.index.remove(id);
            }
            self.idle.insert(
                id,
                set.heap_bytes() + size_of::<Record>() + size_of::<CaseSetId>(),
                garbage,
            );
        }
    }

    /// Each set in use that may have an answer in `selection`, with the first of its sites.
    #[inline]
    pub fn find(
        &mut self,
        selection: &Selection,
    ) -> impl Iterator<Item = (Cases<'_>, Option<SiteIndex>)> {
        let (mut ids, all) = (self.index.holders(selection), &self.all);
        // No later search need pass them.
        ids.extract_if(.., |id| all[*id].first_site.is_none()).for_each(|id| self.index.remove(id));
        ids.into_iter().map(move |id| (all[id].set.cases(), all[id].first_site))
    }

    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        for id in self.idle.reclaim(epoch, garbage) {
            if self.index.has(id) {
                self.index.remove(id);
            }
            self.all.remove(id);
        }
        self.index.shrink();
        if self.all.shrink() {
            self.index.trim_ids();
        }
    }

    /// Whether any set waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !self.idle.is_empty()
    }
}

#[inline(always)]
fn add_to_index(
    index: &mut Index<CaseSetId>,
    id: CaseSetId,
    cases: Cases<'_>,
    second_word: SecondWord,
) {
    index.open(id);
    index.add(id, Term::selector(cases.selector));
    for case in cases.list {
        index.add_answer(id, case.key, second_word, case.action);
    }
    if cases.extras.is_some() {
        add_extras_to_index(index, id, cases, second_word);
    }
}

#[inline(never)]
fn add_extras_to_index(
    index: &mut Index<CaseSetId>,
    id: CaseSetId,
    cases: Cases<'_>,
    second_word: SecondWord,
) {
    if let Some((key, action)) = cases.binding() {
        index.add_answer(id, key, second_word, action);
    }
    for &(_, token) in cases.tokens() {
        index.add(id, Term::token(token));
    }
}
