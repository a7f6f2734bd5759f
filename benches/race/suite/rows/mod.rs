//! Every row of the race.

mod from_rust;
mod grid;
mod hits;
mod hotspot;
mod interpreter;
mod js;
mod linking;
mod memory;
mod mix;
mod pause;
mod relocate;
mod special;
pub mod startup;
mod threads;

use super::report::Outcome;
use super::timing::Effort;

pub struct Row {
    pub id: &'static str,
    /// The highest ratio that will do.
    pub target: Option<f64>,
    pub run: fn(&Effort) -> Outcome,
    pub about: &'static str,
}

pub const ROWS: &[Row] = &[
    Row {
        id: "mono",
        target: Some(1.15),
        run: hits::mono,
        about: "One class, in ns per call. Hand-emitted: a guard that falls into the callee.",
    },
    Row {
        id: "poly-repeating",
        target: Some(0.60),
        run: hits::poly_repeating,
        about: "Classes in a repeating order, in ns per call. Hand-emitted: a shared compare chain.",
    },
    Row {
        id: "poly-random",
        target: Some(1.10),
        run: hits::poly_random,
        about: "Classes in random order, in ns per call. Hand-emitted: a shared compare chain.",
    },
    Row {
        id: "vtable",
        target: Some(1.10),
        run: hits::vtable,
        about: "Megamorphic sites, random order, in ns per call. Hand-emitted: a shared stub that \
                loads the class word and jumps through the slot.",
    },
    Row {
        id: "hashed",
        target: Some(1.10),
        run: hits::hashed,
        about: "Megamorphic interface calls, random order, in ns per call. Hand-emitted: the fastest \
                shape tried. In `hashed/8` and `hashed/16` the number is the bytes in a slot of a \
                collision-free table, whose address and multiplier are constants.",
    },
    Row {
        id: "hotspot",
        target: Some(0.60),
        run: hotspot::not_inlined,
        about: "One site against C2 with callees marked dontinline, in ns per call. Past 8 classes \
                ours uses the vtable stub for a virtual call and the hashed one for an interface.",
    },
    Row {
        id: "mix",
        target: Some(0.70),
        run: |effort| mix::mix(effort, 64),
        about: "A realistic mix with 64 selectors in random order, in ns per call: 61% of calls \
                are at sites that see one class, and 14% at sites that see 16. The peer is the \
                fastest of the grid's data caches, and of ways with a global hash behind them.",
    },
    Row {
        id: "mix-256",
        target: Some(0.80),
        run: |effort| mix::mix(effort, 256),
        about: "The mix with 256 selectors, in ns per call.",
    },
    Row {
        id: "mix-1024",
        target: Some(0.85),
        run: |effort| mix::mix(effort, 1024),
        about: "The mix with 1,024 selectors, in ns per call.",
    },
    Row {
        id: "mix-all",
        target: Some(0.95),
        run: |effort| mix::mix(effort, effort.most_sites()),
        about: "The mix with a selector for each site, in ns per call.",
    },
    Row {
        id: "grid",
        target: Some(0.85),
        run: grid::grid,
        about: "A balanced quarter of all combinations, in ns per call. The peer is the fastest \
                inline data cache tried: up to 8 ways with a call each, a collision-free table \
                for each selector with slots of 8 or 16 bytes, or ways and then the table. Its \
                callees are packed at 16 bytes in the VM's memory. It calls a getter where we \
                answer with the field. Few selectors are 64. At a skewed site one class has 80% \
                of the calls.",
    },
    Row {
        id: "grid-megamorphic",
        target: Some(1.10),
        run: grid::megamorphic,
        about: "The grid's cells with more than 8 classes, in ns per call.",
    },
    Row {
        id: "inherited",
        target: Some(1.3),
        run: special::inherited,
        about: "Classes that inherit one method, in random order, in ns per call.",
    },
    Row {
        id: "poly-field",
        target: Some(0.3),
        run: special::poly_field,
        about: "A getter whose offset differs by class, in random order, in ns per call. We \
                answer with the field, and the peer calls the getter.",
    },
    Row {
        id: "mono-packed",
        target: Some(1.10),
        run: special::mono_packed,
        about: "One class, and a small method for each site, in ns per call. Each of ours has a \
                block of the engine's, and the peer's are packed at 16 bytes.",
    },
    Row {
        id: "tail",
        target: Some(1.15),
        run: special::tail,
        about: "A direct call of a function that makes a monomorphic tail call, in ns for both. \
                Hand-emitted: a jump that leaves its origin in a register, to a guard that falls \
                into the callee.",
    },
    Row {
        id: "swap",
        target: Some(1.40),
        run: hits::swap,
        about: "Two receivers that change places at two sites on every lap, in ns per call.",
    },
    Row {
        id: "field",
        target: Some(1.05),
        run: hits::field,
        about: "A site bound to a field by a constant name, in ns per load.",
    },
    Row {
        id: "property",
        target: Some(0.8),
        run: js::property,
        about: "A NaN-boxed object of one shape, in ns per access. The target is for an inline \
                slot whose call is out of line. The peer compares with a cached shape and uses a \
                cached offset, in line. Both sides have the tag pinned in a register.",
    },
    Row {
        id: "poly-property",
        target: Some(0.5),
        run: js::poly_property,
        about: "The property row's code with shapes in random order, in ns per access. The target is \
                for a plain call, since no slot is armed. Behind the peer's first way are more ways, \
                or else that way is empty and behind it is a collision-free table for each name.",
    },
    Row {
        id: "transition",
        target: Some(1.0),
        run: js::transition,
        about: "Adding a property, and reading a prototype's slot, in ns per access. Ours is an \
                inline slot, and the peer has cached operands. Resetting objects is not timed.",
    },
    Row {
        id: "keyed",
        target: Some(1.0),
        run: js::keyed,
        about: "`object[name]` with 4 shapes and 4 of 64 names at each site, in random order, in ns \
                per read. The peer probes a global table that has no collisions, in line.",
    },
    Row {
        id: "operator",
        target: Some(1.0),
        run: js::operator,
        about: "One of 16 binary operators on int/int, double/double, int/double or object/int, in \
                random order, in ns per call. The peer finds both classes in line, with a branch \
                for objects or with none, and has ways or a collision-free table of pairs.",
    },
    Row {
        id: "watchpoint",
        target: Some(1.05),
        run: js::watchpoint,
        about: "Loading an operand, combining it with a constant and adding it up, in ns per site. \
                Each of our constants has a gate of its own.",
    },
    Row {
        id: "peek-mono",
        target: Some(1.05),
        run: interpreter::peek_mono,
        about: "An interpreter's send to one class, in ns per call. Our instruction has a site, \
                which it peeks at before a lookup. The peer's has a class, a function and a data \
                word.",
    },
    Row {
        id: "peek-poly",
        target: Some(1.25),
        run: interpreter::peek_poly,
        about: "The same send to several classes, in ns per call. The peer has four ways in the \
                instruction, then a direct-mapped global table with no collisions. It is the faster \
                of one whose full sites keep their ways and one whose full sites skip them.",
    },
    Row {
        id: "lookup-c",
        target: Some(2.5),
        run: interpreter::lookup_c,
        about: "The work and peers of both peek rows, with `picache_site_lookup` alone, in ns per \
                call.",
    },
    Row {
        id: "link",
        target: Some(0.35),
        run: linking::link,
        about: "A miss from machine code that makes a one-case stub and patches the call, in ns. The \
                peer makes one page writable, writes to it, and makes it executable again.",
    },
    Row {
        id: "threads",
        target: Some(2.0),
        run: threads::threads,
        about: "Misses as in the link row, each thread at its own sites in one family, in ns per \
                miss as the slower thread sees it.",
    },
    Row {
        id: "scale",
        target: Some(12.0),
        run: linking::scale,
        about: "Creating sites, attaching them and linking each by a call, in ns for all of them.",
    },
    Row {
        id: "invalidate",
        target: Some(1.5),
        run: linking::invalidate,
        about: "Invalidating 100 attached sites that are spread evenly among the rest, in ns.",
    },
    Row {
        id: "relocate",
        target: Some(0.25),
        run: relocate::relocate,
        about: "A collection that moves every class, then a reclaim and a call at each site, in ns \
                per site. Each attached site has one class and one selector, chosen at random. The \
                peer invalidates everything, and so misses at every site.",
    },
    Row {
        id: "entries",
        target: None,
        run: from_rust::entries_and_lookup,
        about: "The ways in from Rust, in ns per call: one loop over the sites, as in an interpreter, \
                with one selector. The data cache has four ways and a global hash map.",
    },
    Row {
        id: "lookups",
        target: None,
        run: interpreter::lookups,
        about: "The peek rows' send through `Site::lookup` or `Family::lookup` alone, in ns per \
                call.",
    },
    Row {
        id: "churn",
        target: None,
        run: interpreter::churn,
        about: "A class's life in a lookup-only engine, in ns: it is made, sent to at 4 sites, \
                invalidated by key and dropped. Each of those sites also sends to one of its steady \
                classes, if it has any, and every 256th class is followed by a reclaim.",
    },
    Row {
        id: "itable",
        target: None,
        run: hits::itable,
        about: "The itable stub with 16 classes in random order, in ns per call. Each class lists its \
                interfaces in an order of its own.",
    },
    Row {
        id: "inlining",
        target: None,
        run: hotspot::inlined,
        about: "As the hotspot row, but C2 may inline the callees, in ns per call.",
    },
    Row {
        id: "reattached",
        target: None,
        run: |effort| mix::reattached(effort, 1024),
        about: "As mix-1024, but our calls are attached again once their sites are warm, in ns per call.",
    },
    Row {
        id: "counting",
        target: None,
        run: hits::counting,
        about: "Sites that count their calls, each in a stub of its own, in ns per call.",
    },
    Row {
        id: "startup",
        target: None,
        run: startup::startup,
        about: "From `Engine::new` until the first attached call has linked and returned, in µs.",
    },
    Row {
        id: "pause",
        target: None,
        run: pause::pause,
        about: "The longest that a miss which patches takes while a sweep covers the attached sites \
                of another family, in ms. Idle is as long a time with no sweep. Each figure is the \
                least of several tries.",
    },
    Row {
        id: "memory",
        target: None,
        run: memory::memory,
        about: "Bytes per site: heap as requested from the allocator, stubs, and the VM's handles. \
                In the last column each site has its own selector, class, callee and stub.",
    },
];
