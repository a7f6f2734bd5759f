//! Programs that are very deep or very large give the right result or a clear error.

use crate::run::{TIERS, assert_fails, assert_prints, modes, save};

#[test]
fn endless_recursion_of_every_kind_is_a_stack_overflow() {
    let programs = [
        "fun f() { f(); } f();",
        "class A { init() { A(); } } A();",
        "class A { m() { var bound = this.m; bound(); } } A().m();",
        "class A {} var a = A(); fun f() { a.f(); } a.f = f; f();",
    ];
    for (index, source) in programs.iter().enumerate() {
        let file = save(&format!("recursion-{index}"), source);
        TIERS.iter().for_each(|it| assert_fails(&[it], &file, 70, "Stack overflow.\n[line 1] in "));
    }
}

#[test]
fn deep_recursion_that_ends_works() {
    let source = "fun sum(n) { if (n == 0) return 0; return n + sum(n - 1); } print sum(50000);";
    let file = save("deep", source);
    modes().for_each(|mode| assert_prints(&mode, &file, "1250025000\n"));
}

#[test]
fn nesting_works_up_to_a_limit() {
    // What comes before, what opens a level, the middle, what closes a level, and what comes after.
    let forms = [
        ["print ", "(", "1", ")", ";"],
        ["print ", "--", "1", "", ";"],
        ["print ", "", "1", " * 1", ";"],
        ["var a; print ", "a = ", "1", "", ";"],
        ["fun f() { return f; } f", "", "", "()", "; print 1;"],
        ["", "{", "print 1;", "}", ""],
        ["", "if (false) 0; else ", "print 1;", "", ""],
        ["", "fun f() {", "print 1;", "} f();", ""],
        ["", "class A { init() {", "print 1;", "} } A();", ""],
    ];
    for (index, [before, open, middle, close, after]) in forms.into_iter().enumerate() {
        let nest = |depth| {
            let source = [before, &open.repeat(depth), middle, &close.repeat(depth), after];
            save(&format!("nesting-{index}"), source.concat())
        };
        assert_prints(&[], &nest(990), "1\n");
        assert_fails(&[], &nest(10_000), 65, "Can't nest more than 2000 deep.");
    }
}

#[test]
fn a_function_can_have_many_locals_but_not_any_number() {
    let locals = |count| {
        let declarations = String::from_iter((0..count).map(|it| format!("var v{it} = {it};")));
        let last = count - 1;
        save(
            "locals",
            format!("fun same(x) {{ return x; }} {{ {declarations} print same(v{last}) + 1; }}"),
        )
    };
    let file = locals(1400);
    TIERS.iter().for_each(|tier| assert_prints(&[tier], &file, "1400\n"));
    assert_fails(&[], &locals(66_000), 65, "Too many variables and temporaries in function.");
}

#[test]
fn a_function_that_is_too_long_to_compile_is_interpreted() {
    // Each `-` is an instruction.
    let body = format!("n = {}n;", "-".repeat(1001)).repeat(101);
    let file = save("long", format!("fun f(n) {{ {body} return n; }} print f(1);"));
    assert_prints(&[if cfg!(jit) { "--tier=jit" } else { "--tier=auto" }], &file, "-1\n");
}

/// On aarch64 it is nearly the longest function that is compiled, and its first slot is far from its
/// fallback.
#[test]
fn an_error_at_the_first_of_many_sites_has_its_own_line() {
    let body = "a.x = a;\n".repeat(1400);
    let file = save("many-sites", format!("class A {{}}\nfun f(a) {{\n{body}}}\nf(A());\nf(1);"));
    for mode in modes() {
        assert_fails(&mode, &file, 70, "Only instances have fields.\n[line 3] in f");
    }
}

#[test]
fn the_heap_grows_and_keeps_what_is_live() {
    let source = "
        class Link { init(next) { this.next = next; } }
        var list;
        for (var i = 0; i < 200000; i = i + 1) list = Link(list);
        var length = 0;
        for (; list; list = list.next) length = length + 1;
        print length;";
    assert_prints(&[], &save("heap", source), "200000\n");
}
