//! What the calling threads do.

use std::ops::Range;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use picache::{ActionKind, Error, Site, SiteOptions};
use picache_testkit::asm::Forwarder;
use picache_testkit::port::{Method, Port, Way};

use crate::method::Receiver;
use crate::vm::{CLASSES, FINAL, INTERFACE, ROOT, SELECTORS, UNLOADED, Vm};

const CALLS_PER_BURST: usize = 256;
/// One burst in this many makes, calls and drops a site of its own.
const FRESH_SITE_ODDS: u32 = 128;

/// A site, and the receivers that it gets.
pub struct SendSite {
    pub site: Site,
    selector: usize,
    classes: Range<usize>,
    /// The root's method serves every receiver.
    is_bound: bool,
}

impl SendSite {
    pub fn random(vm: &Vm, random: &mut Rng) -> Result<SendSite, Error> {
        let selector = random.usize(..SELECTORS);
        let options = SiteOptions::new().limit(random.usize(1..=8)).counting(random.u8(..4) == 0);
        let (options, is_bound) = match random.u8(..7) {
            0..=2 if selector == FINAL => (options.bound(), true),
            // The resolver's answer will bind it.
            _ if selector == FINAL => (options, true),
            0 => (options.bound_to_key(vm.heap.key(ROOT)), true),
            1 | 2 => (options.vtable(selector as u32), false),
            3 | 4 => (options.itable(INTERFACE, selector as u32), false),
            _ => (options, false),
        };
        let count = [1, 1, 2, 4, 8, CLASSES][random.usize(..6)];
        let first = random.usize(..=CLASSES - count);
        let site = vm.family.site_with(selector as u64, options)?;
        Ok(SendSite { site, selector, classes: first..first + count, is_bound })
    }

    pub fn open(&self, way: Way) -> Result<OpenSite<'_>, Error> {
        Ok(OpenSite { send: self, port: Port::try_open(&self.site, way)? })
    }

    /// Makes a burst of calls with `call`, which takes the class's key and the receiver.
    #[inline]
    fn repeat(&self, vm: &Vm, random: &mut Rng, call: impl Fn(u64, u64) -> u64) {
        let root = vm.heap.loaded[ROOT].identity.load(Ordering::Relaxed);
        let mut calls = 0;
        for _ in 0..CALLS_PER_BURST {
            let class = random.usize(self.classes.clone());
            let key = vm.heap.key(class);
            let identity = vm.heap.loaded[class].identity.load(Ordering::Acquire);
            if identity != UNLOADED {
                let holder = if self.is_bound { root } else { identity };
                Receiver::send(key, holder, self.selector as u64, |receiver| call(key, receiver));
                calls += 1;
            }
        }
        vm.counts.calls.fetch_add(calls, Ordering::Relaxed);
    }
}

pub struct OpenSite<'a> {
    send: &'a SendSite,
    port: Port<'a>,
}

impl OpenSite<'_> {
    fn burst(&self, vm: &Vm, random: &mut Rng) {
        // SAFETY: a receiver starts with its class's address, and every action calls a method.
        self.send.repeat(vm, random, |_, receiver| unsafe { self.port.call(receiver, 0) });
    }
}

pub fn burst(vm: &Vm, shared: &[OpenSite<'_>], random: &mut Rng) -> Result<(), Error> {
    let open = &shared[random.usize(..shared.len())];
    match random.u32(..FRESH_SITE_ODDS) {
        0 => fresh_site(vm, random)?,
        // Attaching to and detaching from a site that other threads are relinking.
        1 => {
            let port = Port::through(&open.send.site, &Forwarder::padded(random.usize(..16)))?;
            OpenSite { send: open.send, port }.burst(vm, random);
        }
        2 if !open.send.is_bound => reflect(vm, open.send, random),
        _ => open.burst(vm, random),
    }
    Ok(())
}

fn fresh_site(vm: &Vm, random: &mut Rng) -> Result<(), Error> {
    let send = SendSite::random(vm, random)?;
    send.open(Way::ALL[random.usize(..Way::ALL.len())])?.burst(vm, random);
    Ok(())
}

/// Sends with no site.
fn reflect(vm: &Vm, send: &SendSite, random: &mut Rng) {
    send.repeat(vm, random, |key, receiver| {
        let (code, data) = match vm.family.lookup(send.selector as u64, key).kind() {
            ActionKind::Call(code) => (code, 0),
            ActionKind::CallWith(code, data) => (code, data),
            other => unreachable!("no resolver answered {other:?}"),
        };
        // SAFETY: the code is a method's.
        unsafe { code.cast::<Method>()(receiver, data) }
    });
}
