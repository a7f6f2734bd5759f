//! Watches and watchpoints.

use picache::{
    Action, Case, CodePtr, Engine, Error, Family, Key, Report, Scope, Site, SiteOptions,
};
#[cfg(machine_code)]
use picache_testkit::asm;
#[cfg(machine_code)]
use picache_testkit::block::{MEMORIES, Memory};
#[cfg(machine_code)]
use picache_testkit::gates::Gated;

const SELECTOR: u64 = 7;
const KEY: u64 = 1;
const WORD: u64 = 99;

fn code(key: u64) -> CodePtr {
    ((0x1000 * key) as *const u8).into()
}

fn family(engine: &Engine) -> Family {
    let family = engine
        .family(Key::arg(0), |miss| Action::call(code(miss.key())).depends_on(100 + miss.key()));
    family.build().unwrap()
}

/// A site that has met [`KEY`], and that case.
fn profiled(options: SiteOptions) -> (Site, Case) {
    let site = family(&Engine::new().unwrap()).site_with(SELECTOR, options).unwrap();
    site.lookup(KEY);
    let case = site.profile().cases[0];
    (site, case)
}

type Change = fn(&Family, u64) -> Result<Report, Error>;

/// Every way to invalidate the answer for a key.
const CHANGES: [Change; 8] = [
    |family, key| family.invalidate(Scope::key(key)),
    |family, key| family.invalidate(Scope::selector(SELECTOR + key - KEY)),
    |family, key| family.invalidate(Scope::pair(SELECTOR, key)),
    |family, key| family.invalidate(Scope::target(code(key))),
    |family, key| family.invalidate(Scope::token(100 + key)),
    |family, key| family.invalidate(Scope::matching(&|case| case.key == key)),
    |family, key| family.retarget(code(key), code(50)),
    |family, key| family.replace(Action::call(code(key)), Action::constant(0)),
];

/// What may become of a site, short of losing its answer to a redefinition.
const FATES: [fn(Site) -> Option<Site>; 4] = [
    Some,
    |site| Some(site).inspect(|site| (2..20).for_each(|key| _ = site.lookup(key))),
    |site| Some(site).inspect(|site| assert!(site.reset().unwrap().watches.is_empty())),
    |_| None,
];

#[test]
fn a_matching_invalidation_fires_a_watch_whatever_its_site_has_become() {
    for (change, fate) in CHANGES.into_iter().flat_map(|it| FATES.map(|fate| (it, fate))) {
        let (site, case) = profiled(SiteOptions::new());
        let (family, watch) = (site.family().clone(), site.family().engine().watch(WORD));
        watch.add_case(&site, &case).unwrap();
        #[cfg(machine_code)]
        let gates = MEMORIES.map(|memory| Gated::new(family.engine(), &watch, memory));
        let _site = fate(site);

        assert_eq!(change(&family, KEY + 1).unwrap().watches, []);
        assert!(!watch.has_fired());
        #[cfg(machine_code)]
        assert!(gates.iter().all(Gated::is_open));
        assert_eq!(change(&family, KEY).unwrap().watches, [WORD]);
        assert!(watch.has_fired());
        #[cfg(machine_code)]
        assert!(!gates.iter().any(Gated::is_open));
        assert_eq!(family.invalidate(Scope::all()).unwrap().watches, []);
        #[cfg(machine_code)]
        assert!(!Gated::new(family.engine(), &watch, Memory::Ours).is_open());
    }
}

#[test]
fn a_case_that_was_invalidated_since_it_was_read_is_stale() {
    for (change, fate) in CHANGES.into_iter().flat_map(|it| FATES.map(|fate| (it, fate))) {
        let (site, case) = profiled(SiteOptions::new());
        let family = site.family().clone();
        change(&family, KEY).unwrap();
        // It may even have the same answer again, which may now mean something else.
        let site = fate(site).unwrap_or_else(|| family.site(SELECTOR));
        site.lookup(KEY);
        assert_eq!(family.engine().watch(WORD).add_case(&site, &case), Err(Error::StaleCase));
    }
}

#[test]
fn a_case_is_stale_though_it_came_back_with_another_token_or_binding() {
    let (site, case) = profiled(SiteOptions::new());
    site.family().invalidate(Scope::token(100 + KEY)).unwrap();
    site.lookup_with(KEY, |_| case.action.depends_on(5));
    assert_eq!(site.family().engine().watch(WORD).add_case(&site, &case), Err(Error::StaleCase));

    let (site, first) = profiled(SiteOptions::new().bound().counting(true));
    site.lookup(2);
    let case = site.profile().cases[1];
    site.family().invalidate(Scope::key(KEY)).unwrap();
    site.lookup_with(2, |_| first.action);
    assert_eq!(site.profile().cases[0].action, case.action);
    assert_eq!(site.family().engine().watch(WORD).add_case(&site, &case), Err(Error::StaleCase));
}

#[test]
fn other_invalidations_leave_a_case_fresh_while_they_are_remembered() {
    let (site, case) = profiled(SiteOptions::new().limit(1));
    let (family, watch) = (site.family(), site.family().engine().watch(WORD));
    site.lookup(2);
    (0..256).for_each(|_| drop(family.invalidate(Scope::key(2))));
    assert_eq!(watch.add_case(&site, &case), Ok(()));
    family.invalidate(Scope::key(2)).unwrap();
    assert_eq!(watch.add_case(&site, &case), Err(Error::StaleCase));
    assert_eq!(watch.add_case(&site, &site.profile().cases[0]), Ok(()));
    assert_eq!(family.invalidate(Scope::site(&site)).unwrap().watches, [WORD]);
}

#[test]
fn an_answer_in_the_hashed_table_can_be_watched() {
    let family = family(&Engine::new().unwrap());
    let (watch, mut cases) = (family.engine().watch(WORD), Vec::new());
    family.lookup(SELECTOR, KEY);
    family.visit(|case| cases.push(*case));
    watch.add_case(&family.site(SELECTOR), &cases[0]).unwrap();
    assert_eq!(family.invalidate(Scope::token(100 + KEY)).unwrap().watches, [WORD]);
}

#[test]
fn a_bound_sites_receivers_depend_on_its_binding() {
    let (site, _) = profiled(SiteOptions::new().bound().counting(true));
    site.lookup(2);
    let watch = site.family().engine().watch(WORD);
    watch.add_case(&site, &site.profile().cases[1]).unwrap();
    assert_eq!(site.family().invalidate(Scope::token(100 + KEY)).unwrap().watches, [WORD]);
}

#[test]
fn one_watch_holds_tokens_of_several_families() {
    let engine = Engine::new().unwrap();
    let families = [family(&engine), family(&engine)];
    for scope in [Scope::token(6), Scope::all()] {
        let watch = engine.watch(WORD);
        (0..2).for_each(|index| watch.add_token(&families[index], 5 + index as u64).unwrap());
        for unrelated in
            [Scope::token(6), Scope::key(5), Scope::selector(5), Scope::matching(&|_| true)]
        {
            assert_eq!(families[0].invalidate(unrelated).unwrap().watches, []);
        }
        let mut batch = engine.batch();
        batch.invalidate(&families[1], scope).unwrap();
        batch.invalidate(&families[0], Scope::token(5)).unwrap();
        assert_eq!(batch.finish().unwrap().watches, [WORD]);
    }
    let stranger = family(&Engine::new().unwrap());
    assert!(matches!(engine.watch(WORD).add_token(&stranger, 5), Err(Error::WrongOwner { .. })));
}

#[test]
#[cfg(machine_code)]
fn a_watchpoint_keeps_its_watch_and_closes_when_it_is_dropped() {
    let (site, case) = profiled(SiteOptions::new());
    let (family, watch) = (site.family().clone(), site.family().engine().watch(WORD));
    watch.add_case(&site, &case).unwrap();
    let [mut first, mut second, mut third] =
        [(); 3].map(|()| Gated::new(family.engine(), &watch, Memory::Ours));
    drop((watch, site));
    (first.watchpoint, second.code) = (None, None);
    assert_eq!([&first, &second, &third].map(Gated::is_open), [false, false, true]);

    let visited = || {
        let mut cases = Vec::new();
        family.visit(|case| cases.push(*case));
        cases
    };
    assert_eq!(visited(), [case]);
    (second.watchpoint, third.watchpoint) = (None, None);
    assert_eq!(visited(), []);
    assert_eq!(family.invalidate(Scope::all()).unwrap().watches, []);
}

#[test]
#[cfg(machine_code)]
fn a_target_out_of_reach_is_refused() {
    let engine = Engine::new().unwrap();
    let asm::GateCode { bytes, gate, .. } = asm::GateCode::probe(0);
    let code = asm::install(&engine, &bytes).unwrap();
    let far = code.start().as_ptr().wrapping_add(2 * asm::RANGE);
    assert!(matches!(engine.watch(WORD).attach(&code, gate, far), Err(Error::InvalidGate { .. })));
}
