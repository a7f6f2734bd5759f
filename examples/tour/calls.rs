//! A JIT's way through a site: a call in a compiled loop, which is patched.

use std::time::Instant;

use memoffset::offset_of;
use picache::{Action, BuiltCode, Engine, Error, Key, SiteOptions, SlotOptions, Tables};

use crate::compiler::{self, Caller};
use crate::page::{Page, addresses, nanoseconds_each};
use crate::property::{self, POINT, Points};

const CLASSES: usize = 16;
const SELECTOR: u64 = 0x51;
const INTERFACE: u64 = 0x1f;
const STUB: Option<&str> = Some("stub at");

/// The one method, which returns its class's number, is slot 0 of both tables.
#[derive(Clone, Default)]
#[repr(C)]
struct Class {
    vtable: [u64; 1],
    /// Rows of an interface and its methods, then a row of zeros.
    itable: [[u64; 2]; 2],
}

pub fn show(engine: &Engine, page: &mut Page) -> Result<(), Error> {
    show_methods(engine, page)?;
    show_property(engine, page)
}

fn show_methods(engine: &Engine, page: &mut Page) -> Result<(), Error> {
    let compile_method = |class| compiler::compile_method(engine, class as u16);
    let code = (0..CLASSES).map(compile_method).collect::<Result<Vec<_>, _>>()?;
    let mut classes = vec![Class::default(); CLASSES];
    for (class, method) in classes.iter_mut().zip(&code) {
        class.vtable[0] = method.start().as_ptr() as u64;
        class.itable[0] = [INTERFACE, class.vtable.as_ptr() as u64];
    }
    // An object is one word: its class.
    let objects = addresses(&classes);
    let receivers = addresses(&objects);

    let lookup: Vec<_> = objects.iter().copied().zip(code.iter().map(BuiltCode::start)).collect();
    let resolve = move |miss: &mut picache::Miss<'_>| {
        let found = lookup.iter().find(|(class, _)| *class == miss.key());
        Action::call(found.expect("a known class").1)
    };
    let tables = Tables::new()
        .vtable_inline(offset_of!(Class, vtable) as i32)
        .itable_inline(offset_of!(Class, itable) as i32);
    let methods = engine.family(Key::arg(0).load64(0), resolve).tables(tables).build()?;
    // SAFETY: each receiver is an object of that family.
    let send = |caller: &Caller, receivers: &[u64]| unsafe { caller.sum(receivers) };
    let timed = |caller: &Caller, story: &str, classes: usize| {
        let time = nanoseconds_each(&receivers[..classes], |all| send(caller, all));
        format!("{story}, {time:.2} ns per call")
    };

    page.say("One call in a compiled loop meets more and more classes.");
    let options = SiteOptions::new().limit(4);
    let site = methods.site_with(SELECTOR, options.vtable(0))?;
    let untouched = methods.site_with(SELECTOR, options.vtable(0))?;
    let caller = Caller::compile(&site, None)?;
    let _idle = Caller::compile(&untouched, None)?;
    let start = Instant::now();
    send(&caller, &receivers[..1]);
    let first = start.elapsed().as_nanos();
    let story = format!("no class yet, {first} ns for the first call, which links it");
    page.show(&untouched, &story, None);
    for (story, classes) in [
        ("one class", 1),
        ("four classes in turn", 4),
        ("sixteen classes, at a site that names a vtable slot", CLASSES),
    ] {
        page.show(&site, &timed(&caller, story, classes), STUB);
    }

    page.say("\nSites with other options take other shapes.");
    for (options, story, classes) in [
        (
            options.itable(INTERFACE, 0),
            "sixteen classes, at a site that names an interface",
            CLASSES,
        ),
        (options, "sixteen classes, at a site that names neither", CLASSES),
        (options.bound(), "a direct call, for comparison", 1),
    ] {
        let site = methods.site_with(SELECTOR, options)?;
        let caller = Caller::compile(&site, None)?;
        page.show(&site, &timed(&caller, story, classes), None);
    }
    Ok(())
}

fn show_property(engine: &Engine, page: &mut Page) -> Result<(), Error> {
    page.say("\nA property needs no call: its guard and its loads are written into the loop.");
    let site = property::site(engine)?;
    let points = Points::new(4);
    // An interpreter has met a point, so the slot is just long enough for that case.
    site.lookup(POINT);
    let caller = Caller::compile(&site, Some(SlotOptions::new()))?;
    // SAFETY: the points are objects of the site's family.
    let time = nanoseconds_each(&addresses(&points.objects), |all| unsafe { caller.sum(all) });
    page.show(&site, &format!("point.x, {time:.2} ns per get"), Some("inline slot"));
    Ok(())
}
