//! How many bytes a JIT should reserve for an inline slot.

use rustc_hash::FxHashMap;

use crate::address::{CodePtr, ExecAddr};
use crate::arch::host::site;
use crate::describe::SlotOptions;
use crate::error::Error;
use crate::family::{Family, FamilyCore};
use crate::link::{MAX_SLOT_BYTES, Ruler, SiteToLink};
use crate::site::Site;
use crate::stubs::action::{Action, Handler, Operand, Role};
use crate::stubs::plan::Otherwise;
use crate::stubs::slot::{InlineCase, SlotForm};

/// The offset that a site which has not run is taken to need. It is too large for the shortest
/// instructions.
const LIKELY_OFFSET: i32 = 0x1f8;
/// The most options for which a family remembers a length.
const MOST_REMEMBERED: usize = 1024;

/// The length of the slot of a site that has not run, for each of the options that a family has been
/// asked about lately. Measuring one takes many microseconds.
pub type ColdSlotLens = FxHashMap<SlotOptions, Option<usize>>;

impl Site {
    /// The length that a [`CodeBuilder`](crate::CodeBuilder) gives the site's slot, whether the site
    /// is warm or cold. `None` if a slot would serve no call.
    pub(super) fn best_slot_len(&self, options: &SlotOptions) -> Result<Option<usize>, Error> {
        let index = self.cell().index();
        let is_cold =
            self.lock_shard().cache.case_set_without_trial(index).cases().plan().always_misses();
        let needed =
            if is_cold { self.family().likely_slot_len(options)? } else { self.slot_len(options)? };
        Ok(needed.map(|len| {
            let wanted = len + usize::from(options.spare_bytes);
            let longest = MAX_SLOT_BYTES as usize;
            (wanted..longest).find(|&len| site::is_aligned(len as u64)).unwrap_or(longest)
        }))
    }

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
    /// The longest [`cold_slot_len`](Self::cold_slot_len) for the actions that a site with these
    /// options is likely to get.
    fn likely_slot_len(&self, options: &SlotOptions) -> Result<Option<usize>, Error> {
        let state = self.core().lock();
        if let Some(&known) = state.cold_slot_lens.get(options) {
            return Ok(known);
        }
        let handlers = Vec::from_iter(state.handlers.values().copied());
        drop(state);

        let (_, places) = form_and_places(self.core(), options)?;
        let code = CodePtr(places[0].get());
        let likely = match options.expected {
            Some(action) => vec![action],
            None => {
                let of_vm = handlers.iter().map(|&handler| likely_action(handler, code));
                of_vm.chain([Action::field64(LIKELY_OFFSET), Action::call(code)]).collect()
            }
        };
        let mut longest = None;
        for action in likely {
            longest = longest.max(self.cold_slot_len(action, options)?);
        }

        let mut state = self.core().lock();
        if state.cold_slot_lens.len() == MOST_REMEMBERED {
            state.cold_slot_lens.clear();
        }
        // A handler that was added meanwhile has not been measured.
        if state.handlers.len() == handlers.len() {
            state.cold_slot_lens.insert(options.clone(), longest);
        }
        Ok(longest)
    }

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

/// An action of `handler` whose operands are of the usual size for their roles. `code` is some
/// address in code memory.
fn likely_action(handler: Handler, code: CodePtr) -> Action {
    let word = |operand| match handler.role(operand) {
        Role::Plain | Role::Key => 0x5555_5554,
        Role::Reference => 0x5555_5555_5550,
        Role::Code => code.0,
    };
    handler.action(word(Operand::First), word(Operand::Second), LIKELY_OFFSET)
}

/// The checked options, and an address in each region where a slot with them may be.
fn form_and_places(
    family: &FamilyCore,
    options: &SlotOptions,
) -> Result<(SlotForm, Vec<ExecAddr>), Error> {
    let of_blocks = family.linker().machine_code()?.addresses_of_blocks()?;
    family.code().check_arguments()?;
    let places = options.near.map_or(of_blocks, |address| vec![ExecAddr::new(address.0)]);
    Ok((options.form(family.layout())?, places))
}
