//! An interpreter's way through a site, which needs no machine code.

use picache::{Action, ActionKind, Ending, Engine, Error, Key, Site, SiteOptions};

use crate::page::{Page, addresses, nanoseconds_each};
use crate::property::{self, POINT, Points};

const SELECTOR: u64 = 0x51;

/// Here a receiver is its class's number, and so is the answer.
fn send(site: &Site, class: u64) -> u64 {
    match site.lookup(class).kind() {
        ActionKind::Constant(answer) => answer,
        other => unreachable!("the resolver never gives {other:?}"),
    }
}

pub fn show(engine: &Engine, page: &mut Page) -> Result<(), Error> {
    page.say("An interpreter looks each action up, and carries it out itself.");
    let methods = engine.family(Key::arg(0), |miss| Action::constant(miss.key())).build()?;
    let site = methods.site_with(SELECTOR, SiteOptions::new().limit(4))?;
    page.show(&site, "no class yet", None);
    for (classes, story) in [(1, "one class"), (4, "four classes in turn"), (16, "sixteen classes")]
    {
        let sum = |receivers: &[u64]| receivers.iter().map(|&class| send(&site, class)).sum();
        let time = nanoseconds_each(&Vec::from_iter(0..classes), sum);
        page.show(&site, &format!("{story}, {time:.2} ns per lookup"), None);
    }

    page.say("\nA property's action is a handler, which picache can run for it.");
    let site = property::site(engine)?;
    let points = Points::new(4);
    // SAFETY: the point is as the handler describes.
    let get_x = |point| match unsafe { site.family().run(site.lookup(POINT), &mut [point], &[]) } {
        Ok(Ending::Return(Some(x))) => x,
        other => unreachable!("the handler returns a value, not {other:?}"),
    };
    let time =
        nanoseconds_each(&addresses(&points.objects), |all| all.iter().copied().map(get_x).sum());
    page.show(&site, &format!("point.x, {time:.2} ns per get"), Some("key"));
    Ok(())
}
