//! Entries and lookups, against what a VM written in Rust would otherwise use.

use std::hint::black_box;

use picache::{Action, Engine, Key, Site};
use rustc_hash::FxHashMap;

use crate::suite::report::{Outcome, Table, count};
use crate::suite::timing::{Effort, interleave, time};
use crate::suite::vm::course::Course;
use crate::suite::vm::heap::Object;
use crate::suite::vm::operation::salt;
use crate::suite::vm::world::{Design, World};
use crate::suite::workload::{self, Order, Workload};

/// The most classes that a site's data cache holds.
const WAYS: usize = 4;

type Callee = extern "C" fn(&Object) -> u32;

trait Method {
    extern "C" fn call(&self) -> u32;
}

#[repr(transparent)]
struct Instance<const CLASS: usize>(Object);

impl<const CLASS: usize> Method for Instance<CLASS> {
    #[inline(never)]
    extern "C" fn call(&self) -> u32 {
        self.0.field(0) as u32 ^ salt(0, CLASS)
    }
}

/// One method, reached through a trait object or through a plain pointer.
struct Class {
    as_dyn: fn(&Object) -> &dyn Method,
    callee: Callee,
}

impl Class {
    fn new<const CLASS: usize>() -> Class {
        let call: extern "C" fn(&Instance<CLASS>) -> u32 = Instance::<CLASS>::call;
        Class {
            // SAFETY: an instance is a transparent wrapper of its object.
            as_dyn: |object| unsafe { &*std::ptr::from_ref(object).cast::<Instance<CLASS>>() },
            // SAFETY: the signatures differ only by that wrapper.
            callee: unsafe { std::mem::transmute::<extern "C" fn(_) -> u32, Callee>(call) },
        }
    }
}

macro_rules! classes {
    ($($class:literal)*) => { [$(Class::new::<$class>()),*] };
}

/// A class word of zero marks an empty way.
struct DataCache {
    class_words: [u32; WAYS],
    callees: [Callee; WAYS],
}

impl DataCache {
    /// A site with more classes than ways leaves them empty.
    fn filled(cases: &[(u32, Callee)]) -> DataCache {
        let mut cache = DataCache { class_words: [0; WAYS], callees: [cases[0].1; WAYS] };
        if cases.len() <= WAYS {
            for (way, &case) in cases.iter().enumerate() {
                (cache.class_words[way], cache.callees[way]) = case;
            }
        }
        cache
    }
}

/// One pass: each site in turn gets the next receiver.
#[inline(never)]
fn pass<S, R: Copy>(sites: &[S], receivers: &[R], send: impl Fn(&S, R) -> u32) -> u64 {
    let sends = sites.iter().cycle().zip(receivers);
    sends.map(|(site, &receiver)| u64::from(send(site, receiver))).sum()
}

fn race(effort: &Effort, workload: &Workload, seed: u64) -> Vec<f64> {
    let world = World::new(workload, Design::default(), seed);
    let classes = classes!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    let objects: Vec<_> = (0..workload.degree()).map(|class| world.receiver(class, 0)).collect();
    let cases: Vec<_> = objects
        .iter()
        .zip(&classes)
        .map(|(object, class)| (object.class_word(), class.callee))
        .collect();
    let global: FxHashMap<_, _> = cases.iter().map(|&(word, callee)| ((0, word), callee)).collect();

    let methods = global.clone();
    let family = Engine::new().expect("an engine").family(Key::arg(0).load32(0), move |miss| {
        Action::call(methods[&(miss.selector() as u32, miss.key() as u32)] as *const ())
    });
    let family = family.build().expect("a family");
    let sites: Vec<Site> = workload.sites.iter().map(|_| family.site(0)).collect();
    // SAFETY: every callee has this signature, and the sites outlive the calls.
    let entry = |site: &Site| unsafe { site.entry().expect("an entry").cast::<Callee>() };
    let entries: Vec<_> = sites.iter().map(entry).collect();
    let caches: Vec<_> = sites.iter().map(|_| (0_u32, DataCache::filled(&cases))).collect();

    let receivers: Vec<_> = workload.classes.iter().map(|&class| objects[class]).collect();
    let as_dyn = |&class: &usize| (classes[class].as_dyn)(objects[class]);
    let trait_objects: Vec<_> = workload.classes.iter().map(as_dyn).collect();

    let by_entry = || pass(&entries, black_box(&receivers), |entry, object| entry(object));
    let by_dyn = || pass(&sites, black_box(&trait_objects), |_, object| object.call());
    let by_lookup = || {
        pass(&sites, black_box(&receivers), |site, object| {
            let code = site.lookup(object.class_word().into()).code().expect("a call");
            // SAFETY: every callee has this signature.
            unsafe { code.cast::<Callee>()(object) }
        })
    };
    let by_cache = || {
        pass(&caches, black_box(&receivers), |(selector, cache), object| {
            match cache.class_words.iter().position(|&word| word == object.class_word()) {
                Some(way) => cache.callees[way](object),
                None => global[&(*selector, object.class_word())](object),
            }
        })
    };
    let sum = Course::new(&world, workload).sum;
    let round = |pass: &dyn Fn() -> u64| {
        let checked = |_| assert_eq!(pass(), sum, "a wrong callee ran");
        checked(0);
        time(workload.calls_in_round(), || (0..workload.passes).for_each(checked)).0
    };
    interleave(
        effort.rounds.div_ceil(2),
        &[&|| round(&by_entry), &|| round(&by_lookup), &|| round(&by_dyn), &|| round(&by_cache)],
    )
}

pub fn entries_and_lookup(effort: &Effort) -> Outcome {
    use Order::{Random, Repeating};
    let sides = ["entry", "lookup", "`dyn Trait`", "data cache"];
    let mut table = Table::new("sites | classes", &sides).without_ratio();
    for &sites in effort.site_counts {
        for (classes, order) in [(1, Repeating), (4, Repeating), (4, Random), (16, Random)] {
            let site = workload::Site::new(0, (0..classes).collect());
            let workload = Workload::looping(effort, vec![site; sites], order);
            let times = effort.over_builds(|seed| race(effort, &workload, seed));
            table.push(format!("{} | {classes}, {order}", count(sites)), times);
        }
    }
    Ok(table)
}
