//! Races picache against its peers, and against hand-emitted code of the best shape.
//!
//! ```text
//! cargo bench --bench race                  every row, as Markdown
//! cargo bench --bench race -- stray link    only those rows
//! cargo bench --bench race -- --only TEXT   in most rows, only the cells whose label has TEXT
//! cargo bench --bench race -- --json        one line for each row that has a ratio
//! cargo bench --bench race -- --cells FILE  prints only the summary, and writes the cells to FILE
//! cargo bench --bench race -- --quick       small sizes: checks results, and its times mean nothing
//! ```
//!
//! `docs/performance.md` explains the method. Its figures are what a run with `--cells` prints, and
//! `cells.md`, beside this file, is what that run writes.
//!
//! | in `suite/` | what it holds |
//! |---|---|
//! | `rows/` | the list of rows, and the cells of each |
//! | `workload/` | which site sees which class, and when |
//! | `vm/` | the objects, methods and loops that all sides in machine code share |
//! | `sides/` | our sites, the peers and the hand-emitted code |
//! | `isa/` | the instructions for `vm/` and `sides/` |
//! | `interpreter/`, `jvm.rs` | the sides that are an interpreter's, and HotSpot |
//! | `timing.rs`, `report.rs` | measuring, and printing |

use std::process::ExitCode;

#[cfg(all(machine_code, target_os = "linux"))]
mod suite;

#[cfg(not(all(machine_code, target_os = "linux")))]
mod suite {
    pub fn run(_arguments: &[String]) -> Result<(), String> {
        println!("The race is skipped: it needs Linux on x86-64 or aarch64.");
        Ok(())
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let Err(why) = suite::run(&arguments) {
        eprintln!("race: {why}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
