//! Attaching all of a function's sites at once.

use std::ops::Range;

use super::attachment::Attachment;
use super::code::Code;
use super::inline_slot::InlineSlot;
use crate::address::CodePtr;
use crate::arch::host::site::BRANCH_BYTES;
use crate::describe::SlotOptions;
use crate::error::Error;
use crate::family::Shard;
use crate::site::Site;

/// Where one site is in a block of code, for [`Code::attach_all`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SitePlace<'a> {
    site: &'a Site,
    call: usize,
    slot: Option<SlotPlace<'a>>,
}

#[derive(Clone, Debug)]
struct SlotPlace<'a> {
    bytes: Range<usize>,
    fallback: usize,
    options: &'a SlotOptions,
}

impl<'a> SitePlace<'a> {
    /// A call of `site` at `offset`, as for [`Site::attach`].
    pub fn call(site: &'a Site, offset: usize) -> SitePlace<'a> {
        SitePlace { site, call: offset, slot: None }
    }

    /// Puts an inline slot in front of the call, as for [`Site::attach_slot_with`].
    pub fn with_slot(
        self,
        slot: Range<usize>,
        fallback: usize,
        options: &'a SlotOptions,
    ) -> SitePlace<'a> {
        SitePlace { slot: Some(SlotPlace { bytes: slot, fallback, options }), ..self }
    }

    /// Whether one lock guards both sites.
    fn shares_shard_with(&self, other: &SitePlace<'_>) -> bool {
        std::ptr::eq(self.site.family().core(), other.site.family().core())
            && self.site.cell().shard() == other.site.cell().shard()
    }

    /// Attaches the call and any slot, and adds their handles to `all`. `shard` is the site's.
    fn attach(&self, code: &Code, shard: &mut Shard, all: &mut Attachments) -> Result<(), Error> {
        let engine = self.site.family().engine_core();
        let call = code.place(engine, self.call, BRANCH_BYTES)?;
        all.calls.push(self.site.attach_in(shard, &call)?);
        if let Some(SlotPlace { bytes, fallback, options }) = &self.slot {
            let place = code.place(engine, bytes.start, bytes.len())?;
            let fallback = CodePtr(code.address(*fallback, 1)?.get());
            all.slots.push(self.site.attach_slot_in(shard, &place, fallback, options)?);
        }
        Ok(())
    }
}

/// What [`Code::attach_all`] has attached. Drop it before the code is freed.
#[derive(Debug, Default)]
#[must_use = "dropping them detaches the calls"]
#[non_exhaustive]
pub struct Attachments {
    /// The slot of each place that has one, in order.
    pub slots: Vec<InlineSlot>,
    /// The call of each place, in order.
    pub calls: Vec<Attachment>,
}

impl Code {
    /// Attaches the calls and the inline slots of a whole function. The sites may be of any of the
    /// engine's families, and it is quickest if they were [made together](crate::Family::sites).
    ///
    /// It fails as [`Site::attach`] or [`Site::attach_slot_with`] would for the first place that is
    /// refused. Then nothing stays attached, and the block's calls may go anywhere until they are
    /// attached again.
    pub fn attach_all(&self, places: &[SitePlace<'_>]) -> Result<Attachments, Error> {
        let mut all = Attachments { calls: Vec::with_capacity(places.len()), slots: Vec::new() };
        for neighbours in places.chunk_by(SitePlace::shares_shard_with) {
            // After an error this is unlocked before `all` is dropped, which locks it again.
            let mut shard = neighbours[0].site.lock_shard();
            for place in neighbours {
                place.attach(self, &mut shard, &mut all)?;
            }
        }
        Ok(all)
    }
}
