//! One of the race's portable rows as a program, which `scripts/against-release` builds against each
//! version of the library. It prints the headings, then each cell's label, a tab and its time.

#[allow(dead_code, reason = "the rest of the race uses it")]
mod suite {
    pub mod portable;
    pub mod timing;
    pub mod workload;
}

use suite::portable::{churn, lookups};
use suite::timing::Effort;

fn main() {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let effort = if has("--quick") { Effort::QUICK } else { Effort::FULL };
    let (axes, times) = match std::env::args().next_back().as_deref() {
        Some("churn") => (churn::AXES, churn::run(&effort)),
        Some("lookups") => (lookups::AXES, lookups::run(&effort)),
        _ => panic!("the last argument must be churn or lookups"),
    };
    println!("{axes}");
    for (label, nanoseconds) in times {
        println!("{label}\t{nanoseconds}");
    }
}
