//! A threaded C program under the sanitizers of GCC and Clang.

use std::process::Output;

use crate::{SOURCES, Subject, output, succeed};

const COMPILERS: [&str; 2] = ["gcc", "clang"];
const LIBRARIES: [&str; 2] = ["libpicache.a", "libpicache.so"];

/// Builds `threads.c` with `flags`, by each compiler and with each library, and gives `check` each one.
fn for_each_build(name: &str, flags: &str, check: impl Fn(&Subject)) {
    for library in LIBRARIES {
        let (subject, library) = Subject::with_library(&format!("{name}-{library}"), library);
        for compiler in COMPILERS {
            println!("{compiler} with {}", library.display());
            let common = "-std=c11 -O2 -Wall -Werror -o subject -Wl,-rpath,$ORIGIN,--gc-sections";
            let mut compile = subject.command(&format!("{compiler} {common} {flags}"));
            compile.args([format!("-I{SOURCES}/../../include"), format!("{SOURCES}/threads.c")]);
            succeed(compile.arg(&library).args(["-pthread", "-ldl", "-lm", "-Wl,--strip-debug"]));
            check(&subject);
        }
    }
}

/// Older sanitizers cannot start where the kernel randomises many bits of an address, so this turns
/// that off.
fn run(subject: &Subject, argument: &str) -> (bool, String) {
    let Output { status, stderr, .. } =
        output(&mut subject.command(&format!("setarch --addr-no-randomize ./subject {argument}")));
    (status.success(), String::from_utf8_lossy(&stderr).into_owned())
}

fn assert_reports_nothing(subject: &Subject) {
    let (succeeded, said) = run(subject, "correct");
    assert!(succeeded && said.is_empty(), "{said}");
}

#[test]
fn thread_sanitizer_reports_the_vms_race_and_no_other() {
    for_each_build("thread", "-fsanitize=thread -DTHREAD_SANITIZER", |subject| {
        assert_reports_nothing(subject);
        let (succeeded, said) = run(subject, "race");
        let summaries: Vec<_> = said.lines().filter(|line| line.starts_with("SUMMARY")).collect();
        assert!(!succeeded && !summaries.is_empty(), "{said}");
        assert!(said.contains("unguarded_count"), "{said}");
    });
}

#[test]
fn address_and_undefined_behaviour_sanitizers_report_nothing() {
    for_each_build("address", "-fsanitize=address,undefined", assert_reports_nothing);
}
