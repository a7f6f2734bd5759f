//! One shard's case sets, each with the list of the sites that have it.
//!
//! An invalidation finds the sets that it affects through an index, and then their sites through
//! those lists. A set that has lost its last site is *idle*: a site may take it up again, and
//! otherwise a reclaim frees it. It cannot be freed at once, since a lookup may still be reading
//! it, unless it was never *published* to lookups.

use super::case_set::{CaseSet, Cases};
use super::draft::Draft;
use super::site_record::SiteRecord;
use crate::id::{CaseSetId, SiteIndex};
use crate::selection::{AnswerIndex, Selection, Term};
use crate::stubs::key::SecondWord;
use crate::sync::{Garbage, Idle, Tick};
use crate::util::digest::Digest;
use crate::util::interner::{Interned, Interner};
use crate::util::slab::Slab;
use crate::words::WordMapper;

/// A shard's site records, through which the lists of sites run.
type Sites = Slab<SiteIndex, SiteRecord>;

struct SetRecord {
    set: CaseSet,
    /// The head of the list of its sites. `None` if it is idle.
    first_site: Option<SiteIndex>,
    /// Some site's cell has pointed to it.
    was_published: bool,
}

impl Interned for SetRecord {
    fn digest(&self) -> Digest {
        self.set.digests().whole
    }
}

/// All of one shard's case sets, found by their content.
pub struct CaseSets {
    /// The set of every unlinked site. It has no id and is in no index, since it has no answer to
    /// remove.
    unlinked: CaseSet,
    all: Interner<CaseSetId, SetRecord>,
    /// The sets that some site has, and some idle ones that a site may come back to.
    index: AnswerIndex<CaseSetId>,
    idle: Idle<CaseSetId>,
    second_word: SecondWord,
}

impl CaseSets {
    pub fn new(second_word: SecondWord) -> CaseSets {
        CaseSets {
            unlinked: CaseSet::new(Cases::UNLINKED, Cases::UNLINKED.digests()),
            all: Interner::default(),
            index: AnswerIndex::default(),
            idle: Idle::default(),
            second_word,
        }
    }

    /// The set with this id, or with no id that of an unlinked site.
    #[inline]
    pub fn get(&self, id: Option<CaseSetId>) -> &CaseSet {
        id.map_or(&self.unlinked, |id| &self.all[id].set)
    }

    /// As [`get`](Self::get), for a site's cell to point to.
    #[inline]
    pub fn get_to_publish(&mut self, id: Option<CaseSetId>) -> &CaseSet {
        let Some(id) = id else { return &self.unlinked };
        let record = &mut self.all[id];
        record.was_published = true;
        &record.set
    }

    /// Finds or makes the set of a linked site with these cases. A site must [join](Self::join) it
    /// next.
    #[inline]
    pub fn intern(&mut self, cases: Cases<'_>, garbage: &Garbage) -> CaseSetId {
        let digests = cases.digests();
        let id = match self.all.find(digests.whole, |record| record.set.cases() == cases) {
            Some(id) if self.all[id].first_site.is_some() => return id,
            Some(id) => {
                self.idle.revive(id, garbage);
                id
            }
            None => {
                let set = CaseSet::new(cases, digests);
                self.all.insert(SetRecord { set, first_site: None, was_published: false })
            }
        };
        if !self.index.has(id) {
            add_to_index(&mut self.index, id, cases, self.second_word);
        }
        id
    }

    /// Puts `site` on the list of a set.
    #[inline]
    pub(super) fn join(&mut self, id: CaseSetId, sites: &mut Sites, site: SiteIndex) {
        sites.push_front(&mut self.all[id].first_site, site);
    }

    /// Takes `site` off the list of a set, after its cell has been pointed at another.
    ///
    /// If the set falls idle, it leaves the index unless a site `may_return` to it. One that has
    /// only gained a case often does, as when it has met a class that will not live long.
    pub(super) fn leave(
        &mut self,
        id: CaseSetId,
        sites: &mut Sites,
        site: SiteIndex,
        may_return: bool,
        garbage: &Garbage,
    ) {
        let record = &mut self.all[id];
        sites.unlist(&mut record.first_site, site);
        if record.first_site.is_some() {
            return;
        }
        if !safeguard!("case-set-freed-at-once", record.was_published) {
            return self.free(id);
        }
        if !may_return {
            self.index.remove(id);
        }
        self.idle.insert(
            id,
            record.set.heap_bytes() + size_of::<SetRecord>() + size_of::<CaseSetId>(),
            garbage,
        );
    }

    /// Each set in use that may have an answer in `selection`, with the first of its sites.
    pub fn find(
        &mut self,
        selection: &Selection,
    ) -> impl Iterator<Item = (Cases<'_>, Option<SiteIndex>)> {
        let mut ids = self.index.holders(selection);
        // An idle set leaves the index once a search has met it, so that no later search passes it.
        for idle in ids.extract_if(.., |id| self.all[*id].first_site.is_none()) {
            self.index.remove(idle);
        }
        ids.into_iter().map(|id| (self.all[id].set.cases(), self.all[id].first_site))
    }

    /// Replaces a set that is in use, under the same id, if `mapper` changes any of its words.
    /// Returns whether it did. Its sites' cells must then be published again before any lookup. The
    /// old set is freed with no grace period, since only a relocation changes words, and the world
    /// is stopped for it.
    pub fn map_words(
        &mut self,
        id: CaseSetId,
        mapper: &mut WordMapper<'_>,
        draft: &mut Draft,
    ) -> bool {
        let old = self.all[id].set.cases();
        draft.start_from_mapped(old, mapper);
        let mapped = draft.cases();
        if mapped == old {
            return false;
        }
        self.all.edit(id, |record| record.set = CaseSet::new(mapped, mapped.digests()));
        self.index.remove(id);
        add_to_index(&mut self.index, id, mapped, self.second_word);
        true
    }

    /// The first of the sites that have a set.
    pub(super) fn first_site(&self, id: CaseSetId) -> Option<SiteIndex> {
        self.all[id].first_site
    }

    /// Frees the sets that became idle before `epoch` was taken.
    pub fn reclaim(&mut self, epoch: Tick, garbage: &Garbage) {
        for id in self.idle.reclaim(epoch, garbage) {
            self.free(id);
        }
        self.index.shrink();
        if self.all.shrink() {
            self.index.trim_ids();
        }
    }

    fn free(&mut self, id: CaseSetId) {
        if self.index.has(id) {
            self.index.remove(id);
        }
        self.all.remove(id);
    }

    /// Whether any set waits for a later reclaim.
    pub fn has_garbage(&self) -> bool {
        !self.idle.is_empty()
    }
}

/// Indexes a set under every word by which an invalidation could name one of its answers.
fn add_to_index(
    index: &mut AnswerIndex<CaseSetId>,
    id: CaseSetId,
    cases: Cases<'_>,
    second_word: SecondWord,
) {
    index.open(id);
    index.add(id, Term::selector(cases.selector));
    for (key, action) in cases.answers() {
        index.add_answer(id, key, second_word, action);
    }
    for &(_, token) in cases.tokens() {
        index.add(id, Term::token(token));
    }
}
