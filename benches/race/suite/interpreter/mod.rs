//! An interpreter's send instruction, in Rust and in C, with our sites and with data caches.

pub mod in_c;
pub mod in_rust;
mod peers;
pub mod vm;

/// The peers for sites of so many classes, in the order of their times in either language.
pub fn peer_names(classes: usize) -> &'static [&'static str] {
    if classes == 1 { &["one entry"] } else { &["ways kept", "ways skipped"] }
}
