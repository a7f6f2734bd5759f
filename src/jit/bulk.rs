//! Attaching all of a function's sites at once.

use std::ops::Range;

use super::attachment::Attachment;
use super::code::Code;
use super::inline_slot::InlineSlot;
use crate::describe::SlotOptions;
use crate::error::Error;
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
        for SitePlace { site, call, slot } in places {
            all.calls.push(site.attach(self, *call)?);
            if let Some(SlotPlace { bytes, fallback, options }) = slot {
                all.slots.push(site.attach_slot_with(self, bytes.clone(), *fallback, options)?);
            }
        }
        Ok(all)
    }
}
