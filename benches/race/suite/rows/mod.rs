//! Every row of the race.

mod churn;
mod cold;
mod contest;
mod from_rust;
mod hits;
mod hotspot;
mod interpreter;
mod linking;
mod memory;
mod minor;
mod pause;
mod phase;
mod relocate;
pub mod startup;
mod steady;
mod threads;

use super::report::Outcome;
use super::timing::Effort;

/// One kind of work, which is measured in several variants: the row's cells.
pub struct Row {
    pub id: &'static str,
    /// The row's line in the summary. A row whose table has no ratio has none.
    pub headline: Option<Headline>,
    pub run: fn(&Effort) -> Outcome,
    /// The full description, which is printed above the row's cells.
    pub about: &'static str,
}

/// What a row's ratio compares, in few enough words for a table or a chart.
pub struct Headline {
    pub group: Group,
    /// What the first side does.
    pub work: &'static str,
    /// What the second side is.
    pub against: &'static str,
}

/// One of the summary's tables.
#[derive(Clone, Copy, PartialEq)]
pub enum Group {
    Compiled,
    HotSpot,
    Interpreter,
    Linking,
    /// Both sides are picache, so a ratio is neither a win nor a loss.
    Itself,
}

impl Group {
    pub const ALL: [Group; 5] =
        [Group::Compiled, Group::HotSpot, Group::Interpreter, Group::Linking, Group::Itself];

    pub fn title(self) -> &'static str {
        match self {
            Group::Compiled => "Compiled code, against hand-written dispatch",
            Group::HotSpot => "Compiled code, against HotSpot",
            Group::Interpreter => "Interpreters",
            Group::Linking => "Linking, and code that runs only briefly",
            Group::Itself => "picache against itself",
        }
    }
}

pub const ROWS: &[Row] = &[
    Row {
        id: "program-methods",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Method calls in a realistic program",
            against: "a data cache",
        }),
        run: hits::program_methods,
        about: "A realistic program of method calls, in ns per call. Its functions have 4 to 16 \
                sites, differ in heat by Zipf's law, and run in phases. About 61% of calls are \
                at sites that see one class and 14% at sites that see 16, in runs. Ours is a \
                slot of the length that its warm site asks for. The peer is the fastest of \
                several data caches that know the profile: a way is one entry for a site, a \
                table is collision-free and for one selector, and the numbers are the bytes in \
                an entry. All sides share callees that are packed in one block, so `ours: call` \
                has no guard in front of a callee.",
    },
    Row {
        id: "program-fields",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Field reads in that program",
            against: "a data cache",
        }),
        run: hits::program_fields,
        about: "The realistic program with a field at every site, in ns per read.",
    },
    Row {
        id: "program-getters",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "That program, where half the methods are getters",
            against: "a data cache",
        }),
        run: hits::program_getters,
        about: "The realistic program where half of the selectors name getters, in ns per call. \
                Every side reads a getter's field in line.",
    },
    Row {
        id: "unguarded",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "That program, with no guard where one method fits all",
            against: "a data cache",
        }),
        run: hits::unguarded,
        about: "The realistic programs of methods and of fields, in ns per site. Where a \
                selector has one implementation, our answer holds for every receiver, and the \
                hand-emitted code has no guard either.",
    },
    Row {
        id: "random-mix",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Method calls, with a random class at each call",
            against: "a data cache",
        }),
        run: hits::random_mix,
        about: "One loop of equally hot sites that call tiny methods, in ns per call. The sites \
                see as many classes as in the realistic program, but draw a new one at random \
                for each call.",
    },
    Row {
        id: "megamorphic",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Method calls with 16 classes at every site",
            against: "a data cache",
        }),
        run: hits::megamorphic,
        about: "The random mix with 16 classes at every site, in ns per call.",
    },
    Row {
        id: "poly-property",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "A property of objects of 2 to 8 shapes",
            against: "a data cache",
        }),
        run: hits::poly_property,
        about: "A property of a NaN-boxed object, in ns per access. The cells are a balanced \
                sixth of all combinations. At a skewed site one shape has 80% of the accesses. \
                Every side has the tag in a register.",
    },
    Row {
        id: "stray",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "A property of one shape, after one stray object",
            against: "a data cache",
        }),
        run: hits::stray,
        about: "A property of a NaN-boxed object of one shape, in ns per access. Our slot has \
                room for one case, and its site has seen one other shape once, before a reclaim. \
                The peer has forgotten that shape.",
    },
    Row {
        id: "keyed",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "`object[name]` with 4 shapes and 8 names",
            against: "a global hash table",
        }),
        run: hits::keyed,
        about: "`object[name]` with 4 shapes and 8 names at each site, in random order, in ns \
                per read. The peer probes one global table that has no collisions, in line. The \
                best hand-emitted code is the peer's probe with two branches.",
    },
    Row {
        id: "element",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "`array[index]` with 1 or 3 kinds of array",
            against: "the same checks in line",
        }),
        run: hits::element,
        about: "`array[index]` on NaN-boxed arrays of values, int32s or bytes, in ns per access. \
                Every side checks the index's tag and bound with one compare, and checks a value \
                for a hole. The peer has the same checks in line, and a way for each kind that its \
                site sees, the commonest first. Ours is a slot with a handler for each kind. It \
                knows the commonest only if its site has counted, as a profiled one has.",
    },
    Row {
        id: "closure",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Calls of closures",
            against: "an indirect call",
        }),
        run: hits::closure,
        about: "A call of a NaN-boxed closure, in ns per call. Each site sees one tiny function, \
                and a random one of its closures each time. There are 4,096 closures, or two for \
                each function if that is more. Every side checks that the value is a closure. \
                Our slot then compares the low half of its code's address, and makes a direct call. \
                The peer calls through the closure.",
    },
    Row {
        id: "no-profile",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Calls and getters, compiled before they have run",
            against: "a data cache with no profile",
        }),
        run: hits::no_profile,
        about: "As program-getters, but compiled before any site has run, in ns per call. Our \
                slots have the cold length, and are rewritten at a reclaim once they are warm. \
                The peer loads its table's address and hash function, and calls getters. The \
                hand-emitted code still knows the profile.",
    },
    Row {
        id: "hotspot",
        headline: Some(Headline {
            group: Group::HotSpot,
            work: "Virtual and interface calls with 1 to 16 classes",
            against: "C2 with inlining off",
        }),
        run: hotspot::not_inlined,
        about: "One slot of ours against one site of C2's with callees marked dontinline, in ns \
                per call. Past 8 classes ours uses the vtable for a virtual call, and its hashed \
                table for an interface.",
    },
    Row {
        id: "vtable",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Megamorphic calls through a vtable",
            against: "a vtable call in line",
        }),
        run: hits::vtable,
        about: "Slots of megamorphic sites that have a vtable, against an inline vtable call, in \
                random order, in ns per call. Ours decodes a compressed class, and the peer has \
                a full pointer.",
    },
    Row {
        id: "operator",
        headline: Some(Headline {
            group: Group::Compiled,
            work: "Binary operators on 1 to 4 pairs of types",
            against: "a data cache",
        }),
        run: hits::operator,
        about: "One of 16 binary operators on int/int, double/double, int/double or object/int, \
                in random order, in ns per call. Ours is a slot for one pair, and otherwise a \
                call, as the site asks. The peer finds both classes in line, with a branch for \
                objects or with none, and has ways or a collision-free table of pairs.",
    },
    Row {
        id: "peek-mono",
        headline: Some(Headline {
            group: Group::Interpreter,
            work: "A send to one class, with `peek`",
            against: "a data cache",
        }),
        run: interpreter::peek_mono,
        about: "An interpreter's send to one class, in ns per call. Our instruction has a site, \
                which it peeks at before a lookup. The peer's has a class, a function and a data \
                word.",
    },
    Row {
        id: "peek-poly",
        headline: Some(Headline {
            group: Group::Interpreter,
            work: "A send to 2 to 16 classes, with `peek`",
            against: "a data cache",
        }),
        run: interpreter::peek_poly,
        about: "The same send to several classes, in ns per call. The peer has four ways in the \
                instruction, then a direct-mapped global table with no collisions. It is the faster \
                of one whose full sites keep their ways and one whose full sites skip them.",
    },
    Row {
        id: "lookup-c",
        headline: Some(Headline {
            group: Group::Interpreter,
            work: "Those sends from C, with no `peek`",
            against: "a data cache",
        }),
        run: interpreter::lookup_c,
        about: "The work and peers of both peek rows, with `picache_site_lookup` alone, in ns per \
                call.",
    },
    Row {
        id: "link",
        headline: Some(Headline {
            group: Group::Linking,
            work: "One miss, which makes a stub and patches a call",
            against: "two calls of `mprotect`",
        }),
        run: linking::link,
        about: "A miss from machine code that makes a one-case stub and patches the call, in ns. The \
                peer makes one page writable, writes to it, and makes it executable again.",
    },
    Row {
        id: "threads",
        headline: Some(Headline {
            group: Group::Itself,
            work: "A miss while a second thread misses too",
            against: "one thread alone",
        }),
        run: threads::threads,
        about: "Misses as in the link row, each thread at its own sites in one family, in ns per \
                miss as the slower thread sees it.",
    },
    Row {
        id: "scale",
        headline: Some(Headline {
            group: Group::Itself,
            work: "Making and linking 1,000,000 sites",
            against: "100,000 sites",
        }),
        run: linking::scale,
        about: "Creating sites, attaching them and linking each by a call, in ns for all of them.",
    },
    Row {
        id: "invalidate",
        headline: Some(Headline {
            group: Group::Itself,
            work: "Invalidating 100 sites among 1,000,000",
            against: "100 among 100,000",
        }),
        run: linking::invalidate,
        about: "Invalidating 100 attached sites that are spread evenly among the rest, in ns.",
    },
    Row {
        id: "relocate",
        headline: Some(Headline {
            group: Group::Itself,
            work: "Relocating a site when every class has moved",
            against: "invalidating and relinking it",
        }),
        run: relocate::relocate,
        about: "A collection that moves every class, then a reclaim and a call at each site, in ns \
                per site. Each attached site has one class and one selector, chosen at random. The \
                peer invalidates everything, and so misses at every site.",
    },
    Row {
        id: "cold",
        headline: Some(Headline {
            group: Group::Linking,
            work: "Compiling a site and running it only 64 times",
            against: "a data cache that starts empty",
        }),
        run: cold::cold,
        about: "Compiling a program and running each site 64 times, with a new engine and no \
                reclaim, in ns per site. The sites see classes as in the realistic program, and \
                a function has 16 to 48. Every side assembles each function, and allocates, \
                writes and publishes a block for it. Ours also makes and attaches its sites. The \
                peer is the faster of two data caches that start empty: a way for each site, \
                which keeps its last class, or a collision-free table for each selector.",
    },
    Row {
        id: "phase",
        headline: Some(Headline {
            group: Group::Itself,
            work: "A call at a site that is no longer megamorphic",
            against: "a site that never was",
        }),
        run: phase::phase,
        about: "Sites that met 32 classes for 8 reclaims, and have since met one for 20, in ns per \
                call. Each is called between any two reclaims. The peer is fresh sites of the \
                same form, which have only ever met that class.",
    },
    Row {
        id: "steady-megamorphic",
        headline: Some(Headline {
            group: Group::Itself,
            work: "A call at a site that stays megamorphic",
            against: "the same with recovery off",
        }),
        run: steady::steady_megamorphic,
        about: "Sites that go on meeting 32 classes in random order, in ns per method call. The \
                time is the sum of all calls and all reclaims, and so includes every trial. The \
                first cell of each form starts with the sites' first calls. The peer is the same \
                sites with recovery off, in an engine of their own that is reclaimed as often.",
    },
    Row {
        id: "minor",
        headline: Some(Headline {
            group: Group::Itself,
            work: "A minor collection with 200,000 old sites",
            against: "2,000 old sites",
        }),
        run: minor::minor,
        about: "`relocate_young` for a collection that moves 100 young classes, in ns. Each is \
                cached at one attached site, and those are spread evenly among the old attached \
                sites, of which there are 100 for each old class. A survivor stays young and \
                moves every time. A new class has just been cached, and becomes old.",
    },
    Row {
        id: "inlining",
        headline: Some(Headline {
            group: Group::HotSpot,
            work: "The same calls, where HotSpot may inline",
            against: "C2 with inlining on",
        }),
        run: hotspot::inlined,
        about: "As the hotspot row, but C2 may inline the callees, in ns per call.",
    },
    Row {
        id: "counting",
        headline: Some(Headline {
            group: Group::Itself,
            work: "A call at a site that counts its receivers",
            against: "a site that does not count",
        }),
        run: hits::counting,
        about: "Attached calls whose sites count, each in a stub of its own, against attached \
                calls whose sites do not, in ns per call.",
    },
    Row {
        id: "entries",
        headline: None,
        run: from_rust::entries_and_lookup,
        about: "The ways in from Rust, in ns per call: one loop over the sites, as in an interpreter, \
                with one selector. The data cache has four ways and a global hash map.",
    },
    Row {
        id: "churn",
        headline: None,
        run: churn::churn,
        about: "A class's life in a lookup-only engine, in ns: it is made, sent to at 4 sites, \
                invalidated by key and dropped. Each of those sites also sends to one of its steady \
                classes, if it has any, and every 256th class is followed by a reclaim.",
    },
    Row {
        id: "startup",
        headline: None,
        run: startup::startup,
        about: "From `Engine::new` until the first attached call has linked and returned, in µs.",
    },
    Row {
        id: "pause",
        headline: None,
        run: pause::pause,
        about: "The longest that a miss which patches takes while a sweep covers the attached sites \
                of another family, in ms. Idle is as long a time with no sweep. Each figure is the \
                least of several tries.",
    },
    Row {
        id: "memory",
        headline: None,
        run: memory::memory,
        about: "Bytes per site: heap as requested from the allocator, stubs, and the VM's handles. \
                In the last column each site has its own selector, class, callee and stub.",
    },
];
