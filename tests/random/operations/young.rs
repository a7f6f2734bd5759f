//! Which words a minor collection is shown: all that are young, and none that is old and has not been
//! cached again.

use std::rc::Rc;

use picache::{Fate, WordRole};

use super::{calls, reclaiming, relocating, slots};
use crate::assumptions;
use crate::call::{self, Mischief};
use crate::checks;
use crate::collection::Words;
use crate::coverage::{self, Seen};
use crate::guard::Guard;
use crate::oracle::{TOKENS, Table};
use crate::scopes::Answers;
use crate::vm::{Binding, Record, Vm};

/// The words that a minor collection is shown, if it moves none and promotes none.
fn young_words(vm: &Vm, table: &Rc<Table>) -> Option<Words> {
    let mut shown = Words::new();
    let fate = |role, word| {
        shown.insert((role, word));
        let is_old = table.old_words.borrow().contains(&(role, word));
        if is_old { Fate::Old(word) } else { Fate::Young(word) }
    };
    // SAFETY: the only thread is here, any call under way is in its resolver or its callee, and no
    // word moves.
    let report = unsafe { table.family()?.relocate_young(fate) }.unwrap();
    assert_eq!((report.sites, report.watches), (vec![], vec![]));
    checks::reasons(vm, &[]);
    assumptions::disturb(vm, table, Answers::All);
    slots::note_relocated(vm, table);
    Some(shown)
}

/// Calls a few receivers between two minor collections. The second is shown no old word but theirs.
pub fn after_a_few_calls(vm: &Vm) -> Option<()> {
    let (table, selector, class) = vm.any_send();
    relocating::collect_young(vm, &table, selector, class)?;
    // The words of a detached call count as young until it is reclaimed.
    reclaiming::reclaim_now(vm)?;
    young_words(vm, &table)?;

    let handle = vm.any_site().filter(|it| Rc::ptr_eq(&it.record.table, &table))?;
    let record = &handle.record;
    let (target, way) = calls::any_way_into(vm, &handle);
    let mut cached = Words::new();
    let before = checks::profile(vm, &handle);
    for _ in 0..vm.dice.below(3) {
        let class = record.any_class(&vm.dice);
        call::perform(vm, &target, way, class, Mischief::none());
        cached.extend(words_of_call(record, class));
    }
    // A case that is forgotten is kept anew, for its report.
    let after = checks::answers(&checks::profile(vm, &handle));
    let has_forgotten = checks::answers(&before).iter().any(|answer| !after.contains(answer));
    if has_forgotten || vm.plan.tidies {
        return None;
    }

    let shown = young_words(vm, &table)?;
    let old = table.old_words.borrow();
    let stray = Vec::from_iter(shown.intersection(&old).filter(|word| !cached.contains(word)));
    assert!(stray.is_empty(), "{stray:x?} are old, and no call has cached them again");
    coverage::note_if(!shown.is_disjoint(&old), Seen::OldWordCachedAgain);
    coverage::note_if(!shown.is_superset(&old), Seen::OldWordPassedOver);
    Some(())
}

/// Every word that a call of `class` at the site could cache.
fn words_of_call(record: &Record, class: usize) -> Words {
    let table = &record.table;
    let asked = if let Binding::Class(own) = record.binding { own } else { class };
    let method = table.method(record.selector, asked);
    let mut words = Words::from([(WordRole::Selector, table.selector_word(record.selector))]);
    for (key, second) in [table.keys(class), table.keys(asked)] {
        words.insert((WordRole::Key, key));
        match table.guard {
            Guard::OneWord => {}
            Guard::SecondKey => _ = words.insert((WordRole::Key, second)),
            Guard::SecondSelector => _ = words.insert((WordRole::Selector, second)),
        }
    }
    let tokens = (0..TOKENS).filter(|&token| method.depends_on(token));
    words.extend(tokens.map(|token| (WordRole::Token, table.token_word(token))));
    words.extend(table.reference_of(method.action).map(|word| (WordRole::Reference, word)));
    words
}
