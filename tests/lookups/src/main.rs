//! All that an interpreter uses, with no thread, clock, file or output, so that it runs on bare
//! wasm32. A check that fails is a panic. `scripts/platforms wasm32` runs it under Node.

use std::cell::Cell;

use picache::{
    Action, Ending, Engine, Family, Key, Operand, Program, Scope, Site, SiteOptions, SiteState,
    Tables, Value,
};

const SELECTOR: u64 = 9;

/// Keys and answers that differ only above the width of a 32-bit pointer.
fn wide(number: u64) -> u64 {
    number << 40 | 0x1234
}

fn answer(key: u64, second_key: u64) -> Action {
    Action::constant(!key ^ second_key << 1)
}

fn family(engine: &Engine) -> Family {
    let resolver = |miss: &mut picache::Miss<'_>| answer(miss.key(), miss.second_key());
    engine.family(Key::arg(0), resolver).second_key(Key::arg(1)).build().unwrap()
}

fn address<T>(place: &T) -> u64 {
    std::ptr::from_ref(place) as u64
}

fn peeks_follow_lookups_through_every_state(engine: &Engine) {
    let site = family(engine).site_with(SELECTOR, SiteOptions::new().limit(4)).unwrap();
    for met in 1..=40 {
        assert_eq!(site.peek(wide(met)), None);
        for key in (1..=met).rev().map(wide) {
            assert_eq!(site.lookup2(key, 0), answer(key, 0));
        }
        assert!((1..=met).map(wide).all(|key| site.peek(key) == Some(answer(key, 0))));
        let state = match met {
            1 => SiteState::Monomorphic,
            2..=4 => SiteState::Polymorphic,
            _ => SiteState::Hashed,
        };
        assert_eq!(site.profile().state, state);
    }
    assert_eq!(site.peek2(wide(1), wide(2)), None);
    site.lookup2(wide(1), wide(2));
    assert_eq!(site.peek2(wide(1), wide(2)), Some(answer(wide(1), wide(2))));
}

fn warm_site(family: &Family, classes: u64) -> Site {
    let site = family.site(SELECTOR);
    (0..2 * classes).for_each(|call| _ = site.lookup2(wide(call % classes), 0));
    site
}

fn invalidation_fires_watches_and_memory_returns(engine: &Engine) {
    for classes in [2, 20] {
        let family = family(engine);
        let (site, watch) = (warm_site(&family, classes), engine.watch(5));
        watch.add_case(&site, &site.profile().cases[0]).unwrap();
        assert_eq!(family.invalidate(Scope::key(wide(0))).unwrap().watches, [5]);
        assert_eq!([0, 1].map(|class| site.peek(wide(class)).is_some()), [false, true]);
        assert!(engine.stats().garbage_bytes > 0);
        // SAFETY: there is one thread, and it is in no lookup.
        unsafe { engine.reclaim(engine.epoch().unwrap()) }.unwrap();
        assert_eq!(engine.stats().garbage_bytes, 0);
    }
}

fn relocation_moves_keys(engine: &Engine) {
    let family = family(engine);
    let site = warm_site(&family, 20);
    let moved = |word| if word == wide(3) { wide(99) } else { word };
    // SAFETY: as for reclaiming.
    unsafe { family.relocate(|_, word| Some(moved(word))) }.unwrap();
    assert_eq!([3, 99].map(|class| site.peek(wide(class))), [None, Some(answer(wide(3), 0))]);
}

fn dispatch_reads_objects_and_vtables(engine: &Engine) {
    let vtables = [[0, 0x100_u64], [0, 0x200], [0, 0x300]];
    let family = engine.family(Key::arg(0).load64(0), |_| Action::constant(0));
    let family = family.tables(Tables::new().vtable_inline(0)).build().unwrap();
    let site = family.site_with(SELECTOR, SiteOptions::new().limit(1).vtable(1)).unwrap();
    let objects = vtables.each_ref().map(address);
    // SAFETY: an object is one word, which points to its vtable.
    let actions = objects.each_ref().map(|object| unsafe { site.dispatch(address(object)) });
    assert_eq!(actions[2], Action::call(0x300 as *const ()));
}

fn a_handler_stores_and_loads(engine: &Engine) {
    let family = family(engine);
    let field = Value::arg(0).plus(Operand::Offset);
    let swap = Program::new().store64(&field, 0, Value::arg(1)).returns(field.load64(0));
    let swap = family.handler(&swap).unwrap().action(0, 0, 8);
    let object = [wide(1), wide(2)].map(Cell::new);
    // SAFETY: the object has a field at that offset, which may be written.
    let ending = unsafe { family.run(swap, &mut [address(&object), wide(3)], &[]) };
    assert_eq!((ending, object[1].get()), (Ok(Ending::Return(Some(wide(2)))), wide(3)));
}

fn main() {
    for engine in [Engine::new().unwrap(), Engine::for_lookups().unwrap()] {
        peeks_follow_lookups_through_every_state(&engine);
        invalidation_fires_watches_and_memory_returns(&engine);
        relocation_moves_keys(&engine);
        dispatch_reads_objects_and_vtables(&engine);
        a_handler_stores_and_loads(&engine);
        assert_eq!(family(&engine).site(SELECTOR).entry().err(), engine.patching().err());
    }
}

#[test]
fn it_passes_on_this_target_too() {
    main();
}
