//! Options, statistics, and files as people save them.

use std::path::Path;
use std::process::Stdio;

use crate::run::{DISPATCHES, assert_fails, assert_prints, command, modes, run, save};

#[test]
fn line_endings_and_a_byte_order_mark_change_nothing() {
    let source = "// A comment.\nprint \"é\nb\";\nprint missing;\n";
    let variants = [
        ("crlf", source.replace('\n', "\r\n")),
        ("cr", source.replace('\n', "\r")),
        ("bom", format!("\u{feff}{source}")),
    ];
    for (name, variant) in variants {
        let outcome = run(&[], &save(name, variant));
        assert_eq!(outcome.output, "é\nb\n", "{name}");
        assert_eq!(outcome.errors, "Undefined variable 'missing'.\n[line 4] in script\n", "{name}");
    }
}

#[test]
fn an_unexpected_character_is_named_only_if_it_is_invisible() {
    let details = [
        ('\u{a0}', " U+00A0 (no-break space)"),
        ('\u{200b}', " U+200B (zero-width space)"),
        ('\u{feff}', " U+FEFF (byte order mark)"),
        ('\0', " U+0000 (null)"),
        ('\u{1a}', " U+001A (Ctrl-Z)"),
        ('\u{1}', " U+0001"),
        ('\u{2003}', " U+2003"),
        ('\u{202e}', " U+202E"),
        ('\u{fe0f}', " U+FE0F"),
        ('\u{e0041}', " U+E0041"),
        ('|', ""),
        ('\\', ""),
        ('\'', ""),
        ('é', ""),
        ('“', ""),
        ('😀', ""),
    ];
    for (character, detail) in details {
        let outcome = run(&[], &save("unexpected", format!("print 1;\nprint{character} 2;")));
        assert_eq!(outcome.errors, format!("[line 2] Error: Unexpected character{detail}.\n"));
        assert_eq!(outcome.status, Some(65));
    }
}

#[test]
fn strings_and_comments_may_have_invisible_characters() {
    let file = save("invisible", "// a\u{200b}b\nprint \"a\u{a0}b\";");
    assert_prints(&[], &file, "a\u{a0}b\n");
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    assert_fails(&[], Path::new("no-such-file.lox"), 74, "cannot read no-such-file.lox");
    assert_fails(&[], Path::new("."), 74, "cannot read .");
    assert_fails(&[], &save("latin-1", b"print \"\xe9\";"), 74, "UTF-8");
}

#[test]
fn bad_arguments_get_the_usage() {
    assert_fails(&["--tier=fast"], Path::new("a.lox"), 64, "unknown option --tier=fast\nusage:");
    assert_fails(&["b.lox"], Path::new("a.lox"), 64, "expected one file\nusage:");
}

#[test]
fn the_jit_runs_or_says_why_not() {
    let file = save("one", "print 1;");
    match cfg!(jit) {
        true => assert_prints(&["--tier=jit"], &file, "1\n"),
        false => assert_fails(&["--tier=jit"], &file, 69, "no JIT here: there is one only for"),
    }
}

#[test]
fn a_closed_pipe_ends_the_program() {
    let file = save("endless", "while (true) print 1;");
    let mut lox = command().arg(file).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    drop(lox.stdout.take());
    assert_eq!(lox.wait().unwrap().code(), Some(74));
}

#[test]
fn stats_count_sites_by_state() {
    let source = "
        class A { init() { this.x = 1; } }
        class B { init() { this.x = 2; } }
        var a = A();
        var b = B();
        fun either(it) { if (it == nil) return it.never; return it.x; }
        either(a);
        for (var i = 0; i < 1000; i = i + 1) either(b);";
    let file = save("stats", source);
    for dispatch in DISPATCHES {
        let stats = run(&["--stats", "--tier=interpreter", dispatch], &file).errors;
        for line in [" 1 unlinked sites", " 6 monomorphic sites", " 1 polymorphic", " 0 compiled"] {
            assert!(stats.contains(line), "{dispatch}: {stats}");
        }
        // Compiled code takes the sites over with their cases, though it never sees an `A`.
        let stats = run(&["--stats", dispatch], &file).errors;
        let compiled = if cfg!(jit) { " 2 compiled" } else { " 0 compiled" };
        assert!(
            stats.contains(" 1 polymorphic") && stats.contains(compiled),
            "{dispatch}: {stats}"
        );
    }
}

#[test]
fn sites_keep_their_cases_when_shapes_move_and_lose_those_of_the_dead() {
    let source = r#"
        fun make() { class A { init() { this.x = 1; } } return A(); }
        fun kept(it) { return it.x; }
        fun lost(it) { return it.x; }
        var a = make();
        var b = make();
        kept(a); kept(b);
        lost(a); lost(make());
        "one more" + " collection";"#;
    let file = save("moving", source);
    for mode in modes() {
        // The call of `A`, the store in `init`, and `kept`; and without a collection, `lost`.
        for (option, sites) in [("--stress-gc", " 3 polymorphic"), ("--stats", " 4 polymorphic")] {
            let stats = run(&[mode[0], mode[1], option, "--stats"], &file).errors;
            assert!(stats.contains(sites), "{mode:?} {option}: {stats}");
        }
    }
}

#[test]
fn stress_collects_at_every_allocation() {
    // A class with its template, two instances, a cell, a closure, a string, a bound method, and an
    // overflow object.
    let source = r#"
        class A { m() {} }
        A();
        var a = A();
        { var cell; fun closure() { cell; } }
        "a" + "b";
        a.m;
        a.x = a.y = a.z = 1;"#;
    let file = save("stress", source);
    for mode in modes() {
        let stats = run(&[mode[0], mode[1], "--stress-gc", "--stats"], &file).errors;
        assert!(stats.contains(" 8 collections"), "{mode:?}: {stats}");
    }
}
