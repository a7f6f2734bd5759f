//! A site, for a person to read.

use std::fmt::{self, Write};

use super::Site;
use crate::debug::Named;
use crate::jit::{Bytes, Listing};
use crate::link::{Destination, PatchPointKind, StubView};
use crate::stubs::key::Keys;

impl Site {
    /// The site's profile and machine code, for a person to read; the format may change. The code
    /// is assembly with the `disassembly` feature, and otherwise hex.
    pub fn dump(&self) -> String {
        let mut text = String::new();
        self.write_dump(&mut text).expect("writing to a string cannot fail");
        text
    }

    fn write_dump(&self, out: &mut String) -> fmt::Result {
        let (family, id) = (self.family(), self.id());
        let (selector, profile, links, slots) =
            family.core().describe(family.engine_core(), self.cell());
        let (state, misses, patches) = (profile.state, profile.misses, profile.patches);
        let selector = family.show(Named::Selector(selector));
        writeln!(
            out,
            "site {id:?}, selector {selector}: {state}, {misses} misses, {patches} patches"
        )?;
        for case in &profile.cases {
            let calls = case.calls.map(|calls| format!(", {calls} calls")).unwrap_or_default();
            let keys = Keys { first: case.key, second: case.second_key };
            let words = Named::in_guard(keys, family.core().second_word());
            let words: Vec<_> = words.map(|word| family.show(word)).collect();
            writeln!(out, "  key {}: {:?}{calls}", words.join(" and "), case.action)?;
        }
        if let Some(calls) = profile.other_calls {
            writeln!(out, "  other receivers: {calls} calls")?;
        }
        for (slot, code) in slots {
            writeln!(out, "  inline slot, {}:", if slot.is_armed { "armed" } else { "closed" })?;
            write_code(Some(code), out)?;
        }
        links.into_iter().try_for_each(|link| write_link(link, out))
    }
}

fn write_link(listing: Listing, out: &mut String) -> fmt::Result {
    let Listing { link, destination, stub: shared, code: [branch, thunk, stub] } = listing;
    match link.way {
        PatchPointKind::Entry => writeln!(out, "  entry:")?,
        PatchPointKind::Call => writeln!(out, "  attached call:")?,
        PatchPointKind::Jump => writeln!(out, "  attached tail call:")?,
        PatchPointKind::Thunked => writeln!(out, "  attached branch:")?,
    }
    write_code(branch, out)?;
    if link.way == PatchPointKind::Thunked {
        writeln!(out, "  its thunk:")?;
    }
    write_code(thunk, out)?;
    match destination {
        Destination::MissEntry(at) => writeln!(out, "  goes to the miss entry at {at:?}")?,
        Destination::Callee(at) => writeln!(out, "  goes to the callee at {at:?}")?,
        Destination::Stub(_) => {}
    }
    if let Some(StubView { code, users, tables }) = shared {
        tables.iter().try_for_each(|table| writeln!(out, "  {table}"))?;
        let place = if code.is_in_prefix() { ", falling through into its callee" } else { "" };
        writeln!(out, "  stub at {:?}, used by {users}{place}:", code.entry())?;
    }
    write_code(stub, out)
}

fn write_code(code: Option<Bytes>, out: &mut String) -> fmt::Result {
    match code {
        None => Ok(()),
        Some((at, None)) => writeln!(out, "    {:x}  (in the VM's memory)", at.get()),
        Some((at, Some(bytes))) => {
            listing(&bytes, at.get()).lines().try_for_each(|line| writeln!(out, "    {line}"))
        }
    }
}

#[cfg(feature = "disassembly")]
fn listing(bytes: &[u8], address: u64) -> String {
    crate::arch::host::disassemble(bytes, address)
}
#[cfg(not(feature = "disassembly"))]
fn listing(bytes: &[u8], address: u64) -> String {
    let line = |(bytes, address): (&[u8], u64)| {
        let hex: Vec<_> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{address:x}  {}\n", hex.join(" "))
    };
    bytes.chunks(16).zip((address..).step_by(16)).map(line).collect()
}
