//! How many bytes a JIT should reserve for an inline slot.

use crate::address::ExecAddr;
use crate::describe::SlotOptions;
use crate::error::Error;
use crate::family::{Family, FamilyCore};
use crate::link::{Ruler, SiteToLink};
use crate::site::Site;
use crate::stubs::action::Action;
use crate::stubs::plan::Otherwise;
use crate::stubs::slot::{InlineCase, SlotForm};

impl Site {
    /// The length of an [inline slot](crate::InlineSlot) that holds the best code for the site as
    /// it is now. Use it for a site that has been warmed, as by an interpreter.
    ///
    /// It is `None` if a slot would serve no call: the site is unlinked or counting, or has only
    /// actions that these options rule out, or is megamorphic and has no answer in its table. It is
    /// `None` too if a probe would turn away half of the cases, for being those of immediates. It
    /// fails for impossible options, and if the engine is not [patching](crate::Engine::patching).
    pub fn slot_len(&self, options: &SlotOptions) -> Result<Option<usize>, Error> {
        let family = self.family().core();
        let (form, places) = form_and_places(family, options)?;
        let index = self.cell().index();
        let shard = self.lock_shard();
        // A trial passes, and a slot's length does not.
        let cases = &shard.cache.case_set_without_trial(index);
        let mut table = None;
        if let Otherwise::Megamorphic(_) = cases.cases().plan().otherwise {
            table = family.lock().tables.stub_table(cases.cases().selector);
        }
        let hottest = shard.cache.hottest(index);
        let site = SiteToLink { index, cases, table: table.as_ref(), hottest };
        let measure = |at| Ruler::new(family.code(), &form, at).for_site(site);
        Ok(places.into_iter().filter_map(measure).max())
    }
}

impl Family {
    /// A length for the [inline slot](crate::InlineSlot) of a site that has not run yet. It has
    /// room for one case with any key, and for a probe of any number of objects' keys, if their
    /// actions are `like` this one: they have its handler, and operands of about its size. It takes
    /// some microseconds, so ask once for each kind of site.
    ///
    /// It is `None` if these options rule out such actions. The errors are those of
    /// [`Site::slot_len`].
    pub fn cold_slot_len(
        &self,
        like: Action,
        options: &SlotOptions,
    ) -> Result<Option<usize>, Error> {
        let (form, places) = form_and_places(self.core(), options)?;
        let measure = |at| Ruler::new(self.core().code(), &form, at).for_cold_site(like);
        Ok(places.into_iter().filter_map(measure).max())
    }

    /// The length of an inline slot with the default options that holds this one case, and every
    /// other with the same handler whose keys and operands have no more bits. That includes the
    /// keys of immediates, offsets of either sign, and a bound site's action. So ask about the
    /// largest keys and operands that you expect. `second_key` is ignored in a family with one
    /// word.
    ///
    /// If objects can have the same key as an immediate, the length is for the immediates. Such an
    /// object then takes the call, unless the slot has room to test for both.
    ///
    /// It is 256, the longest slot, for a handler that uses its operands in too many places to
    /// measure each form of its code: about half a dozen. It is `None` if no such slot can hold
    /// this case: the handler ends in a jump or is another family's, or it takes more than 256
    /// bytes.
    pub fn slot_len(&self, key: u64, second_key: u64, action: Action) -> Option<usize> {
        let family = self.core();
        family.code().check_arguments().ok()?;
        let largest = InlineCase { key: Some(family.keys(key, second_key)), action };
        Ruler::new(family.code(), &SlotForm::default(), ExecAddr::new(0)).for_cases_up_to(largest)
    }
}

/// The checked options, and an address in each region where a slot with them may be.
fn form_and_places(
    family: &FamilyCore,
    options: &SlotOptions,
) -> Result<(SlotForm, Vec<ExecAddr>), Error> {
    let of_blocks = family.linker().machine_code()?.addresses_of_blocks()?;
    family.code().check_arguments()?;
    let places = options.address().map_or(of_blocks, |address| vec![ExecAddr::new(address.0)]);
    Ok((options.form(family.layout())?, places))
}
