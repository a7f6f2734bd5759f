//! The two locked halves of a miss: before the resolver, and after it.

use crate::cache::tables::Entry;
use crate::link::links::Relink;
use crate::runtime::state::{FamilyId, State};
use crate::stubs::action::Exit;
use crate::types::case_set::Kind;
use crate::{Answer, Reason, SiteId};

/// What the resolver is told of whoever missed.
#[derive(Clone, Copy)]
pub struct Asker {
    pub family: FamilyId,
    /// `None` for a family's own lookup.
    pub site: Option<SiteId>,
    pub selector: u64,
    pub user_word: u64,
    pub fixed_key: Option<u64>,
}

/// All that is kept while the resolver runs. It owns and borrows nothing, so the resolver may do
/// anything, including never return.
#[derive(Clone, Copy)]
pub struct Question {
    pub asker: Asker,
    receiver_key: u64,
    /// The word that missed.
    origin: Option<u64>,
    /// How many invalidations the family had seen.
    stamp: u64,
}

impl Question {
    pub fn key(&self) -> u64 {
        self.asker.fixed_key.unwrap_or(self.receiver_key)
    }
}

/// The answer if the engine has it, or else what to ask the resolver.
pub type Begun = Result<Exit, Question>;

impl State {
    pub(crate) fn asker(&self, site: u32) -> Asker {
        let record = &self.sites.records[site];
        Asker {
            family: record.family,
            site: Some(self.sites.cell(site).id()),
            selector: record.selector,
            user_word: record.user_word,
            fixed_key: record.fixed_key(),
        }
    }

    fn ask(&mut self, asker: Asker, receiver_key: u64, origin: Option<u64>) -> Begun {
        self.stats.misses += 1;
        let stamp = self.family(asker.family).history.stamp();
        Err(Question { asker, receiver_key, origin, stamp })
    }

    /// A miss from machine code. `None` if no link, live or lately detached, has that origin.
    pub fn begin_at(&mut self, origin: u64, key: u64) -> Option<Begun> {
        let Some(link) = self.links.at(origin) else {
            return Some(self.ask(self.links.departed(origin)?, key, None));
        };
        let site = self.links.all[link].site;
        let Some(exit) = self.recall(site, key) else {
            return Some(self.ask(self.asker(site), key, Some(origin)));
        };
        self.reconcile(link, Relink::Grow);
        Some(Ok(exit))
    }

    /// A miss from a site's lookup.
    pub fn begin(&mut self, site: u32, key: u64) -> Begun {
        self.recall(site, key).map_or_else(|| self.ask(self.asker(site), key, None), Ok)
    }

    /// A miss from a family's lookup.
    pub fn begin_siteless(&mut self, family: FamilyId, selector: u64, key: u64) -> Begun {
        if let Some(entry) = self.family(family).tables.get(selector, key) {
            return Ok(entry.exit);
        }
        self.ask(Asker { family, site: None, selector, user_word: 0, fixed_key: None }, key, None)
    }

    /// Serves a miss from what the site already knows: its word was behind its record, another
    /// thread got there first, or it only wanted to count a new receiver.
    fn recall(&mut self, site: u32, key: u64) -> Option<Exit> {
        let (record, shape) = (&self.sites.records[site], self.shape_of(site));
        let (exit, tokens) = match (shape.kind, shape.case(key)) {
            (Kind::Chain, None) => {
                let misses = &mut self.sites.records[site].misses;
                *misses = misses.saturating_add(1);
                return None;
            }
            (Kind::Bound { exit, .. }, _) | (Kind::Chain, Some(exit)) => (exit, Vec::new()),
            // A case that is not a guard is only history. Copied to the shared table, it could
            // undo the invalidation of another site.
            (Kind::Megamorphic, Some(exit)) if shape.guards(key) => (exit, Vec::new()),
            (Kind::Megamorphic, _) => {
                let tables = &self.family(record.family).tables;
                let entry = tables.get(record.selector, record.fixed_key().unwrap_or(key))?;
                (entry.exit, entry.tokens.to_vec())
            }
        };
        self.cache(site, key, exit, &tokens);
        self.count(site, key);
        Some(exit)
    }

    /// Caches the resolver's answer, unless an invalidation overtook it (rule 6).
    pub fn finish(&mut self, question: &Question, answer: &Answer) {
        let Question { asker, receiver_key, origin, stamp } = *question;
        let (selector, key, exit) = (asker.selector, question.key(), answer.exit);
        let history = &self.family(asker.family).history;
        let overtaken = history.overtook(stamp, selector, key, exit, &answer.tokens);
        self.stats.overtaken += u64::from(overtaken);
        let keep = answer.cache && !overtaken;

        let Some(id) = asker.site else {
            if keep && !self.is_choked() {
                let tokens = answer.tokens[..].into();
                self.add_entry(asker.family, Entry { selector, key, exit, tokens });
            }
            return;
        };
        let Some(site) = self.sites.find(id) else { return };
        let relinked = keep && self.cache(site, receiver_key, exit, &answer.tokens);
        self.count(site, receiver_key);
        if let Some(link) = origin.filter(|_| !relinked).and_then(|at| self.links.at(at)) {
            self.reconcile(link, Relink::Grow);
        }
    }

    /// Keeps a current answer wherever the site's next call will look for it. Returns whether the
    /// site changed shape, and so has had its words reconciled.
    fn cache(&mut self, site: u32, key: u64, exit: Exit, tokens: &[u64]) -> bool {
        if self.is_choked() {
            return false;
        }
        let (record, shape) = (&self.sites.records[site], self.shape_of(site));
        let (family, selector) = (record.family, record.selector);
        let asked = record.fixed_key().unwrap_or(key);
        let is_new = shape.case(key).is_none();
        let learns = is_new && self.learns_receivers(site, shape);
        let entry = || Entry { selector, key: asked, exit, tokens: tokens.into() };
        match shape.kind {
            Kind::Chain if record.binds => self.reshape(site, Reason::Miss, |draft| {
                draft.kind = Kind::Bound { key: asked, exit };
                draft.add_tokens(asked, tokens);
                if learns {
                    draft.add_case(key, exit);
                }
            }),
            Kind::Bound { exit, .. } => {
                learns && self.reshape(site, Reason::Miss, |draft| draft.add_case(key, exit))
            }
            Kind::Chain if !is_new => false,
            Kind::Chain if shape.cases.len() >= record.limit.into() => {
                self.add_entry(family, entry());
                self.reshape(site, Reason::Miss, |draft| {
                    draft.kind = Kind::Megamorphic;
                    draft.set_hot(0);
                })
            }
            Kind::Megamorphic if !learns => {
                if !shape.guards(key) {
                    self.add_entry(family, entry());
                }
                false
            }
            // A site with a fixed key never learns here: it is megamorphic only once struck out.
            Kind::Chain | Kind::Megamorphic => self.reshape(site, Reason::Miss, |draft| {
                draft.add_case(key, exit);
                draft.add_tokens(key, tokens);
            }),
        }
    }

    fn count(&mut self, site: u32, key: u64) {
        if self.sites.records[site].counting {
            self.tallies.entry(site).or_default().count(key);
        }
    }
}
