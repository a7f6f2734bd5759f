//! The code that the README and the tutorial show is the code that is compiled and run.

const README: &str = include_str!("../../README.md");
const TUTORIAL: &str = include_str!("../../docs/tutorial.md");
const TUTORIAL_SOURCES: [&str; 7] = [
    include_str!("../../examples/tutorial/vm.rs"),
    include_str!("../../examples/tutorial/step1_lookup.rs"),
    include_str!("../../examples/tutorial/step2_redefine.rs"),
    include_str!("../../examples/tutorial/step3_compile.rs"),
    include_str!("../../examples/tutorial/step4_property.rs"),
    include_str!("../../examples/tutorial/step5_threads.rs"),
    include_str!("../../examples/tutorial/step6_collector.rs"),
];

/// The text of each block of Rust in a page.
fn rust_blocks(page: &str) -> Vec<&str> {
    let rests = page.split("```rust\n").skip(1);
    rests.map(|rest| rest.split_once("```").expect("the block has an end").0).collect()
}

fn without_indentation(text: &str) -> String {
    text.lines().map(str::trim_start).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_readme_shows_the_quickstart() {
    assert_eq!(rust_blocks(README), [include_str!("../../examples/quickstart.rs")]);
}

#[test]
fn each_paragraph_of_the_tutorials_code_is_in_its_example() {
    let source = without_indentation(&TUTORIAL_SOURCES.concat());
    let blocks = rust_blocks(TUTORIAL);
    assert!(blocks.len() >= TUTORIAL_SOURCES.len());
    for paragraph in blocks.iter().flat_map(|block| block.split("\n\n")) {
        assert!(
            source.contains(&without_indentation(paragraph)),
            "not in the example:\n{paragraph}"
        );
    }
}
