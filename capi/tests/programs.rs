//! Installs the libraries to a prefix, then builds and runs C and C++ programs against it.
// Rust makes no shared library for a target whose C library is linked statically.
#![cfg(all(target_os = "linux", not(target_feature = "crt-static")))]
#![cfg_attr(not(machine_code), allow(dead_code, unused_imports, reason = "gated tests use them"))]

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

const TARGET: &str = env!("PICACHE_TARGET");
const STRICT: [&str; 5] = ["-O2", "-Wall", "-Wextra", "-Werror", "-pedantic"];
const SIGABRT: i32 = 6;

#[derive(Clone, Copy, Debug)]
enum Link {
    Static,
    Shared,
    /// Static, and not position-independent.
    Fixed,
    /// The program loads the library itself.
    Loaded,
}

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn output(command: &mut Command) -> Output {
    command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
}

fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = output(command);
    assert!(status.success(), "{command:?}: {status}\n{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// Where the libraries are. `cargo test` builds only those that Rust can link, so this asks for them.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--offline", "--message-format=json-render-diagnostics"]);
    cargo.arg("--manifest-path").arg(source("Cargo.toml"));
    cargo.args((TARGET != env!("PICACHE_HOST")).then(|| format!("--target={TARGET}")));
    cargo.args(cfg!(feature = "disassembly").then_some("--features=disassembly"));
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    let archive = succeed(&mut cargo).lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let mut files = message["filenames"].as_array()?.iter().filter_map(|file| file.as_str());
        files.find(|file| file.ends_with("/libpicache.a")).map(PathBuf::from)
    });
    archive.expect("cargo built libpicache.a").parent().unwrap().to_owned()
});

static WORK: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("capi");
    if directory.exists() {
        fs::remove_dir_all(&directory).unwrap();
    }
    fs::create_dir_all(&directory).unwrap();
    directory
});

static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = WORK.join("prefix");
    succeed(install().arg("--prefix").arg(&prefix));
    prefix
});

fn install() -> Command {
    let mut command = Command::new("bash");
    command.arg(source("install")).arg("--from").arg(&*BUILT).env_remove("DESTDIR");
    command
}

fn compiler(cpp: bool) -> Command {
    let (variable, default, standard) =
        if cpp { ("CXX", "c++", "-std=c++17") } else { ("CC", "cc", "-std=c11") };
    let line = env::var(format!("{variable}_{}", TARGET.replace('-', "_")));
    let line = line.or_else(|_| env::var(variable)).unwrap_or(default.into());
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or(default));
    command.args(words).arg(standard).args(STRICT).arg("-I").arg(PREFIX.join("include"));
    command
}

/// Compiles `file`, and gives the command that runs it.
fn program(file: &Path, link: Link) -> Command {
    let binary = WORK.join(format!("{}-{link:?}", file.file_stem().unwrap().display()));
    let lib = PREFIX.join("lib");
    let mut compile = compiler(file.extension().unwrap() == "cpp");
    compile.arg(file).arg("-o").arg(&binary).arg("-pthread");
    match link {
        Link::Static => compile.arg(lib.join("libpicache.a")).args(["-ldl", "-lm"]),
        Link::Shared => compile.arg("-L").arg(&lib).arg("-lpicache"),
        Link::Fixed => compile.arg(lib.join("libpicache.a")).args(["-ldl", "-lm", "-no-pie"]),
        Link::Loaded => compile.arg("-ldl"),
    };
    succeed(&mut compile);
    runner(&binary)
}

/// The command that runs `binary`, under an emulator if the tests are.
fn runner(binary: &Path) -> Command {
    let emulator = env::var("PICACHE_RUNNER").unwrap_or_default();
    let mut words = emulator.split_whitespace().map(Path::new).chain([binary]);
    let mut run = Command::new(words.next().unwrap());
    run.args(words).current_dir(&*WORK).env("LD_LIBRARY_PATH", PREFIX.join("lib"));
    run
}

fn passes(name: &str, link: Link) {
    succeed(&mut program(&source("tests/c").join(name), link));
}

/// The names of the functions that the header declares, and does not define in line.
fn declared_functions() -> impl Iterator<Item = &'static str> {
    let (exported, _inline) =
        include_str!("../include/picache.h").split_once("PICACHE_PEEK_H").unwrap();
    let declarations = exported.lines().filter(|line| {
        line.starts_with(char::is_alphabetic) && !line.starts_with("typedef") && line.contains('(')
    });
    declarations.filter_map(|line| line.split('(').next()?.rsplit([' ', '*']).next())
}

#[test]
#[cfg(machine_code)]
fn the_quickstart_runs_static_and_shared() {
    for link in [Link::Static, Link::Shared] {
        let printed = succeed(&mut program(&source("examples/quickstart.c"), link));
        assert_eq!(printed, include_str!("../examples/quickstart.out"));
    }
}

#[test]
#[cfg(machine_code)]
fn keys_conventions_tables_and_resolvers() {
    passes("calls.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn code_attachments_reclamation_and_faults() {
    passes("jit.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn invalidation_profiles_and_events() {
    passes("changes.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_moving_collector() {
    passes("moving.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_generational_collector() {
    passes("young.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn sites_are_made_in_bulk() {
    passes("bulk.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn recovery_and_when_to_reclaim() {
    passes("recovery.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn handlers_by_entry_and_by_lookup() {
    passes("handlers.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn guards_by_entry_by_slot_and_by_lookup() {
    passes("guards.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn what_is_bounded_or_comes_back() {
    passes("lifetimes.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn guards_of_two_words() {
    passes("two_words.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn inline_slots() {
    passes("slots.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn slots_that_call_and_their_return_addresses() {
    passes("slot_calls.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_slot_with_its_own_registers() {
    passes("slot_registers.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn the_lengths_of_slots() {
    passes("slot_lengths.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn bad_slot_options_are_refused() {
    passes("bad_slots.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn answers_for_every_receiver() {
    passes("every_receiver.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_pinned_base_register() {
    passes("pinned_base.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn watches_and_watchpoints() {
    passes("watches.c", Link::Shared);
}

#[test]
fn tagged_actions() {
    passes("tagged.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_family_with_no_resolver() {
    passes("no_resolver.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn the_writer_that_changes_protection() {
    passes("protection.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_builder_records_and_installs_functions() {
    passes("builder.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn bad_uses_of_a_builder_are_refused() {
    passes("bad_builders.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn names_and_options_for_tools() {
    passes("names.c", Link::Shared);
}

#[test]
fn bad_handlers_are_refused() {
    passes("bad_handlers.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn bad_input_is_refused() {
    passes("refusals.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn older_and_newer_structs_work() {
    passes("sizes.c", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn dispatch_on_cpp_vtables() {
    passes("vtables.cpp", Link::Shared);
}

#[test]
#[cfg(machine_code)]
fn a_resolver_can_throw_or_longjmp() {
    passes("escapes.cpp", Link::Static);
    passes("escapes.cpp", Link::Shared);
}

/// The heap starts at a random address.
#[test]
#[cfg(machine_code)]
fn code_memory_leaves_the_heap_room_to_grow() {
    let mut run = program(&source("tests/c/fixed_address.c"), Link::Fixed);
    (0..20).for_each(|_| _ = succeed(&mut run));
}

#[test]
fn the_shared_library_stays_loaded() {
    passes("reloading.c", Link::Loaded);
}

#[test]
fn errors_have_messages_while_exiting_and_threads_leak_nothing() {
    passes("exiting.c", Link::Static);
    passes("exiting.c", Link::Shared);
}

#[test]
fn the_static_library_defines_only_the_api_and_gdbs_symbols() {
    let mut readelf = Command::new("readelf");
    readelf.args(["--wide", "--syms"]).arg(PREFIX.join("lib/libpicache.a"));
    let table = succeed(&mut readelf);
    let mut defined = BTreeSet::new();
    for line in table.lines() {
        let columns: Vec<_> = line.split_whitespace().collect();
        if let [_, _, _, _, binding @ ("GLOBAL" | "WEAK" | "UNIQUE"), .., section, name] =
            columns[..]
            && section != "UND"
        {
            defined.insert((binding, name));
        }
    }

    let mut expected: BTreeSet<_> = declared_functions().map(|name| ("GLOBAL", name)).collect();
    if cfg!(machine_code) {
        expected.insert(("WEAK", "__jit_debug_descriptor"));
        expected.insert(("WEAK", "__jit_debug_register_code"));
    }
    let differences: Vec<_> = defined.symmetric_difference(&expected).take(20).collect();
    assert!(differences.is_empty(), "{differences:?}");
}

#[test]
fn the_static_library_leaves_maths_to_the_c_library() {
    passes("maths.c", Link::Static);
}

#[test]
#[cfg(machine_code)]
fn the_static_library_links_beside_another_rust_library() {
    let ours = PREFIX.join("lib/libpicache.a");
    let theirs = WORK.join("libneighbour.a");
    let binary = WORK.join("neighbour");
    // With LTO, a library has its runtime in the same object as its own functions.
    for lto in ["-Clto=off", "-Clto=fat"] {
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=staticlib", "--target", TARGET, lto]);
        succeed(rustc.arg(source("tests/neighbour/library.rs")).arg("-o").arg(&theirs));
        for libraries in [[&ours, &theirs], [&theirs, &ours]] {
            let mut compile = compiler(true);
            compile.arg(source("tests/neighbour/program.cpp")).args(libraries);
            succeed(compile.args(["-pthread", "-ldl", "-lm", "-o"]).arg(&binary));
            succeed(&mut runner(&binary));
        }
    }
}

#[test]
#[cfg(machine_code)]
fn a_call_with_no_answer_aborts_and_says_why() {
    let ended = output(&mut program(&source("tests/c/unanswered.c"), Link::Shared));
    assert_eq!(ended.status.signal(), Some(SIGABRT));
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(said.contains("no answer for selector 0x64 and key 0x7"), "{said}");
}

#[test]
#[cfg(machine_code)]
fn a_freed_batch_does_not_hide_a_refused_barrier() {
    passes("refused_barrier.c", Link::Shared);
}

/// Padding would hold garbage where a later version puts a field.
#[test]
fn the_header_is_clean_c_and_cpp_with_no_padding() {
    for (cpp, language) in [(false, "c"), (true, "c++")] {
        let header = PREFIX.join("include/picache.h");
        succeed(compiler(cpp).args(["-Wpadded", "-fsyntax-only", "-x", language]).arg(header));
    }
}

#[test]
fn peeks_work_in_each_dialect() {
    passes("peek.c", Link::Static);
    for (cpp, dialect) in [(false, ["-std=c99", "-xc"]), (true, ["-std=c++17", "-xc++"])] {
        succeed(compiler(cpp).args(dialect).arg("-fsyntax-only").arg(source("tests/c/peek.c")));
    }
    // With 32-bit pointers, and as a compiler with none of GCC's extensions sees it.
    let narrow = cfg!(target_arch = "x86_64").then_some("-m32");
    for flag in narrow.into_iter().chain(["-U__GNUC__"]) {
        let mut compile = compiler(false);
        compile.args([flag, "-std=c99", "-ffreestanding", "-Wconversion", "-fsyntax-only", "-xc"]);
        succeed(compile.arg(PREFIX.join("include/picache.h")));
    }
}

#[test]
fn macros_work_in_each_dialect() {
    passes("macros.c", Link::Shared);
    for (cpp, dialect) in [(false, ["-std=c99", "-xc"]), (true, ["-std=c++17", "-xc++"])] {
        succeed(compiler(cpp).args(dialect).arg("-fsyntax-only").arg(source("tests/c/macros.c")));
    }
}

#[test]
fn every_kind_of_step_and_op_has_a_tested_macro() {
    let header = include_str!("../include/picache.h");
    let program = include_str!("c/macros.c");
    for (kinds, macros) in [("PICACHE_STEP_", "PICACHE_KEY_"), ("PICACHE_OP_", "PICACHE_")] {
        let definition = format!("#define {kinds}");
        assert!(header.contains(&definition));
        for rest in header.split(&definition).skip(1) {
            let (name, _) = rest.split_once(' ').unwrap();
            assert!(program.contains(&format!("{macros}{name}(")), "{kinds}{name}");
        }
    }
}

#[test]
fn the_manual_compiles() {
    let read = |page| fs::read_to_string(source(page)).unwrap();
    let manual = read("../docs/c.md") + &read("../docs/interpreter.md");
    let blocks = manual.split("```c\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let code: String = blocks.collect();
    assert!(code.contains("picache_builder_finish"));
    fs::write(WORK.join("manual.c"), code).unwrap();
    succeed(compiler(false).arg("-fsyntax-only").arg(WORK.join("manual.c")));
}

#[test]
fn the_programs_call_every_function() {
    let files = fs::read_dir(source("tests/c")).unwrap();
    let tests: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let (called, uncalled): (Vec<_>, Vec<_>) =
        declared_functions().partition(|name| tests.contains(&format!("{name}(")));
    assert!(called.contains(&"picache_site_lookup") && uncalled.is_empty(), "{uncalled:?}");
}

#[test]
fn install_stages_under_destdir() {
    let stage = WORK.join("stage");
    succeed(
        install().args(["--prefix=/opt/vm", "--libdir", "/opt/vm/lib64"]).env("DESTDIR", &stage),
    );
    for file in ["include/picache.h", "lib64/libpicache.a", "lib64/libpicache.so"] {
        assert!(stage.join("opt/vm").join(file).is_file(), "{file}");
    }
    let described = fs::read_to_string(stage.join("opt/vm/lib64/pkgconfig/picache.pc")).unwrap();
    assert!(described.starts_with("prefix=/opt/vm\nlibdir=/opt/vm/lib64\n"), "{described}");
    assert!(described.contains(concat!("Version: ", env!("CARGO_PKG_VERSION"), "\n")));

    for bad in ["--prefix=relative", "--prefix", "--bindir=/bin", "--from=nowhere"] {
        assert!(!output(install().arg(bad).env("DESTDIR", &stage)).status.success(), "{bad}");
    }
    fs::remove_dir_all(stage).unwrap();
}

#[test]
fn install_writes_nothing_if_a_tool_is_missing_or_wrong() {
    let prefix = WORK.join("never-made");
    // This stands for an objcopy that accepts its options and hides nothing.
    let only_copies = WORK.join("only-copies");
    fs::write(&only_copies, r#"cp "${@: -2}""#).unwrap();
    let only_copies = format!("bash {}", only_copies.display());
    for (variable, tool, message) in [
        ("READELF", "no-such-tool", "no-such-tool was not found: install GNU binutils"),
        ("LD", "no-such-tool", "Install GNU binutils for that processor"),
        ("OBJCOPY", "false", "Install GNU binutils for that processor"),
        ("OBJCOPY", &only_copies, "exposed (>) symbols"),
    ] {
        let ended = output(install().arg("--prefix").arg(&prefix).env(variable, tool));
        let said = String::from_utf8_lossy(&ended.stderr);
        assert!(!ended.status.success() && said.contains(message), "{variable}={tool}: {said}");
        assert!(!prefix.exists(), "{variable}={tool}");
    }
}
