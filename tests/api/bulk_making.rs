//! Making all of a function's sites at once.

use picache::{Engine, Error, Family, SiteOptions, SiteState};
use picache_testkit::numbers;

fn family(engine: &Engine) -> Family {
    numbers::summing(engine).build().unwrap()
}

#[test]
fn sites_that_are_made_together_have_their_own_selectors_and_options() {
    // The largest number spans several shards.
    for count in [0, 1, 1000] {
        let engine = Engine::new().unwrap();
        let family = family(&engine);
        let limit = |selector: u64| 1 + selector as usize % 3;
        let wanted = (0..count).map(|it| (it, SiteOptions::new().limit(limit(it)).user_word(it)));
        let sites = family.sites(wanted).unwrap();
        assert_eq!((sites.len() as u64, engine.stats().sites(SiteState::Unlinked)), (count, count));
        assert!(sites.is_sorted_by(|earlier, later| earlier.id() < later.id()));

        for (selector, site) in (0..).zip(&sites) {
            for key in 0..2 {
                assert_eq!(site.lookup(key), numbers::answer(selector, key, 0));
            }
            assert_eq!(site.profile().state.is_megamorphic(), limit(selector) == 1);
            assert_eq!(site.reset().unwrap().sites[0].user_word, selector);
        }
        drop(sites);
        assert_eq!(engine.stats().sites(SiteState::Unlinked), 0);
    }
}

#[test]
fn if_one_site_is_refused_none_is_made() {
    let engine = Engine::new().unwrap();
    let family = family(&engine);
    let plain = SiteOptions::new();
    for wrong in [plain.limit(0), plain.limit(17), plain.vtable(0)] {
        let refusal: Error = family.site_with(0, wrong).unwrap_err();
        for place in 0..3 {
            let wanted = (0..3).map(|it| (it, if it == place { wrong } else { plain }));
            assert_eq!(family.sites(wanted).unwrap_err(), refusal);
            assert_eq!(engine.stats().sites(SiteState::Unlinked), 0);
        }
    }
}

#[test]
fn the_iterator_of_sites_may_use_the_family() {
    let family = family(&Engine::new().unwrap());
    let wanted = (0..3).map(|selector| {
        family.site(selector).lookup(1);
        (selector, SiteOptions::new())
    });
    assert_eq!(family.sites(wanted).unwrap().len(), 3);
}
