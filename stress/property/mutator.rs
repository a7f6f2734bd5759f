//! Redefining properties, and compiling code that takes them for granted.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use picache::{Case, Error, Report, Scope};
use picache_testkit::block::Memory;

use super::family::{self, Guard};
use super::site::{Compiled, PropertySite};
use super::{Properties, code};

impl Properties {
    pub fn change(&self, random: &mut Rng) -> Result<(), Error> {
        let site = self.any_site(random);
        let report = match random.u8(..100) {
            0..=9 => {
                site.first.store(random.usize(..site.properties().len()), Ordering::Relaxed);
                site.site.reset()?
            }
            // A call that raced with a move may have left a second case.
            10..=19 => site.site.reset()?,
            20..=21 => site.site.family().invalidate(Scope::site(&site.site))?,
            22..=59 => return self.compile(site, random),
            _ => redefine(site, random)?,
        };
        self.counts.firings.add(report.watches.len() as u64);
        Ok(())
    }

    fn compile(&self, site: &PropertySite, random: &mut Rng) -> Result<(), Error> {
        let Some(case) = random.choice(site.site.profile().cases) else { return Ok(()) };
        // Time for the other thread to redefine it.
        if random.bool() {
            std::thread::sleep(crate::mutator::PAUSE);
        }
        let engine = site.site.family().engine();
        let watch = engine.watch(0);
        let stamp = family::stamp_of(case.action);
        match watch.add_case(&site.site, &case) {
            Err(Error::StaleCase) => {
                self.counts.stale_cases.add(1);
                return Ok(());
            }
            other => other?,
        }
        let mut all = site.properties().iter();
        let property = all.position(|property| property.keys() == (case.key, case.second_key));
        let property = property.expect("a profile has only properties");
        let baseline = site.slots[random.usize(..2)].function.start;
        let memory = if random.u8(..4) == 0 { Memory::Foreign } else { Memory::Ours };
        let function = code::optimised(engine, &watch, stamp, baseline, memory)?;
        let old = site.compiled.lock().unwrap().replace(Arc::new(Compiled { function, property }));
        // With the lock let go, since callers wait for it.
        drop(old);
        self.counts.watches.add(1);
        Ok(())
    }
}

/// Advances a property's version, and removes the old one by one of the means that covers it.
fn redefine(site: &PropertySite, random: &mut Rng) -> Result<Report, Error> {
    let family = site.site.family();
    let definitions = &site.definitions;
    let property = site.usual_property(random);
    let _changing = property.changing.lock().unwrap();
    let version = property.version.fetch_add(1, Ordering::AcqRel) + 1;
    let old = definitions.action(property, version - 1);
    let new = definitions.action(property, version);
    let selector = property.operation as u64;
    let (shape, second) = property.keys();
    let is_old = |case: &Case| case.action == old;
    let report = match (random.u8(..100), definitions.guard, old.code()) {
        (0, ..) => family.invalidate(Scope::all()),
        (1..=2, ..) => family.invalidate(Scope::selector(selector)),
        (3..=6, ..) => family.invalidate(Scope::matching(&is_old)),
        (7..=14, ..) => family.invalidate(Scope::key(shape)),
        (15..=24, ..) => family.invalidate(Scope::pair(selector, shape)),
        (25..=34, Guard::TwoShapes, _) => family.invalidate(Scope::key(second)),
        (35..=44, Guard::TwoShapes, _) => family.invalidate(Scope::pair(selector, second)),
        (25..=34, Guard::ShapeAndName, _) => family.invalidate(Scope::selector(second)),
        (35..=44, Guard::ShapeAndName, _) => family.invalidate(Scope::pair(second, shape)),
        (45..=69, _, Some(code)) => family.invalidate(Scope::target(code)),
        (70.., ..) => family.replace(old, new),
        _ => family.invalidate(Scope::token(property.number as u64)),
    }?;
    property.oldest.store(version, Ordering::Release);
    Ok(report)
}
