//! The suites in `tests/suite` and the example programs, in every mode.

use crate::run::{MODES, directory_with, som};

fn suite(file: &str, checks: usize) {
    for mode in MODES {
        let outcome = som("tests/suite", &[mode, "--heap=8", file]);
        outcome.assert_prints(&format!("{checks} checks held\n"));
    }
}

#[test]
fn numbers() {
    suite("Numbers.som", 849);
}

#[test]
fn blocks() {
    suite("Blocks.som", 31);
}

#[test]
fn blocks_mean_the_same_when_nothing_is_inlined() {
    som("tests/suite", &["NothingInlined.som"]).assert_prints("31 checks held\n");
}

#[test]
fn sends() {
    suite("Sends.som", 203);
}

#[test]
fn redefinition() {
    suite("Redefinition.som", 113);
}

#[test]
fn garbage_is_collected_within_a_small_heap() {
    suite("Garbage.som", 8);
}

#[test]
fn example_programs() {
    som("programs", &["Shapes.som"])
        .assert_prints("with a Square: 9\nwith a Rectangle: 19\nwith a Circle: 22.14\n");
    som("programs", &["LiveEdit.som"]).assert_prints("Hello, world\nGood morning, world\n");
    som(".", &["-cp", "tests:programs", "Factorial", "21"])
        .assert_prints("21! = 51090942171709440000\n");
}

#[test]
fn stats_count_sites_by_their_keys() {
    let source = b"Main = (
        five: x = ( ^x isNil )
        many: x = ( ^x isNil )
        run = (
            #(1 1.5 'a' #a #()) do: [ :each | self five: each. self many: each ].
            self many: nil. self many: true. self many: false. self many: self.
            super isNil ) )";
    let directory = directory_with(&[("Main.som", source)]);
    for mode in MODES {
        let stats = som(&directory, &[mode, "--stats", "Main.som"]).stderr;
        for line in [" 1  bound (super)\n", " 1  polymorphic, 5 keys\n", " 1  megamorphic\n"] {
            assert!(stats.contains(line), "{mode}: {stats}");
        }
    }
}

#[test]
fn a_stack_trace_names_methods_and_blocks() {
    let source = b"Main = ( run = ( [ self inner ] value ) inner = ( system printStackTrace ) )";
    let directory = directory_with(&[("Main.som", source)]);
    for mode in MODES {
        som(&directory, &[mode, "Main.som"])
            .assert_prints("Main>>inner\na block in Main>>run\nMain>>run\nSystem>>initialize:\n");
    }
}

#[test]
fn the_class_path_comes_before_the_built_in_library() {
    let directory = directory_with(&[
        ("Main.som", b"Main = ( run = ( nil println. system exit: 7 ) )"),
        ("Nil.som", b"Nil = ( notNil = ( ^false ) asString = ( ^'nothing' ) )"),
    ]);
    let outcome = som(directory, &["Main.som"]);
    assert_eq!((outcome.status, outcome.stdout.as_str()), (Some(7), "nothing\n"));
}

#[test]
fn a_library_can_build_its_loops_on_restart() {
    let directory = directory_with(&[
        ("Main.som", b"Main = ( | n | run = ( n := 0. [ (n := n + 1) = 9999999 ifTrue: [ ^n println ] ] forever ) )"),
        ("Block.som", b"Block = ( forever = ( self value. self restart ) )"),
    ]);
    som(directory, &["Main.som"]).assert_prints("9999999\n");
}
