//! A site, for a person to read.

use std::fmt::{self, Write};

use crate::Site;
use crate::arch::host::site::{BRANCH_BYTES, THUNK_BYTES};
use crate::link::links::{Link, Way};
use crate::runtime::state::State;
use crate::types::slab::NONE;

impl Site {
    /// The site's profile and machine code, for a person to read; the format may change. The code
    /// is assembly with the `disassembly` feature, and otherwise hex.
    pub fn dump(&self) -> String {
        let mut text = String::new();
        let state = self.family().shared().lock();
        state.dump(self.index(), &mut text).expect("writing to a string cannot fail");
        text
    }
}

impl State {
    fn dump(&self, site: u32, out: &mut String) -> fmt::Result {
        let profile = self.profile(site);
        let (id, selector) = (self.sites.cell(site).id(), self.sites.records[site].selector);
        let (state, misses, patches) = (profile.state, profile.misses, profile.patches);
        writeln!(
            out,
            "site {id:?}, selector {selector:#x}: {state}, {misses} misses, {patches} patches"
        )?;
        for case in &profile.cases {
            let calls = case.calls.map(|calls| format!(", {calls} calls")).unwrap_or_default();
            writeln!(out, "  key {:#x}: {:?}{calls}", case.key, case.action)?;
        }
        if let Some(calls) = profile.other_calls {
            writeln!(out, "  other receivers: {calls} calls")?;
        }
        self.links_of(site).try_for_each(|link| self.dump_link(&self.links.all[link], out))
    }

    fn dump_link(&self, link: &Link, out: &mut String) -> fmt::Result {
        let branch = |end: u64, out: &mut String| {
            self.dump_code(end - BRANCH_BYTES as u64, BRANCH_BYTES, out)
        };
        match link.way {
            Way::Entry => writeln!(out, "  entry:")?,
            Way::Call => {
                writeln!(out, "  attached call:")?;
                branch(link.origin, out)?;
            }
            Way::Thunked(end) => {
                writeln!(out, "  attached branch:")?;
                branch(end, out)?;
                writeln!(out, "  its thunk:")?;
            }
        }
        if let Some(thunk) = link.thunk() {
            self.dump_code(thunk, THUNK_BYTES, out)?;
        }
        if link.stub == NONE {
            let what = if link.target == link.miss_entry { "the miss entry" } else { "the callee" };
            return writeln!(out, "  goes to {what} at {:#x}", link.target);
        }
        let stub = &self.stubs.all[link.stub];
        let place = if stub.code.in_porch { ", falling through into its callee" } else { "" };
        writeln!(out, "  stub at {:#x}, used by {}{place}:", stub.code.entry, stub.users)?;
        self.dump_code(stub.code.start(), stub.code.len.into(), out)
    }

    fn dump_code(&self, address: u64, len: usize, out: &mut String) -> fmt::Result {
        let Some(arena) = self.space.arena_of(address) else {
            return writeln!(out, "    {address:x}  (in the VM's memory)");
        };
        let mut bytes = vec![0; len];
        self.space.read(arena, address, &mut bytes);
        listing(&bytes, address).lines().try_for_each(|line| writeln!(out, "    {line}"))
    }
}

#[cfg(feature = "disassembly")]
use crate::arch::host::disassemble as listing;

#[cfg(not(feature = "disassembly"))]
fn listing(bytes: &[u8], address: u64) -> String {
    let line = |(bytes, address): (&[u8], u64)| {
        let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{address:x}  {}\n", hex.join(" "))
    };
    bytes.chunks(16).zip((address..).step_by(16)).map(line).collect()
}
