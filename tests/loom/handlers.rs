//! A handler's own code (rule `barrier-before-pointer`), and tables with keys of two words
//! (rule `table-generations`).

use picache::{Action, CodePtr, Engine, Key, Operand, Program, Site, SiteOptions, Value, model};

use crate::vm::{SELECTOR, is_cold};

fn call(entry: CodePtr, first: u64, second: u64) -> Action {
    // SAFETY: the keys load nothing, and each model keeps its engine until it has joined its threads.
    unsafe { model::call(entry, &[first, second]) }
}

/// The handler that `second` is the number of, or else a call or a constant made of both words.
fn answer(first: u64, second: u64, handler: Option<picache::Handler>) -> Action {
    match handler {
        Some(handler) => handler.action(first, 0, 8),
        None if first == 0 => Action::call((0x1000 + 16 * second) as *const u8),
        None => Action::constant(first << 8 | second),
    }
}

/// A megamorphic site whose stub has a mixed table, and its entry.
fn site() -> (Site, CodePtr) {
    let family = Engine::new().unwrap().family(Key::arg(0), |miss| {
        answer(miss.key(), miss.second_key(), miss.find_handler(miss.second_key() as u32))
    });
    let family = family.second_key(Key::arg(1)).build().unwrap();
    let site = family.site_with(SELECTOR, SiteOptions::new().limit(1)).unwrap();
    [0, 1, 0].into_iter().for_each(|first| _ = site.lookup2(first, 1));
    let entry = site.entry().unwrap();
    drop(family.engine().epoch().unwrap());
    (site, entry)
}

#[test]
fn a_new_handler_is_run_from_a_record_and_after_a_miss() {
    // Some of these keys go in the table that the stub has, and some start another.
    (2..6).for_each(|first| {
        model::check(move || {
            let (site, entry) = site();
            let program = Program::new().returns(Value::arg(0).plus(Operand::Offset).load64(0));
            let handler = site.family().handler(&program).unwrap();
            let (number, family) = (handler.number().into(), site.family().clone());
            let adder = model::spawn(move || family.lookup2(SELECTOR, first, number));
            assert_eq!(call(entry, first, number), answer(first, number, Some(handler)));
            adder.join().unwrap();
        })
    });
}

#[test]
fn adding_two_words_against_a_reader_of_the_same_first() {
    for second in [0, 2] {
        model::check(move || {
            let (site, entry) = site();
            let family = site.family().clone();
            let adder = model::spawn(move || family.lookup2(SELECTOR, 0, 2));
            assert_eq!(call(entry, 0, second), answer(0, second, None), "wrong method");
            adder.join().unwrap();
        });
    }
}

/// A cold case is like an answer in a mixed table. The family has no such table here, so the cold
/// stub is the first to need the code of a built-in handler too.
#[test]
fn a_handler_is_run_from_a_cold_case() {
    model::check(|| {
        let family = Engine::new().unwrap().family(Key::arg(0), |miss| {
            answer(miss.key(), miss.second_key(), miss.find_handler(miss.second_key() as u32))
        });
        let site = family.second_key(Key::arg(1)).build().unwrap().site(SELECTOR);
        let entry = site.entry().unwrap();
        let program = Program::new().returns(Value::arg(0).plus(Operand::Offset).load64(0));
        let handler = site.family().handler(&program).unwrap();
        let number = handler.number().into();
        site.lookup2(1, 1);
        site.lookup2(1, number);
        assert!(is_cold(&site));
        assert_eq!(call(entry, 1, 1), answer(1, 1, None));
        assert_eq!(call(entry, 1, number), answer(1, number, Some(handler)));
    });
}
