//! A site, for a person to read.

use std::fmt::{self, Write};

use super::Site;
use crate::debug::Named;
use crate::link::{
    CodeBytes, PatchPointKind, PatchPointListing, SiteListing, SlotListing, TargetListing,
};
use crate::observe::Profile;

impl Site {
    /// The site's profile and machine code, for a person to read; the format may change. The code
    /// is assembly with the `disassembly` feature, and otherwise hex.
    pub fn dump(&self) -> String {
        let mut text = String::new();
        self.write_dump(&mut text).expect("writing to a string cannot fail");
        text
    }

    fn write_dump(&self, out: &mut String) -> fmt::Result {
        let family = self.family();
        let site = self.cell().index();
        // The cases and the code are copied under one lock, so that they agree.
        let shard = self.lock_shard();
        let selector = shard.cache.rules(site).selector;
        let profile = shard.cache.profile(site, 0);
        let seen = shard.cache.case_set(site).cases().seen().map(<[_]>::len);
        let listing = match family.core().linker().machine_code() {
            Ok(code) => SiteListing::new(code, &shard.code, site),
            Err(_) => SiteListing::default(),
        };
        drop(shard);

        let Profile { state, misses, patches, .. } = profile;
        let selector = family.show(Named::Selector(selector));
        writeln!(
            out,
            "site {:?}, selector {selector}: {state}, {misses} misses, {patches} patches",
            self.id()
        )?;
        for case in &profile.cases {
            let calls = case.calls.map(|calls| format!(", {calls} calls")).unwrap_or_default();
            let words = Named::in_guard(case.keys(), family.core().second_word());
            let words: Vec<_> = words.map(|word| family.show(word)).collect();
            writeln!(out, "  key {}: {:?}{calls}", words.join(" and "), case.action)?;
        }
        if let Some(calls) = profile.other_calls {
            writeln!(out, "  other receivers: {calls} calls")?;
        }
        if let Some(seen) = seen {
            writeln!(out, "  on trial: it compares only the {seen} receivers that it has seen")?;
        }
        for slot in &listing.slots {
            write_slot(slot, out)?;
        }
        for point in &listing.patch_points {
            write_patch_point(point, out)?;
        }
        Ok(())
    }
}

fn write_slot(slot: &SlotListing, out: &mut String) -> fmt::Result {
    match slot {
        SlotListing::Closed(at) => writeln!(out, "  inline slot, closed, at {at:?}"),
        SlotListing::Armed { tables, code } => {
            writeln!(out, "  inline slot, armed:")?;
            for table in tables {
                writeln!(out, "  {table}")?;
            }
            write_code(code, out)
        }
    }
}

fn write_patch_point(point: &PatchPointListing, out: &mut String) -> fmt::Result {
    match point.kind {
        PatchPointKind::Entry => writeln!(out, "  entry:")?,
        PatchPointKind::Call => writeln!(out, "  attached call:")?,
        PatchPointKind::TailCall => writeln!(out, "  attached tail call:")?,
        PatchPointKind::Thunked { .. } => writeln!(out, "  attached branch:")?,
    }
    if let Some(branch) = &point.branch {
        write_code(branch, out)?;
    }
    if let Some(thunk) = &point.thunk {
        if point.branch.is_some() {
            writeln!(out, "  its thunk:")?;
        }
        write_code(thunk, out)?;
    }
    match &point.target {
        TargetListing::MissEntry(at) => writeln!(out, "  goes to the miss entry at {at:?}"),
        TargetListing::Callee(at) => writeln!(out, "  goes to the callee at {at:?}"),
        TargetListing::Cold(cases) => {
            writeln!(out, "  goes to the cold stub, with {cases} cases, until it is hot")
        }
        TargetListing::Stub(stub) => {
            for table in &stub.tables {
                writeln!(out, "  {table}")?;
            }
            let place = if stub.generated.is_in_prefix() {
                ", falling through into its callee"
            } else {
                ""
            };
            writeln!(
                out,
                "  stub at {:?}, used by {}{place}:",
                stub.generated.entry(),
                stub.users
            )?;
            write_code(&stub.code, out)
        }
    }
}

fn write_code(code: &CodeBytes, out: &mut String) -> fmt::Result {
    let Some(bytes) = &code.bytes else {
        return writeln!(out, "    {:x}  (in the VM's memory)", code.start.get());
    };
    for line in listing(bytes, code.start.get()).lines() {
        writeln!(out, "    {line}")?;
    }
    Ok(())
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
