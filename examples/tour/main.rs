//! Feeds a site more and more classes and shows each of its states, and then a property.
//!
//! ```text
//! cargo run --release --example tour              two screens
//! cargo run --release --example tour -- --full    every site's cases and code, and lookups too
//! ```
//!
//! To build it as a program of your own, copy this folder to `src` in a new crate. It depends on
//! `memoffset`, and on `picache` with the feature `disassembly`.

// The tour's JIT has instructions for these two ISAs.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod calls;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod compiler;
mod lookups;
mod page;
mod property;

use std::process::ExitCode;

use page::Page;
use picache::{Engine, Error};

const USAGE: &str = "usage: tour [--full]";

fn tour(engine: &Engine, is_full: bool) -> Result<String, Error> {
    let mut page = Page::new(is_full);
    let patching = engine.patching();
    match &patching {
        Ok(()) => {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            calls::show(engine, &mut page)?;
        }
        Err(why) => page.say(format!("There is no machine code to show: {why}.\n")),
    }
    if patching.is_err() || is_full {
        lookups::show(engine, &mut page)?;
    }
    if !is_full {
        page.say("\nFor all that each site holds, add `-- --full`.");
    }
    Ok(page.into_text())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let is_full = match &arguments[..] {
        [] => false,
        [flag] if flag == "--full" => true,
        [flag] if flag == "--help" => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    match Engine::new().and_then(|engine| tour(&engine, is_full)) {
        Ok(text) => {
            print!("{text}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("tour: {error}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_SCREENS: usize = 70;
    /// Whether picache patches code on this target.
    const HAS_MACHINE_CODE: bool = cfg!(all(
        target_pointer_width = "64",
        target_endian = "little",
        any(
            all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")),
            all(windows, target_arch = "x86_64")
        )
    ));

    #[test]
    fn it_fits_two_screens_and_the_flag_shows_more() {
        let [short, full] = [false, true].map(|full| tour(&Engine::new().unwrap(), full).unwrap());
        assert!(short.lines().count() <= TWO_SCREENS, "{short}");
        assert!(short.contains("point.x") && !short.contains("misses,"), "{short}");
        assert_eq!(short.contains("inline slot, armed"), HAS_MACHINE_CODE, "{short}");
        assert_eq!(short.contains("cmp"), HAS_MACHINE_CODE, "{short}");
        assert!(!full.contains("(bad)"), "{full}");
        assert!(full.contains("misses,") && full.contains("ns per lookup"), "{full}");
    }

    #[test]
    fn with_no_machine_code_it_shows_lookups_and_says_why() {
        let engine = Engine::for_lookups().unwrap();
        let text = tour(&engine, false).unwrap();
        let why = engine.patching().unwrap_err();
        for part in [&why.to_string(), "== monomorphic", "== polymorphic", "== hashed", "point.x"] {
            assert!(text.contains(part), "{part}: {text}");
        }
        assert!(text.lines().count() <= TWO_SCREENS, "{text}");
    }
}
