//! A site's *record*: the part of it that only the holder of its shard's lock uses.

use super::policy::{PolicyState, SiteRules};
use crate::id::{CaseSetId, SiteIndex};
use crate::stubs::dispatch::Route;
use crate::table::Refusals;
use crate::util::slab::{ListNode, Listed};
use crate::words::{WordMapper, WordRole};

/// A site as the VM has asked for it, once its options have been checked.
pub struct SiteSpec {
    pub rules: SiteRules,
    pub user_word: u64,
    pub counting: bool,
}

/// All of a site but its cell, its counters and its machine code.
#[derive(Clone)]
pub(super) struct SiteRecord {
    pub rules: SiteRules,
    pub user_word: u64,
    pub policy_state: PolicyState,
    /// The site's case set. `None` while it is unlinked.
    pub set: Option<CaseSetId>,
    /// How often the site's plan has changed, for its profile.
    pub patches: u32,
    /// The VM still has its `Site`. Attachments and slots keep the record without that.
    pub has_handle: bool,
    /// The VM has read its profile, and so may have built upon any of its cases.
    pub has_shown_profile: bool,
    pub refusals: Refusals,
    /// Its place among the sites that have the same case set.
    node: ListNode<SiteIndex>,
}

impl SiteRecord {
    pub fn new(spec: &SiteSpec) -> SiteRecord {
        SiteRecord {
            rules: spec.rules,
            user_word: spec.user_word,
            policy_state: PolicyState::new(spec.counting),
            set: None,
            patches: 0,
            has_handle: true,
            has_shown_profile: false,
            refusals: Refusals::default(),
            node: ListNode::ALONE,
        }
    }

    /// Replaces each of the VM's words in the record by what `mapper` gives.
    pub fn map_words(&mut self, mapper: &mut WordMapper<'_>) {
        self.rules.selector = mapper.word(WordRole::Selector, self.rules.selector);
        self.user_word = mapper.user_word(self.user_word);
        self.rules.route = match mapper.route(self.rules.route) {
            // A word that has died becomes zero, and no itable has a row for the interface zero.
            Route::Itable { interface: 0, .. } => Route::Hashed,
            route => route,
        };
    }
}

impl Listed<SiteIndex> for SiteRecord {
    fn node(&self) -> ListNode<SiteIndex> {
        self.node
    }

    fn node_mut(&mut self) -> &mut ListNode<SiteIndex> {
        &mut self.node
    }
}
