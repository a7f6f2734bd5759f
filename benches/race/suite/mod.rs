//! The command line, and the order of the race.

mod interpreter;
mod isa;
mod jvm;
mod report;
mod rows;
mod sides;
mod timing;
mod vm;
mod workload;

use std::fs;
use std::time::Instant;

use rows::{ROWS, Row, startup};
use timing::Effort;

const CELLS_INTRODUCTION: &str = "\
# The race's cells

These are the figures behind [Performance](../../docs/performance.md), which explains the method.
`cargo bench --bench race -- --cells benches/race/cells.md` writes this page.

Each section is one row of the race, and each line of its table is one cell. *Ours* is picache, and
the *peer* is what it is compared with. A ratio is a time divided by the peer's time, which is the
second column of figures.
";

struct Options {
    effort: Effort,
    json: bool,
    /// The file for the cells, if they are not to follow the summary.
    cells: Option<String>,
    rows: Vec<&'static Row>,
}

impl Options {
    fn parse(arguments: &[String]) -> Result<Options, String> {
        let mut arguments = arguments.to_vec();
        let cells = take_option(&mut arguments, "--cells", "the name of a file")?;
        let only = take_option(&mut arguments, "--only", "a part of a cell's label")?;
        let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
        let (flags, names): (Vec<_>, Vec<_>) =
            arguments.iter().map(String::as_str).partition(|argument| argument.starts_with('-'));
        let json = has("--json");
        let offered = ROWS.iter().filter(|row| !json || row.headline.is_some());
        // `cargo test` passes no `--bench`, and may pass flags and filters meant for other tests.
        let benchmarking = has("--bench");
        if benchmarking {
            let known = ["--bench", "--json", "--quick"];
            if let Some(flag) = flags.iter().find(|flag| !known.contains(flag)) {
                return Err(format!(
                    "no option {flag}; there are --cells FILE, --json, --only TEXT and --quick"
                ));
            }
            let ids: Vec<_> = offered.clone().map(|row| row.id).collect();
            if let Some(name) = names.iter().find(|name| !ids.contains(name)) {
                return Err(format!("no row {name}; there are {}", ids.join(", ")));
            }
        }
        let effort = if benchmarking && !has("--quick") { Effort::FULL } else { Effort::QUICK };
        Ok(Options {
            effort: Effort { only: only.unwrap_or_default().leak(), ..effort },
            json,
            cells,
            rows: offered.filter(|row| names.is_empty() || names.contains(&row.id)).collect(),
        })
    }
}

/// Removes `flag` and the value after it from `arguments`, and returns that value.
fn take_option(
    arguments: &mut Vec<String>,
    flag: &str,
    what: &str,
) -> Result<Option<String>, String> {
    let Some(at) = arguments.iter().position(|argument| argument == flag) else { return Ok(None) };
    if arguments.get(at + 1).is_none_or(|value| value.starts_with('-')) {
        return Err(format!("{flag} needs {what}"));
    }
    Ok(arguments.drain(at..at + 2).next_back())
}

pub fn run(arguments: &[String]) -> Result<(), String> {
    match arguments {
        [flag] if flag == startup::CHILD_FLAG => {
            println!("{}", startup::first_call());
            return Ok(());
        }
        _ if arguments.iter().any(|argument| argument == "--list") => return Ok(()),
        _ => {}
    }
    let Options { effort, json, cells, rows } = Options::parse(arguments)?;
    if rows.is_empty() {
        return Ok(());
    }
    let patching = picache::Engine::new().and_then(|engine| engine.patching());
    patching.map_err(|why| format!("this host cannot run patched code: {why}"))?;
    let unwritable = |file: &str, why| format!("cannot write {file}: {why}");
    if let Some(file) = &cells {
        // Fails now and not after the race, but leaves the old figures until there are new ones.
        let opened = fs::File::options().create(true).append(true).open(file);
        opened.map_err(|why| unwritable(file, why))?;
    }

    let mut results = Vec::new();
    for row in rows {
        eprint!("racing {}", row.id);
        let start = Instant::now();
        let outcome = (row.run)(&effort);
        eprintln!(": {:.1} s", start.elapsed().as_secs_f64());
        if json {
            println!("{}", report::json(row, &outcome));
        }
        results.push((row, outcome));
    }
    let conditions = report::conditions(&effort);
    if !json {
        let rest = if cells.is_some() { report::notes(&results) } else { report::cells(&results) };
        print!("{conditions}{}{rest}", report::summary(&results));
    }
    if let Some(file) = &cells {
        let page = format!("{CELLS_INTRODUCTION}\n{conditions}{}", report::cells(&results));
        fs::write(file, page).map_err(|why| unwritable(file, why))?;
    }
    Ok(())
}
