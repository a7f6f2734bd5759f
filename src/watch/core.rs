//! Adding to watches, and firing them (rule `watches`).

use std::sync::{Arc, Mutex, PoisonError};

use super::watches::Watched;
use crate::cache::SiteCell;
use crate::engine::EngineCore;
use crate::error::Error;
use crate::family::{FamilyCore, FamilyState};
use crate::id::{ConditionId, FamilyId};
use crate::link::{CodeHeap, WatchState};
use crate::observe::Case;
use crate::selection::Selection;

/// Dropping it takes its conditions out of their families.
pub struct WatchCore {
    engine: Arc<EngineCore>,
    state: Arc<WatchState>,
    /// Locked only under a family's lock, so a fork never finds it held.
    /// Each has its family's serial number, since that may be retired first (rule `retiring-families`).
    conditions: Mutex<Vec<(FamilyId, u64, ConditionId)>>,
}

impl WatchCore {
    pub fn new(engine: Arc<EngineCore>, user_word: u64) -> WatchCore {
        WatchCore {
            engine,
            state: Arc::new(WatchState::new(user_word)),
            conditions: Mutex::default(),
        }
    }

    pub fn engine(&self) -> &Arc<EngineCore> {
        &self.engine
    }

    #[inline]
    pub fn state(&self) -> &WatchState {
        &self.state
    }

    fn add(&self, family: &FamilyCore, state: &mut FamilyState, watched: Watched) {
        let id = state.watches.add(&self.state, watched);
        self.conditions.lock().unwrap_or_else(PoisonError::into_inner).push((
            family.id(),
            family.serial,
            id,
        ));
    }

    pub fn add_token(&self, family: &FamilyCore, token: u64) {
        let watched = Watched { answer: None, tokens: [token].into() };
        self.add(family, &mut family.state.lock(), watched);
    }

    pub fn add_case(&self, family: &FamilyCore, site: &SiteCell, case: &Case) -> Result<(), Error> {
        // Both stay locked while the answer moves, so a sweep finds it here or there.
        let shard = family.shard(site.shard()).lock();
        let mut state = family.state.lock();
        let (cases, action) = (shard.cache.case_set(site.slot()).cases(), case.action);
        let answer = |key, tokens| Watched {
            answer: Some((family.subject(case.selector, key), action)),
            tokens,
        };

        let mut all = Vec::new();
        if cases.selector == case.selector && cases.answers().any(|it| it == (case.keys(), action))
        {
            // What a bound site's receivers run is the answer for its binding's key.
            let bound = cases.binding().map(|(key, _)| key).filter(|&key| key != case.keys());
            let keys = bound.into_iter().chain([case.keys()]);
            all.extend(keys.map(|key| answer(key, cases.tokens_of(key).collect())));
        } else {
            let in_table =
                state.tables.get(case.selector, case.keys()).filter(|it| it.case.action == action);
            let tokens = match in_table {
                Some(answer) => answer.tokens.clone(),
                None if mutant!("watch-ignores-site") => [5].into(),
                None => return Err(Error::StaleCase),
            };
            all.push(answer(case.keys(), tokens));
        }
        // The answer may have been removed and resolved again, with other tokens or another binding,
        // and the case does not say which it had.
        let may_have_removed = |selection: &Selection| match selection {
            Selection::Token(_) => true,
            Selection::Key(_) | Selection::Pair { .. } if shard.cache.binds(site.slot()) => true,
            _ => all.iter().any(|it| it.is_in(selection)),
        };
        if state.history.overtook(case.stamp, may_have_removed) && !mutant!("watch-ignores-history")
        {
            return Err(Error::StaleCase);
        }
        all.into_iter().for_each(|watched| self.add(family, &mut state, watched));
        Ok(())
    }
}

impl Drop for WatchCore {
    fn drop(&mut self) {
        for &(family, serial, id) in
            self.conditions.get_mut().unwrap_or_else(PoisonError::into_inner).iter()
        {
            if let Some(family) = self.engine.find_family_by_serial(family, serial) {
                family.state.lock().watches.remove(id);
            }
        }
    }
}

impl FamilyState {
    /// Adds the user words of those that had not fired. The family stays locked until their gates are
    /// closed, since another sweep would find nothing to close and wait for nothing.
    pub(crate) fn fire_watches(
        &mut self,
        engine: &EngineCore,
        selection: &Selection,
        fired: &mut Vec<u64>,
    ) {
        let matching = self.watches.take_matching(selection).into_iter();
        let fire = match engine.backend {
            Some(backend) => backend.fire,
            None => |_: &mut CodeHeap, watch: &WatchState| watch.fire(),
        };
        fired.extend(
            matching.filter(|it| fire(&mut engine.linker.lock(), it)).map(|it| it.user_word),
        );
    }
}
